"""Finding runs: stretches of the main graph in which a period of calls repeats, wired the same each time.

The *chain* is the calls and the nodes between them, in their order. Each link gets a key from its op and its
operands' types and shapes, so that layers which a loop could not tell apart have equal keys:

    A A A A            one call, four times
    A B A B A B        a period of two, such as sliding and full attention
    C A A A            a first layer that differs, and stays a call
"""

import bisect
import dataclasses
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence

import onnx_ir as ir

from onnxpass.graph.constants import constant_value, tensor_key
from onnxpass.graph.fingerprints import attribute_key, op_key
from onnxpass.graph.walking import producers, subgraphs
from onnxpass.passes.roll.attributes import ConstantAttributes, settings_of, tensor_of
from onnxpass.passes.roll.sizes import Sizes

# A period may hold this many calls of its first function.
_MOST_REPEATS_IN_A_PERIOD = 12
_OUTSIDE = None

# Where an operand comes from: how many iterations back, the node's place in its period, and which output.
Origin = tuple[int, int, int] | None


@dataclasses.dataclass
class Run:
    """The nodes of each iteration. Those at one place in their lists are alike."""

    iterations: list[list[ir.Node]]

    @property
    def saved_nodes(self) -> int:
        return (len(self.iterations) - 1) * len(self.iterations[0])


