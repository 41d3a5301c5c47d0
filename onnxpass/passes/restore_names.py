"""The `restore-names` pass, for weights that the exporter renamed when it folded them."""

import dataclasses
import re
from collections import Counter

import onnx_ir as ir

from onnxpass.framework.base import Pass, Report, Result
from onnxpass.graph.names import Names
from onnxpass.graph.scopes import FX_NODE, scope_of
from onnxpass.graph.values import is_scalar_or_sizes
from onnxpass.graph.walking import nested_graphs
from onnxpass.modules.parameters import parameter_name

# What the dynamo and the TorchScript exporter call a value that has no name of its own.
_MADE_UP = re.compile(r"(val_|onnx::\w+_|_v_)?\d+(_\w+)?")
# The last part of a parameter's name, by the op and the operand position that consume it.
_PARAMETER_KINDS = {
    ("MatMul", 1): "weight",
    **{(op_type, 1): "weight_quantized" for op_type in ("ConvInteger", "MatMulInteger")},
    **{(op_type, 1): "weight" for op_type in ("Conv", "ConvTranspose", "Gemm")},
    **{(op_type, 2): "bias" for op_type in ("Conv", "ConvTranspose", "Gemm")},
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class RestoreNamesReport(Report):
    """`unnamed` counts the weights that keep a made-up name, since the file does not say what they were."""

    restored: int
    unnamed: int


class RestoreNames(Pass, built_in=True, needs_layers=True):
    """Name weights such as `val_90` after their PyTorch parameters. A transposed weight stays transposed.

    The names come from the nodes' metadata, so run it before `strip-metadata`.

    Example:
        passes.RestoreNames()(model).report.restored
    """

    def call(self, model: ir.Model) -> Result[RestoreNamesReport]:
        weights = _inner_weights(model)
        guesses = _unique_guesses(weights)
        names = Names.of_values(model)
        restored = 0
        for value in weights:
            name = parameter_name(value) or _name_at_call(model, value) or guesses.get(value)
            if name and _should_rename(value.name or "", name, is_taken=name in names):
                value.name = names.fresh(name)
                restored += 1
        unnamed = sum(bool(_MADE_UP.fullmatch(value.name or "")) for value in weights)
        return Result(model, bool(restored), RestoreNamesReport(restored=restored, unnamed=unnamed))


def _inner_weights(model: ir.Model) -> list[ir.Value]:
    """Return the initializers that may be renamed: not inputs, outputs, scalars or sizes."""
    return [
        value
        for graph in nested_graphs(model.graph)
        for value in graph.initializers.values()
        if not (value.is_graph_input() or value.is_graph_output())
        and value.const_value is not None
        and not is_scalar_or_sizes(value.const_value)
    ]


def _unique_guesses(weights: list[ir.Value]) -> dict[ir.Value, str | None]:
    """Return the names that follow from the weights' consumers, except those that two weights would share."""
    guesses = {value: _name_by_consumer(value) for value in weights}
    claims = Counter(guesses.values())
    return {value: name for value, name in guesses.items() if claims[name] == 1}


def _should_rename(present: str, name: str, *, is_taken: bool) -> bool:
    """Whether a parameter's name is better than the one that the weight has at present."""
    if present == name or present.startswith(name + "_"):
        return not is_taken
    # A dotted name is a parameter's already, perhaps that of a tied or equal one.
    return "." not in present and (not is_taken or bool(_MADE_UP.fullmatch(present)))


def _name_at_call(model: ir.Model, value: ir.Value) -> str | None:
    """Return the path of a call that gets the weight, joined to the name of the function's input."""
    for call, position in value.uses():
        function = model.functions.get(call.op_identifier())
        if function is None or position >= len(function.inputs) or not (scope := scope_of(call)):
            continue
        relative = function.inputs[position].name or ""
        if relative.rpartition(".")[2].startswith(("weight", "bias")) or "." in relative:
            return ".".join(filter(None, (scope[-1].path, relative)))
    return None


def _name_by_consumer(value: ir.Value) -> str | None:
    """Guess a name such as `fc.weight` from the consumer's module and op, for TorchScript exports."""
    if _MADE_UP.fullmatch(value.name or ""):
        for node, position in value.uses():
            kind, scope = _PARAMETER_KINDS.get((node.op_type, position)), scope_of(node)
            if kind and len(scope) > 1 and FX_NODE not in node.metadata_props:
                return f"{scope[-1].path}.{kind}"
    return None
