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
    """Return the calls that a selector means, each with its plugin's name. Modules become functions first.

    `faults` gets a line for each module whose plugin would get other tensors than the module did.
    """
    calls = [n for n in all_nodes(model) if n.op_identifier() in model.functions or NAMESPACE in n.attributes]
    stems = _stems({call.op_type for call in calls})
    found = [(call, stems[call.op_type]) for call in calls if _is_named(call, stems[call.op_type], selector)]
    if not found:
        found = _calls_of_modules(model, selector.pattern, stems, faults)
    for call, name in found:
        if (function := model.functions.get(call.op_identifier())) is not None and not is_pinned(function):
            warnings.append(
                f"the signature of {name} was inferred from the graph, so it may not be forward's; "
                "onnxpass.export(export_modules_as_functions=...) records the exact one"
            )
    return found


def _stems(names: set[str]) -> dict[str, str]:
    """Map each function's name to that of its first body: `Block_1` to `Block`, if that exists."""
    return {name: without_number(name) if without_number(name) in names else name for name in names}


def _is_named(call: ir.Node, stem: str, selector: Selector) -> bool:
    """Whether the selector names the call's function, or the plugin that an earlier run made of it."""
    if selector.pattern in (stem, f"{call.domain}.{stem}"):
        return True
    return selector.new_name == call.op_type and NAMESPACE in call.attributes and not scope_of(call)


def _calls_of_modules(
    model: ir.Model, pattern: str, stems: dict[str, str], faults: list[str]
) -> list[tuple[ir.Node, str]]:
    """Return the calls of the modules that match, making functions of those that are none yet."""
    root = ModuleIndex(model, find_blocks=True).root
    modules = outermost(root, find(root, pattern))
    flat = [
        module for module in modules if not any(MODULE_CALL in n.metadata_props for n in module.own_nodes)
    ]
    if flat:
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
    """Yield a fault for each module whose input or output an optimizer has fused with a neighbour's op."""
    present = {value.name for graph in all_graphs(model) for value in values_of(graph)}
    present.update(name for node in all_nodes(model) for name in _fx_names(node)[:1])
    for path, nodes in modules.items():
        for value, consumer in _boundary_uses(nodes):
            if _crosses_a_fusion(value, consumer, present):
                yield (
                    f"a fusion may have moved the boundary of {path}, where {describe(consumer)} reads "
                    f"{value.name!r}, so the plugin may not get the module's own tensors; export with "
                    "optimize=False, or with onnxpass.export"
                )
                break


def _boundary_uses(nodes: list[ir.Node]) -> Iterator[tuple[ir.Value, ir.Node]]:
    """Yield each value that enters these nodes, and then each that leaves them, with its consumer."""
    inside = set(nodes)
    for node in nodes:
        yield from ((value, node) for value in node.inputs if value and value.producer() not in inside)
    for value in (value for node in nodes for value in node.outputs):
        yield from ((value, consumer) for consumer in value.consumers() if consumer not in inside)


def _crosses_a_fusion(value: ir.Value, consumer: ir.Node, present: set[str | None]) -> bool:
    """Whether a layout op between the value and its consumer was fused away.

    A node's metadata names the PyTorch values that it consumed. `present` has those that still exist.
    """
    if constant_value(value) is not None:
        return False
    for node in filter(None, (value.producer(), consumer)):
        if node.op_type == "Transpose" and not scope_of(node):
            return True  # A rewrite made it, and kept no record.
    recorded = _fx_names(consumer)[1:]
    gone = (name for name in recorded if name not in present)
    return value.name not in recorded and any(map(_LAYOUT_OP.fullmatch, gone))


def _fx_names(node: ir.Node) -> list[str]:
    """Return the name of the PyTorch value that the node produced, then of those that it consumed."""
    return _FX_NAME.findall(node.metadata_props.get(FX_NODE, ""))
