"""Finding the calls that a selector means, and making them where the module is not yet a function."""

import re
from collections.abc import Iterator

import onnx_ir as ir

from onnxpass.errors import InputError
from onnxpass.graph.constants import constant_value
from onnxpass.graph.names import without_number
from onnxpass.graph.plugins import NAMESPACE
from onnxpass.graph.scopes import FX_NODE, MODULE_CALL, scope_of
from onnxpass.graph.walking import all_graphs, all_nodes, describe, is_pinned, values_of
from onnxpass.modules.selectors import Selector, find, function_name, outermost
from onnxpass.modules.tree import ModuleIndex
from onnxpass.passes.to_functions import ToFunctions

_FX_NAME = re.compile(r"%(\w+)")
# The PyTorch ops that optimizers merge with their like.
_LAYOUT_OP = re.compile(r"(transpose|permute|t|view|_unsafe_view|reshape|squeeze|unsqueeze|_to_copy)(_\d+)?")


def calls_for(
    model: ir.Model, selector: Selector, warnings: list[str], faults: list[str]
) -> list[tuple[ir.Node, str]]:
    """The calls that a selector means, each with its plugin's name. Modules become functions first.

    `faults` gets a line for each module whose plugin would get other tensors than the module did.
    """
    calls = [n for n in all_nodes(model) if n.op_identifier() in model.functions or NAMESPACE in n.attributes]
    names = {call.op_type for call in calls}
    stems = {name: stem if (stem := without_number(name)) in names else name for name in names}
    found = [
        (call, stems[call.op_type])
        for call in calls
        if selector.pattern in (stems[call.op_type], f"{call.domain}.{stems[call.op_type]}")
        or (selector.new_name == call.op_type and NAMESPACE in call.attributes and not scope_of(call))
    ]
    if not found:
        found = _calls_of_modules(model, selector.pattern, stems, faults)
    for call, name in found:
        if (function := model.functions.get(call.op_identifier())) is not None and not is_pinned(function):
            warnings.append(
                f"the signature of {name} was inferred from the graph, so it may not be forward's; "
                "onnxpass.export(export_modules_as_functions=...) records the exact one"
            )
    return found


def _calls_of_modules(
    model: ir.Model, pattern: str, stems: dict[str, str], faults: list[str]
) -> list[tuple[ir.Node, str]]:
    root = ModuleIndex(model, find_blocks=True).root
    modules = outermost(root, find(root, pattern))
    if flat := [
        module for module in modules if not any(MODULE_CALL in n.metadata_props for n in module.own_nodes)
    ]:
        faults += _moved_boundaries(
            model, {module.path or module.class_name: module.nodes for module in flat}
        )
        ToFunctions(pattern).call(model)
        root = ModuleIndex(model).root
        modules = outermost(root, find(root, pattern))
    found = [
        (node, stems.get(node.op_type) or function_name(module))
        for module in modules
        for node in module.own_nodes
        if MODULE_CALL in node.metadata_props
    ]
    if not found:
        raise InputError(f"the modules that {pattern!r} selects have no nodes; select others")
    return found


def _moved_boundaries(model: ir.Model, modules: dict[str, list[ir.Node]]) -> Iterator[str]:
    present = {value.name for graph in all_graphs(model) for value in values_of(graph)}
    present.update(name for node in all_nodes(model) for name in _fx_names(node)[:1])
    for path, nodes in modules.items():
        inside = set(nodes)
        entering = [(v, node) for node in nodes for v in node.inputs if v and v.producer() not in inside]
        leaving = [
            (v, reader)
            for node in nodes
            for v in node.outputs
            for reader in v.consumers()
            if reader not in inside
        ]
        for value, reader in (*entering, *leaving):
            if _crosses_a_fusion(value, reader, present):
                yield (
                    f"a fusion may have moved the boundary of {path}, where {describe(reader)} reads "
                    f"{value.name!r}, so the plugin may not get the module's own tensors; export with "
                    "optimize=False, or with onnxpass.export"
                )
                break


def _crosses_a_fusion(value: ir.Value, reader: ir.Node, present: set[str | None]) -> bool:
    """A node's record names the PyTorch values that it read, and one that is gone was fused away."""
    maker, read = value.producer(), _fx_names(reader)[1:]
    if constant_value(value) is not None:
        return False
    if any(
        node is not None and node.op_type == "Transpose" and not scope_of(node) for node in (maker, reader)
    ):
        return True  # A rewrite made it, and kept no record.
    return value.name not in read and any(name not in present and _LAYOUT_OP.fullmatch(name) for name in read)


def _fx_names(node: ir.Node) -> list[str]:
    """The PyTorch value that the node made, then those that it read."""
    return _FX_NAME.findall(node.metadata_props.get(FX_NODE, ""))
