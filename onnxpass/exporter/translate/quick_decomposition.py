"""Functionalizing and decomposing a captured program node by node.

torch traces the whole program twice more for this, which is nearly half of an export. A transformer has few
such nodes, the same in every layer, so each kind is traced once and inlined. Other programs take torch's way.

    y += x;  z = y.flatten(1)   ->   y2 = add(y, x);  z = view(y2, [n, -1])
"""

import logging
import operator
from typing import Any

import torch
from torch import fx

from onnxpass.exporter import torch_private
from onnxpass.exporter.torch_private import schema_of
from onnxpass.exporter.translate.operators import Operators

logger = logging.getLogger(__name__)

aten = torch.ops.aten
# Whether these copy matters only to PyTorch, and finding out is costly.
_LEFT_AS_THEY_ARE = (aten.reshape.default, aten.contiguous.default)


class _NeedsTorch(Exception):
    """The program needs the full decomposition. The rewrites so far have kept its meaning."""


def decompose_quickly(program: Any, operators: Operators) -> bool:
    """Rewrite the program in place. False means that it still needs torch's full decomposition."""
    try:
        _decompose_in_place(program.graph, operators)
    except _NeedsTorch as reason:
        logger.info("decomposing in full, because of %s", reason)
        return False
    finally:
        program.graph_module.recompile()
    return True


def _decompose_in_place(graph: fx.Graph, operators: Operators) -> None:
    for node in graph.nodes:
        if torch_private.is_higher_order(node.target) or node.meta.get("unbacked_bindings"):
            raise _NeedsTorch(node.target)
    decomposer = _Decomposer(operators)
    decomposer.decompose(graph)  # First, so that every op's schema tells whether it makes a view.
    _remove_mutations(graph)
    decomposer.decompose(graph)
    graph.eliminate_dead_code()


def _is_op(node: fx.Node) -> bool:
    return schema_of(node.target) is not None


def _may_alias(op: Any) -> bool:
    return torch.Tag.maybe_aliasing_or_mutating in op.tags or any(r.alias_info for r in schema_of(op).returns)


class _Decomposer:
    def __init__(self, operators: Operators) -> None:
        self._operators, self._translated = operators, operators.translated
        self._traced: dict[str, fx.Graph] = {}

    def decompose(self, graph: fx.Graph) -> None:
        for node in filter(self._needs_decomposing, list(graph.nodes)):
            operands = node.all_input_nodes
            key = repr((node.target, fx.map_arg((node.args, node.kwargs), lambda n: _cache_key(n, operands))))  # noqa: B023
            if key not in self._traced:
                self._traced[key] = self._trace(node)
            _inline(self._traced[key], node)

    def _needs_decomposing(self, node: fx.Node) -> bool:
        op = node.target
        if (
            not _is_op(node)
            or schema_of(op).is_mutable
            or not schema_of(op).returns
            or op in _LEFT_AS_THEY_ARE
        ):
            return False
        return (
            op not in self._translated
            or self._correction(node) is not None
            or (torch_private.is_composite(op) and (_may_alias(op) or op is aten.type_as.default))
        )

    def _correction(self, node: fx.Node) -> Any:
        values = fx.map_arg((node.args, node.kwargs), lambda operand: operand.meta.get("val"))
        return self._operators.correction(node.target, *values)

    def _trace(self, node: fx.Node) -> fx.Graph:
        def call(*values: Any) -> Any:
            by_node = dict(zip(node.all_input_nodes, values, strict=True))
            args, kwargs = fx.map_arg((node.args, node.kwargs), by_node.__getitem__)
            return (self._correction(node) or node.target)(*args, **kwargs)

        try:
            values = [operand.meta["val"] for operand in node.all_input_nodes]
            graph = torch_private.trace_on_fakes(
                call, values, node.meta["val"], self._operators.decompositions
            )
        except Exception as error:
            raise _NeedsTorch(f"{node.target}: {error}") from error
        for inner in graph.nodes:
            is_unusable = _is_op(inner) and (
                schema_of(inner.target).is_mutable or inner.target not in self._translated
            )
            if inner.op == "get_attr" or is_unusable:
                raise _NeedsTorch(f"{inner.target} in {node.target}")
        return graph


def _cache_key(operand: fx.Node, operands: list[fx.Node]) -> object:
    """All that a decomposition can know about an operand."""
    value = operand.meta.get("val")
    facts = (value.dtype, value.shape, value.stride()) if isinstance(value, torch.Tensor) else value
    return "operand", operands.index(operand), facts


def _inline(traced: fx.Graph, node: fx.Node) -> None:
    graph = node.graph
    copies = dict(zip(traced.find_nodes(op="placeholder"), node.all_input_nodes, strict=True))
    with graph.inserting_before(node):
        for inner in (inner for inner in traced.nodes if inner.op == "call_function"):
            copies[inner] = graph.node_copy(inner, copies.__getitem__)
            copies[inner].meta = node.meta | {"val": inner.meta.get("val")}
    result = fx.map_arg(traced.output_node().args[0], copies.__getitem__)
    if isinstance(result, fx.Node):
        _replace(node, result)
        return
    for item in list(node.users):
        if item.target is not operator.getitem:
            raise _NeedsTorch(node.target)
        _replace(item, result[item.args[1]])
    graph.erase_node(node)


def _replace(old: fx.Node, new: fx.Node) -> None:
    if any(user.op == "output" for user in old.users):  # The program's signature holds its name.
        old.target, old.args, old.kwargs = aten.alias.default, (new,), {}
    else:
        old.replace_all_uses_with(new)
        old.graph.erase_node(old)


def _remove_mutations(graph: fx.Graph) -> None:
    """An in-place op becomes functional if nothing reads the old tensor, or a view of it, afterwards."""
    places = {node: index for index, node in enumerate(graph.nodes)}
    sharing: dict[fx.Node, list[fx.Node]] = {}
    for node in graph.nodes:
        sharing[node] = [node]
        if _is_op(node) and schema_of(node.target).is_mutable:
            plain = _plain_form(node)
            if plain is None or any(
                alias.op == "placeholder" or any(places[user] > places[node] for user in alias.users)
                for alias in sharing[node.args[0]]
            ):
                raise _NeedsTorch(node.target)
            node.target = plain
        elif node.target is operator.getitem or (_is_op(node) and _may_alias(node.target)):
            sharing[node] = sharing[node.args[0]]
            sharing[node].append(node)


def _plain_form(node: fx.Node) -> Any:
    """`add` for `add_`, unless its result could have a wider type."""
    name, _, overload = node.target.__name__.partition(".")
    values = [operand.meta.get("val") for operand in node.all_input_nodes]
    types = {value.dtype for value in values if isinstance(value, torch.Tensor)} - {torch.bool}
    if not name.endswith("_") or name.endswith("__") or not types <= {node.meta["val"].dtype}:
        return None
    return getattr(getattr(aten, name[:-1], None), overload, None)
