"""Rematerializing sizes inside each module call, so that they do not become inputs of its function.

torch.export computes a size once, for all later modules. The symbolic shapes say which argument has it too.

    n = ids.size(1);  mark([h]);  h.view(n, -1)   ->   mark([h]);  h.view(h.size(1), -1)
"""

import operator
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from onnxpass.exporter import torch_private
from onnxpass.exporter.functions.markers import ARGUMENT, RESULT, STATE, mark, recorded_tensors

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_COMMUTATIVE = (operator.add, operator.mul, torch.sym_max, torch.sym_min)


class _LocalSize(NamedTuple):
    """A size in the graph. `formula` is a canonical form of its computation, equal for a module's calls."""

    formula: str
    operand: Any


def localize_sizes(module: torch.fx.GraphModule) -> None:
    """Make each marked call compute the sizes that it uses from its own arguments."""
    for inner in module.modules():
        if any(node.target is mark for node in inner.graph.nodes):
            _localize(inner.graph)


def _localize(graph: torch.fx.Graph) -> None:
    nodes = list(graph.nodes)
    state_read = _state_read_by_calls(nodes)
    scope = _CallSizes(None, None, [node for node in nodes if node.op == "placeholder"])
    for node in nodes:
        if node.target is mark:
            scope = _scope_after(node, scope, state_read)
        elif _is_size(node) and not _is_arithmetic(node):
            scope.own.add(node)
        if node.op == "call_function" and not _is_size(node):
            for size in filter(_is_size, node.all_input_nodes):
                node.replace_input_with(size, scope.size(size, node).operand)


def _scope_after(marker: Node, scope: "_CallSizes", state_read: dict[Node, set[Node]]) -> "_CallSizes":
    """Enter the call that the marker opens, or leave the one that it closes."""
    tensors, _, labels, closes = marker.args
    recorded = recorded_tensors(labels, tensors)
    if not closes:
        # Another layer's cache has the right size too, but would become an input.
        usable = [s.value for s in recorded if s.kind == ARGUMENT]
        usable += [s.value for s in recorded if s.kind == STATE and s.value in state_read[marker]]
        return _CallSizes(scope, marker, usable)
    if scope.parent is None:
        return scope
    scope.parent.offer(s.value for s in recorded if s.kind == RESULT)
    return scope.parent


class _CallSizes:
    """The sizes that one call, or the whole graph, can read from its tensors or has computed."""

    def __init__(self, parent: "_CallSizes | None", start: Node | None, tensors: Iterable[Node]) -> None:
        self.parent = parent
        self._start = start
        self.own: set[Node] = set()
        self._axes: dict[Any, tuple[Node, int]] = {}
        self._computed: dict[Any, _LocalSize] = {}
        self.offer(tensors)

    def offer(self, tensors: Iterable[Node]) -> None:
        """Let later sizes be read from these tensors' axes."""
        for tensor in tensors:
            for axis, size in enumerate(getattr(tensor.meta.get("val"), "shape", ())):
                if isinstance(size, torch.SymInt) and not torch_private.expression(size).is_number:
                    self._axes.setdefault(torch_private.expression(size), (tensor, axis))

    def size(self, size: Node, consumer: Node) -> _LocalSize:
        """Return a node before `consumer` that equals `size`, computed in the innermost call that can."""
        key = (
            torch_private.expression(size.meta["val"]) if isinstance(size.meta["val"], torch.SymInt) else size
        )
        if key in self._axes:
            return self._read(key, consumer)
        if key not in self._computed:
            if _is_arithmetic(size):
                self._computed[key] = self._copy(size, consumer)
            elif size in self.own or self.parent is None or self._start is None:
                self._computed[key] = _LocalSize(f"own {len(self._computed)}", size)
            else:
                solved = None if key is size else self._solve_from_axis(key, size.meta["val"], consumer)
                self._computed[key] = solved or _LocalSize(
                    "outer", self.parent.size(size, self._start).operand
                )
        return self._computed[key]

    def _read(self, key: Any, consumer: Node) -> _LocalSize:
        """Return a size that is a constant or an axis of an offered tensor."""
        if key.is_number:
            return _LocalSize(str(key), int(key))
        if key not in self._computed:
            tensor, axis = self._axes[key]
            node = _insert(
                torch.ops.aten.sym_size.int, (tensor, axis), tensor.meta["val"].shape[axis], consumer
            )
            self._computed[key] = _LocalSize(f"axis {list(self._axes).index(key)}", node)
        return self._computed[key]

    def _copy(self, size: Node, consumer: Node) -> _LocalSize:
        """Repeat a step of arithmetic on sizes, with local operands in a canonical order."""
        parts = {operand: self.size(operand, consumer) for operand in size.all_input_nodes}
        args = list(size.args)
        if size.target in _COMMUTATIVE:
            args.sort(key=lambda arg: parts[arg].formula if arg in parts else "~")
        formula = f"{size.target}{torch.fx.map_arg(args, lambda operand: parts[operand].formula)}"
        operands = torch.fx.map_arg(tuple(args), lambda operand: parts[operand].operand)
        return _LocalSize(formula, _insert(size.target, operands, size.meta["val"], consumer))

    def _solve_from_axis(self, symbol: Any, value: Any, consumer: Node) -> _LocalSize | None:
        """Compute a symbol from an axis of size `factor * symbol + rest`, if the call knows the others."""
        for total in self._axes if symbol.is_Symbol else ():
            factor = total.coeff(symbol)
            rest = total - factor * symbol
            if factor == 0 or not all(term.is_Integer or term in self._axes for term in (factor, rest)):
                continue
            if symbol in rest.free_symbols | factor.free_symbols:
                continue
            result = self._read(total, consumer)
            for function, term, neutral in ((operator.sub, rest, 0), (operator.floordiv, factor, 1)):
                if term != neutral:
                    other = self._read(term, consumer)
                    node = _insert(function, (result.operand, other.operand), value, consumer)
                    result = _LocalSize(f"{function}({result.formula}, {other.formula})", node)
            return result
        return None


def _state_read_by_calls(nodes: list[Node]) -> dict[Node, set[Node]]:
    """Map each opening marker to the tensors whose data its call reads."""
    reads: dict[Node, set[Node]] = {}
    stack: list[set[Node]] = [set()]
    for node in nodes:
        if node.target is not mark:
            stack[-1].update(() if _is_size(node) else node.all_input_nodes)
        elif not node.args[3]:
            stack.append(reads.setdefault(node, set()))
        elif len(stack) > 1:
            inner = stack.pop()
            stack[-1].update(inner)
    return reads


def _is_size(node: Node) -> bool:
    return isinstance(node.meta.get("val"), _SYMBOLIC)


def _is_arithmetic(node: Node) -> bool:
    """Whether the node computes from sizes alone."""
    operands = node.all_input_nodes
    return node.op == "call_function" and bool(operands) and not node.kwargs and all(map(_is_size, operands))


def _insert(target: Callable[..., Any], args: tuple[Any, ...], value: Any, consumer: Node) -> Node:
    """Insert a call before `consumer`, in its module, with `value` as its fake result."""
    with consumer.graph.inserting_before(consumer):
        node = consumer.graph.call_function(target, args)
    node.meta.update(
        {key: consumer.meta[key] for key in ("nn_module_stack", "stack_trace") if key in consumer.meta}
    )
    node.meta["val"] = value
    return node