class Chain:
    """The calls of the main graph and the nodes between them.

    Args:
        is_wanted: Whether a call may be rolled.
        varies_integers: Whether a loop may vary integer constants, which may be sizes.
    """

    def __init__(
        self,
        model: ir.Model,
        sizes: Sizes,
        attributes: ConstantAttributes,
        is_wanted: Callable[[ir.Node], bool],
        *,
        varies_integers: bool,
    ) -> None:
        self._functions, self._sizes, self._attributes = model.functions, sizes, attributes
        self._varies_integers = varies_integers
        self.links = _links(model)
        self._places = {node: place for place, node in enumerate(self.links)}
        numbers: dict[Hashable, int] = {}
        keys = (
            self.key(node) if not subgraphs(node) and (not self._is_call(node) or is_wanted(node)) else node
            for node in self.links
        )
        self._keys = [numbers.setdefault(key, len(numbers)) for key in keys]
        self._alike: dict[int, list[int]] = defaultdict(list)
        for place, key in enumerate(self._keys):
            self._alike[key].append(place)

    def runs(self) -> Iterator[Run]:
        """Yield runs that do not overlap. A call is left out if a longer run starts at the next one."""
        starts = [place for place, node in enumerate(self.links) if self._is_call(node)]
        end = 0
        for start, following in zip(starts, [*starts[1:], None], strict=False):
            if start < end or (run := self._best_run(start)) is None:
                continue
            rival = None if following is None else self._best_run(following)
            if rival is None or rival.saved_nodes <= run.saved_nodes:
                end = start + len(run.iterations) * len(run.iterations[0])
                yield run

    def key(self, node: ir.Node) -> tuple[Hashable, tuple[tuple[str, Hashable], ...], tuple[Hashable, ...]]:
        """Return what must be equal in all iterations: of the op, of its attributes and of its operands."""
        function = self._functions.get(node.op_identifier())
        attributes = []
        for name, attribute in sorted(settings_of(node, function).items()):
            tensor = tensor_of(attribute) if function and (function, name) in self._attributes else None
            attributes.append(
                (name, attribute_key(attribute) if tensor is None else self._constant_key(tensor))
            )
        return op_key(node), tuple(attributes), tuple(map(self._operand_key, node.inputs))

    def can_stack_inputs(self, call: ir.Node, other: ir.Node) -> bool:
        """Whether the operands of two calls are the same, must be equally large, or may be carried."""
        return all(
            a is b or self._have_one_shape(a, b) or (self._is_linked(a, b) and self._may_have_one_shape(a, b))
            for a, b in zip(call.inputs, other.inputs, strict=False)
        )

    def _is_linked(self, *values: ir.Value | None) -> bool:
        return any(value is not None and value.producer() in self._places for value in values)

    def _is_call(self, node: ir.Node) -> bool:
        return node.op_identifier() in self._functions

    def _constant_key(self, tensor: ir.TensorProtocol) -> Hashable:
        is_size = tensor.dtype == ir.DataType.INT64 and len(tensor.shape) < 2
        if tensor.dtype == ir.DataType.STRING or (is_size and not self._varies_integers):
            return tensor_key(tensor)
        return tensor.dtype, len(tensor.shape), tuple(tensor.shape.numpy())

    def _operand_key(self, value: ir.Value | None) -> Hashable:
        """Return the type and rank. Sizes are compared later, since only stacked operands need equal ones."""
        if value is None:
            return None
        if (tensor := constant_value(value)) is not None:
            return self._constant_key(tensor)
        dtype, shape = self._sizes.fact(value).dtype, self._sizes.shape(value)
        if dtype is None:
            return value
        return (dtype, None, None) if shape is None else (dtype, len(shape), None)

    def _best_run(self, start: int) -> Run | None:
        alike = self._alike[self._keys[start]]
        later = alike[bisect.bisect_right(alike, start) :][:_MOST_REPEATS_IN_A_PERIOD]
        best: Run | None = None
        for period in (place - start for place in later):
            if best is not None and best.saved_nodes >= len(self.links) - start - period:
                break
            run = self._run(start, period)
            if len(run.iterations) > 1 and (best is None or run.saved_nodes > best.saved_nodes):
                best = run
        return best

    def _run(self, start: int, period: int) -> Run:
        first = self.links[start : start + period]
        iterations, wiring = [first], None
        for begin in range(start + period, len(self.links) - period + 1, period):
            if self._keys[begin : begin + period] != self._keys[start : start + period]:
                break
            nodes = self.links[begin : begin + period]
            origins = [self._origin(value, start, begin, period) for node in nodes for value in node.inputs]
            wiring = wiring or origins
            if origins != wiring or not self._fits_first(first, nodes, origins, start):
                break
            iterations.append(nodes)
        return Run(iterations)

    def _origin(self, value: ir.Value | None, start: int, begin: int, period: int) -> Origin:
        place = self._places.get(value.producer(), -1) if value is not None else -1  # type: ignore[arg-type]
        if value is None or place < start:
            return _OUTSIDE
        back, within = divmod(place - begin, period)
        return -back, within, value.index() or 0

    def _fits_first(
        self, first: Sequence[ir.Node], nodes: Sequence[ir.Node], origins: Sequence[Origin], start: int
    ) -> bool:
        """Whether an iteration is wired like the first, and their own operands can be stacked."""
        operands = zip(
            *([value for node in each for value in node.inputs] for each in (first, nodes)), strict=True
        )
        for (old, new), origin in zip(operands, origins, strict=True):
            first_origin = self._origin(old, start, start, len(first))
            if origin is not _OUTSIDE and origin[0] == 0:
                fits = first_origin == origin
            elif origin is _OUTSIDE:
                fits = first_origin is _OUTSIDE and (old is new or self._have_one_shape(old, new))
            else:
                fits = first_origin is _OUTSIDE and origin[0] == 1 and self._may_have_one_shape(old, new)
            if not fits:
                return False
        return True

    def _have_one_shape(self, old: ir.Value | None, new: ir.Value | None) -> bool:
        shape = None if old is None else self._sizes.shape(old)
        return shape is not None and new is not None and shape == self._sizes.shape(new)

    def _may_have_one_shape(self, old: ir.Value | None, new: ir.Value | None) -> bool:
        shapes = [value and self._sizes.shape(value) for value in (old, new)]
        pairs = zip(shapes[0] or (), shapes[1] or (), strict=False)
        return not any(self._sizes.surely_differ(a, b) for a, b in pairs)


def _links(model: ir.Model) -> list[ir.Node]:
    """Return the calls, and the nodes that lie on a path from one call to another."""
    calls = {node for node in model.graph if node.op_identifier() in model.functions}
    after, before = set(calls), set(calls)
    for node in model.graph:
        if not after.isdisjoint(producers(node)):
            after.add(node)
    for node in reversed(model.graph):
        if node in before:
            before.update(producers(node))
    return [node for node in model.graph if node in after and node in before]
