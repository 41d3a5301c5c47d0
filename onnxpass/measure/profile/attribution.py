"""Finding the module of each kernel that onnxruntime runs.

onnxruntime fuses, renames and inserts nodes, but builds the new names from old ones and keeps the names of
the values between fusions. So every node and value gets a *tag* as its name, which is found again in the
optimized graph. A kernel without one is placed with its neighbours there.
"""

import collections
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import onnx
import onnx_ir as ir

from onnxpass.graph.rolled import Iterations, iteration_count, rolled_loops
from onnxpass.graph.scopes import Frame, Scope, scope_of
from onnxpass.graph.walking import all_nodes, nested_nodes, nested_values, producers
from onnxpass.measure.profile.trace import TimedNode
from onnxpass.modules.tree import ModuleIndex

_TAG = re.compile(r"onnxpass[NV]\d+T")
_PRODUCT = re.compile("Conv|Gemm|MatMul")
# How many nodes may lie between a product and the end of its fusion, or a kernel and a placed neighbour.
_FARTHEST = 16


class Tags:
    """Renames the nodes and values of a flattened model to tags, and remembers what each stood for.

    Attributes:
        inputs: The tag of each input, by its former name.
        scopes: The scope of each node. It is empty for one that has no module although others do.
    """

    def __init__(self, model: ir.Model) -> None:
        self.scopes = _scopes(model)
        self.iterations = {loop: Iterations.of(loop) for loop in rolled_loops(model)}
        self._names: dict[str, str] = {}
        self._nodes: dict[str, ir.Node] = {}
        inputs = {value.name or "": value for value in model.graph.inputs}
        for number, node in enumerate(nested_nodes(model.graph)):
            tag = f"onnxpassN{number}T"
            self._names[tag] = node.name or node.op_type
            self._nodes[tag] = node
            node.name = tag
            node.metadata_props.clear()
        for number, value in enumerate(dict.fromkeys(nested_values(model.graph))):
            if value.name:
                self._tag_value(value, f"onnxpassV{number}T")
        self.inputs = {name: value.name or "" for name, value in inputs.items()}

    def _tag_value(self, value: ir.Value, tag: str) -> None:
        self._names[tag] = value.name or ""
        if (producer := value.producer()) is not None and producer.op_type != "Constant":
            self._nodes[tag] = producer
        # The tensor would be renamed too, and the caller's model shares it.
        tensor = value.const_value
        value.const_value = None
        value.name = tag
        value.const_value = tensor

    def node_in(self, texts: Iterable[str]) -> ir.Node | None:
        """Return the first node whose tag, or whose result's tag, is in one of the texts."""
        tags = (tag for text in texts for tag in _TAG.findall(text))
        return next((self._nodes[tag] for tag in tags if tag in self._nodes), None)

    def untagged(self, message: str) -> str:
        return _TAG.sub(lambda match: self._names.get(match[0], match[0]), message)


def _scopes(model: ir.Model) -> dict[ir.Node, Scope]:
    nodes = list(all_nodes(model))
    read = scope_of if rolled_loops(model) else ModuleIndex(model, find_blocks=True).scope_of
    fallback = () if any(map(scope_of, nodes)) else (Frame("", ""),)
    return {node: read(node) or fallback for node in nodes}


class Attribution:
    """Gives kernels their scopes. `optimized` is the file of the graph that ran, if there is one."""

    def __init__(self, tags: Tags, optimized: Path | None) -> None:
        self._tags = tags
        graph = onnx.load(optimized, load_external_data=False).graph if optimized else onnx.GraphProto()
        self._nodes = list(_nested(graph))
        self._producers = {name: node for node in self._nodes for name in node.output}
        self._consumers: dict[str, list[onnx.NodeProto]] = collections.defaultdict(list)
        for node in self._nodes:
            for name in filter(None, node.input):
                self._consumers[name].append(node)

    def scopes(self, kernels: Iterable[TimedNode]) -> dict[TimedNode, Scope]:
        """Return the scope of each kernel, given in the order of execution. It is empty if unknown."""
        kernels = list(kernels)
        nodes = self._nodes_of({kernel.name: kernel.op for kernel in kernels})
        by_name = {name: self._scope_near(node) for name, node in nodes.items()}
        found: dict[TimedNode, Scope] = {}
        for kernel in kernels:
            scope = self._in_iteration(by_name[kernel.name], kernel)
            found[kernel] = scope or (found[kernel.parent] if kernel.parent else ())
        return found

    def _nodes_of(self, ops: Mapping[str, str]) -> dict[str, onnx.NodeProto]:
        """Find kernels in the optimized graph. The trace numbers those that have no name there."""
        named = {node.name: node for node in self._nodes}
        unnamed = collections.defaultdict(list)
        for node in self._nodes:
            if not node.name:
                unnamed[node.op_type].append(node)
        numbered = collections.defaultdict(list)
        for name, op in ops.items():
            if name not in named:
                numbered[op].append(name)
        for op, names in numbered.items():
            if len(names) == len(unnamed[op]):
                named.update(zip(names, unnamed[op], strict=True))
        return {name: named.get(name, onnx.NodeProto(name=name, op_type=op)) for name, op in ops.items()}

    def _scope_near(self, start: onnx.NodeProto) -> Scope:
        """Return the node's own scope, or else that of its nearest consumer or producer that has one."""
        for neighbours in (self._consumers_of, self._producers_of):
            pending = [start]
            for node in pending:
                if scope := self._own_scope(node):
                    return scope
                pending += neighbours(node)[: _FARTHEST - len(pending)]
        return ()

    def _consumers_of(self, node: onnx.NodeProto) -> list[onnx.NodeProto]:
        return [consumer for name in node.output for consumer in self._consumers[name][:_FARTHEST]]

    def _producers_of(self, node: onnx.NodeProto) -> list[onnx.NodeProto]:
        return [self._producers[name] for name in node.input if name and name in self._producers]

    def _own_scope(self, node: onnx.NodeProto) -> Scope:
        is_kept = _TAG.fullmatch(node.name)
        origin = self._tags.node_in([node.name] if is_kept else [*node.output, node.name])
        if origin is not None and _PRODUCT.search(node.op_type):
            origin = self._fused_product(origin)
        return () if origin is None else self._tags.scopes[origin]

    @staticmethod
    def _fused_product(last: ir.Node) -> ir.Node:
        """Return the product whose fusion ends in this node, since that is what takes the time."""
        pending = [last]
        for node in pending:
            if _PRODUCT.search(node.op_type):
                return node
            pending += producers(node)[: _FARTHEST - len(pending)]
        return last

    def _in_iteration(self, scope: Scope, kernel: TimedNode) -> Scope:
        """Translate a scope in a rolled loop's body, which names the first layer, to the kernel's layer."""
        outermost = kernel
        while outermost.parent is not None:
            outermost = outermost.parent
        loop = self._tags.node_in([outermost.name]) if kernel.parent else None
        if loop is None or loop not in self._tags.iterations:
            return scope
        last = (iteration_count(loop) or 1) - 1
        return self._tags.iterations[loop].scope_in(scope, min(kernel.iteration, last))


def _nested(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from _nested(attribute.g)
