"""Replacing each `repeat` by a copy of the nodes between its kind's edges, with the copy's own scopes.

Edge;  y = MatMul(x, w0);  Edge(x, w0, y);  z = Repeat(y, w1)   ->   y = MatMul(x, w0);  z = MatMul(y, w1)
"""

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
import torch

from onnxpass.exporter.blocks import repeat_ops
from onnxpass.exporter.functions.markers import DOMAIN
from onnxpass.graph.copying import Copier
from onnxpass.graph.names import Names
from onnxpass.graph.scopes import CLASSES, FX_NODE, PATHS, scope_of
from onnxpass.graph.walking import operands

# In the model's `meta`: how many calls of blocks were copied, and not traced.
COPIED = "onnxpass.copied_blocks"
# The metadata keys that list a node's modules: each one's separator, and the text before a path in it.
_LISTS = {PATHS: (", ", "'"), CLASSES: (", ", None), "namespace": ("/", "/")}


def unroll(model: ir.Model) -> None:
    """Replace each `RepeatBlock` node by a copy of its kind's nodes, and remove the edges."""
    graph = model.graph
    nodes = list(model.graph)
    values = Names.of_values(model)
    node_names = Names(node.name for node in nodes)
    starts: dict[int, int] = {}
    kinds: dict[int, tuple[list[ir.Node], ir.Node]] = {}
    ours = [
        (p, n)
        for p, n in enumerate(nodes)
        if n.domain == DOMAIN and n.op_type in (repeat_ops.EDGE, repeat_ops.REPEAT)
    ]
    for place, node in ours:
        key = node.attributes["key"].as_int()
        if node.op_type == repeat_ops.REPEAT:
            body, closing = kinds[key]
            _BlockCopier(closing, node, values, node_names).replace(body)
        elif node.attributes["inputs"].as_int() == repeat_ops.OPENS:
            starts[key] = place + 1
        else:
            kinds[key] = nodes[starts[key] : place], node
    graph.remove([node for _, node in ours], safe=True)
    model.meta[COPIED] = sum(node.op_type == repeat_ops.REPEAT for _, node in ours)


class _BlockCopier(Copier):
    """Copies a traced block's nodes for one repeated call, moving their scopes to that call's module."""

    def __init__(self, closing: ir.Node, call: ir.Node, values: Names, nodes: Names) -> None:
        super().__init__()
        self._closing = closing
        self._call = call
        self._values = values
        self._nodes = nodes
        self._old, self._new = (scope_of(node)[-1].path for node in (closing, call))
        self._heads = {
            key: [node.metadata_props[key].rpartition(separator)[0] + separator for node in (closing, call)]
            for key, (separator, _) in _LISTS.items()
        }

    def replace(self, body: Sequence[ir.Node]) -> None:
        """Insert a copy of `body` before the call, and send the call's consumers to the copy's results."""
        call = self._call
        count = self._closing.attributes["inputs"].as_int()
        assert call.graph is not None
        given = self._arguments(count)
        self.copies.update(given)
        copies = []
        for node in (node for node in body if not any(value in given for value in node.outputs)):
            for value in operands(node):
                if value is not None:  # Sizes and constants from outside are the same for every call.
                    self.copies.setdefault(value, value)
            copies.append(self.copy_node(node))
        call.graph.insert_before(call, copies)
        for old, result in zip(self._closing.inputs[count:], call.outputs, strict=True):
            assert old is not None
            result.replace_all_uses_with(self.copies.get(old) or old, replace_graph_outputs=True)

    def _arguments(self, count: int) -> dict[Any, ir.Value | None]:
        """Map each of the traced block's `count` inputs to the call's input in its place."""
        given: dict[Any, ir.Value | None] = {}
        for old, new in zip(self._closing.inputs[:count], self._call.inputs, strict=True):
            if given.setdefault(old, new) is not new:
                raise repeat_ops.CannotCopy(f"{self._old} has one value where {self._new} has two")
        return given

    def name_for(self, value: ir.Value) -> str:
        return self._values.fresh(value.name or "")

    def annotate(self, copy: ir.Node, node: ir.Node) -> None:
        copy.name = self._nodes.fresh(f"node_{copy.outputs[0].name}")
        metadata = dict(node.metadata_props)
        for key, (old, new) in self._heads.items():
            if (text := metadata.get(key, "")).startswith(old):
                before = _LISTS[key][1]
                inner = text[len(old) - 1 :]
                moved = inner.replace(f"{before}{self._old}.", f"{before}{self._new}.") if before else inner
                metadata[key] = new + moved[1:]
        if FX_NODE in metadata:
            old, new = (f"_{path.replace('.', '_').lower()}_" for path in (self._old, self._new))
            metadata[FX_NODE] = metadata[FX_NODE].replace(old, new)
        copy.metadata_props.update(metadata)


def unroll_program(program: Any) -> Any:
    """Expand the repeats of a decomposed program in place, so that it can run. Scopes are not moved."""
    nodes = list(program.graph.nodes)
    starts, kinds = {}, {}
    for place, node in enumerate(nodes):
        if node.target is repeat_ops.edge:
            _, key, inputs = node.args
            if inputs == repeat_ops.OPENS:
                starts[key] = place + 1
            else:
                kinds[key] = nodes[starts[key] : place], node
        elif node.target is repeat_ops.repeat:
            _copy_fx_block(node, *kinds[node.args[2]])
    for node in nodes:
        if node.target in (repeat_ops.edge, repeat_ops.repeat):
            program.graph.erase_node(node)
    if starts:
        program.graph_module.recompile()
    return program


def _copy_fx_block(call: torch.fx.Node, body: Sequence[torch.fx.Node], closing: torch.fx.Node) -> None:
    """Insert a copy of `body` before a `repeat`, and make each of its results an alias of the copy's."""
    tensors, _, count = closing.args
    copies = dict(zip(tensors[:count], call.args[0], strict=True))
    with call.graph.inserting_before(call):
        for node in body:
            if node not in copies:
                copies[node] = call.graph.node_copy(node, lambda operand: copies.get(operand, operand))
    for item in list(call.users):  # It stays, since the program's signature may hold its name.
        result = tensors[count + item.args[1]]
        item.target = torch.ops.aten.alias.default
        item.args = (copies.get(result, result),)
        item.meta["val"] = result.meta["val"]
