"""The `merge-functions` pass."""

import dataclasses
from collections.abc import Hashable, Iterable, Mapping

import onnx_ir as ir

from onnxpass.framework.base import Pass, Result
from onnxpass.framework.proof import ProvedReport, proved
from onnxpass.graph.editing import generalize
from onnxpass.graph.fingerprints import attribute_key, graph_key, matching_values
from onnxpass.graph.walking import callees_first, is_pinned, nested_nodes


@dataclasses.dataclass(frozen=True, kw_only=True)
class MergeReport(ProvedReport):
    """`merged` maps each function that was removed to the one that its calls now use."""

    merged: Mapping[str, str]


class MergeFunctions(Pass, built_in=True):
    """Merge functions whose bodies are equal. Pinned functions keep their own names.

    The names of values and the order of nodes do not matter. The result is proved equal to the original.

    Example:
        passes.MergeFunctions()(model).report.merged
    """

    def call(self, model: ir.Model) -> Result[MergeReport]:
        kept: dict[Hashable, ir.Function] = {}
        survivors: dict[ir.OperatorIdentifier, ir.Function] = {}
        with proved(model) as proof:
            for function in callees_first(model):
                _redirect_calls(function.graph, survivors, model.opset_imports)
                survivor = (
                    function if is_pinned(function) else kept.setdefault(_function_key(function), function)
                )
                if survivor is not function:
                    pairs = zip(matching_values(survivor.graph), matching_values(function.graph), strict=True)
                    for ours, theirs in pairs:
                        generalize(ours, (ours, theirs))
                    survivors[function.identifier()] = survivor
                    del model.functions[function.identifier()]
            _redirect_calls(model.graph, survivors, model.opset_imports)
        merged = {_qualified_name(old): _qualified_name(new.identifier()) for old, new in survivors.items()}
        return Result(model, bool(merged), MergeReport(merged=merged, proof=proof))


def _function_key(function: ir.Function) -> Hashable:
    """Return a key that is equal for functions with the same body, attribute defaults and opsets."""
    used = {node.domain for node in nested_nodes(function.graph)}
    opsets = sorted(item for item in function.opset_imports.items() if item[0] in used)
    defaults = sorted((name, a) for name, a in function.attributes.items())
    attributes = tuple((name, None if a.value is None else attribute_key(a)) for name, a in defaults)
    return graph_key(function.graph), attributes, tuple(opsets)


def _redirect_calls(
    root: ir.Graph, survivors: Mapping[ir.OperatorIdentifier, ir.Function], versions: dict[str, int]
) -> None:
    """Make the calls of merged functions call their survivors, and import the survivors' domains."""
    for node in nested_nodes(root):
        if (survivor := survivors.get(node.op_identifier())) is not None:
            node.domain, node.op_type, node.overload = survivor.identifier()
            root.opset_imports.setdefault(node.domain, versions.setdefault(node.domain, 1))


def _qualified_name(identifier: Iterable[str]) -> str:
    domain, name, overload = identifier
    return f"{domain}.{name}" + (f":{overload}" if overload else "")
