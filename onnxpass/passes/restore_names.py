"""Give weights that an exporter renamed their parameters' names back."""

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
_ROLES = {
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


class RestoreNames(Pass, built_in=True):
    """Name weights such as `val_90` after their PyTorch parameters. A transposed weight stays transposed."""

    def call(self, model: ir.Model) -> Result[RestoreNamesReport]:
        weights = [
            value
            for graph in nested_graphs(model.graph)
            for value in graph.initializers.values()
            if not (value.is_graph_input() or value.is_graph_output())
            and value.const_value is not None
            and not is_scalar_or_sizes(value.const_value)
        ]
        guesses = {value: _name_by_role(value) for value in weights}
        claims = Counter(guesses.values())
        names, restored = Names.of_values(model), 0
        for value in weights:
            guess = guesses[value] if claims[guesses[value]] == 1 else None
            name = parameter_name(value) or _name_at_call(model, value) or guess
            if name and _should_take(value.name or "", name, is_taken=name in names):
                value.name = names.fresh(name)
                restored += 1
        unnamed = sum(bool(_MADE_UP.fullmatch(value.name or "")) for value in weights)
        return Result(model, bool(restored), RestoreNamesReport(restored=restored, unnamed=unnamed))


def _should_take(present: str, name: str, *, is_taken: bool) -> bool:
    if present == name or present.startswith(name + "_"):
        return not is_taken
    # A dotted name is a parameter's already, perhaps that of a tied or equal one.
    return "." not in present and (not is_taken or bool(_MADE_UP.fullmatch(present)))


def _name_at_call(model: ir.Model, value: ir.Value) -> str | None:
    """A body names its weights relative to the call."""
    for call, position in value.uses():
        function = model.functions.get(call.op_identifier())
        if function is None or position >= len(function.inputs) or not (scope := scope_of(call)):
            continue
        relative = function.inputs[position].name or ""
        if relative.rpartition(".")[2].startswith(("weight", "bias")) or "." in relative:
            return ".".join(filter(None, (scope[-1].path, relative)))
    return None


def _name_by_role(value: ir.Value) -> str | None:
    """The TorchScript exporter records only the module, so the name follows from what the op uses it for."""
    if _MADE_UP.fullmatch(value.name or ""):
        for node, position in value.uses():
            role, scope = _ROLES.get((node.op_type, position)), scope_of(node)
            if role and len(scope) > 1 and FX_NODE not in node.metadata_props:
                return f"{scope[-1].path}.{role}"
    return None
