"""What a model takes and gives, and whether another can stand in for it."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import onnx_ir as ir

from onnxpass.graph.axes import read_position


class Axis(NamedTuple):
    input: str
    position: int

    def __str__(self) -> str:
        return f"{self.input}:{self.position}"


class Port(NamedTuple):
    """An input or an output. In its shape, a dynamic axis is its name, which may be empty."""

    name: str
    type: ir.TypeProtocol | None
    shape: tuple[int | str, ...] | None

    @classmethod
    def of(cls, value: ir.Value) -> "Port":
        shape = None if value.shape is None else tuple(map(_size_or_name, value.shape))
        return cls(value.name or "", value.type, shape)

    def accepts(self, shape: tuple[int, ...]) -> bool:
        if self.shape is None:
            return True
        pairs = zip(self.shape, shape, strict=False)
        return len(shape) == len(self.shape) and all(isinstance(a, str) or a == b for a, b in pairs)

    @property
    def is_sequence(self) -> bool:
        inner = self.type.elem_type if isinstance(self.type, ir.OptionalType) else self.type
        return isinstance(inner, ir.SequenceType)

    @property
    def is_float(self) -> bool:
        return isinstance(self.type, ir.TensorType) and self.type.dtype.is_floating_point()

    def converted(self, array: Any) -> Any:
        """An array of floats in this port's type. Anything else is left as it is."""
        dtype = self.type.dtype if self.type and self.is_float else None
        return array if dtype is None else array.astype(dtype.numpy(), copy=False)

    @property
    def type_text(self) -> str:
        return self.type.dtype.name if isinstance(self.type, ir.TensorType) else str(self.type)

    @property
    def shape_text(self) -> str:
        return "[...]" if self.shape is None else f"[{', '.join(str(size) or '?' for size in self.shape)}]"


@dataclasses.dataclass(frozen=True)
class Interface:
    """`inputs` are those that a caller must give, and `defaulted` those that have an initializer."""

    inputs: tuple[Port, ...]
    defaulted: tuple[Port, ...]
    outputs: tuple[Port, ...]

    @classmethod
    def of(cls, model: ir.Model) -> "Interface":
        graph = model.graph
        return cls(
            tuple(Port.of(value) for value in graph.inputs if not value.is_initializer()),
            tuple(Port.of(value) for value in graph.inputs if value.is_initializer()),
            tuple(map(Port.of, graph.outputs)),
        )

    def dynamic_axes(self) -> dict[Axis, str]:
        """Each dynamic axis of the inputs, with its name."""
        sizes = {Axis(port.name, i): size for port in self.inputs for i, size in enumerate(port.shape or ())}
        return {axis: size for axis, size in sizes.items() if isinstance(size, str)}

    def axis_labels(self) -> list[str]:
        """What `--dim` calls the dynamic axes."""
        return list(dict.fromkeys(name or str(axis) for axis, name in self.dynamic_axes().items()))

    def own_sizes(self, sizes: Mapping[str, int]) -> dict[str, int]:
        """Return those of the sizes, by name or as `input[axis]`, that are for dynamic axes of this model."""
        axes = self.dynamic_axes()
        ranks = {port.name: len(port.shape or ()) for port in self.inputs}
        places = {*axes, *((axis.input, axis.position - ranks[axis.input]) for axis in axes)}
        return {
            key: size for key, size in sizes.items() if key in axes.values() or read_position(key) in places
        }

    def narrowed(self, inputs: Iterable[str], outputs: Iterable[str]) -> "Interface":
        """Only the ports of these names that it has, in this order."""
        ins, outs = ({port.name: port for port in ports} for ports in (self.inputs, self.outputs))
        kept = (
            tuple(ports[n] for n in names if n in ports) for ports, names in ((ins, inputs), (outs, outputs))
        )
        return Interface(next(kept), self.defaulted, next(kept))

    def mismatch(self, other: "Interface", *, same_names: bool) -> str | None:
        """Why the two cannot be run side by side, with inputs and outputs paired by position.

        Without `same_names`, one type of float may also stand for another.
        """
        return next(self._mismatches(other, same_names), None)

    def fixed_by(self, other: "Interface") -> dict[Axis, int]:
        """The dynamic axes whose size is fixed in a matching interface."""
        return {
            Axis(port.name, position): size
            for port, partner in zip(self.inputs, other.inputs, strict=True)
            for position, (own, size) in enumerate(zip(port.shape or (), partner.shape or (), strict=False))
            if isinstance(own, str) and isinstance(size, int)
        }

    def _mismatches(self, other: "Interface", same_names: bool) -> Iterator[str]:
        for kind, old, new in (("input", self.inputs, other.inputs), ("output", self.outputs, other.outputs)):
            old_names, new_names = ([port.name for port in ports] for ports in (old, new))
            if len(old) != len(new) or (same_names and old_names != new_names):
                yield _name_change(kind, old_names, new_names)
            for a, b in zip(old, new, strict=False):
                change = f"{kind} {a.name!r} is"
                is_excused = not same_names and a.is_float and b.is_float
                if a.type is not None and b.type is not None and a.type != b.type and not is_excused:
                    yield f"{change} {a.type_text} in the first model and {b.type_text} in the second"
                if kind == "input" and _shapes_conflict(a, b):
                    yield f"{change} {a.shape_text} in the first model and {b.shape_text} in the second"


def _size_or_name(dim: int | ir.SymbolicDim) -> int | str:
    if isinstance(dim, int):
        return dim if dim >= 0 else ""  # Some converters write -1 for a dynamic axis.
    return dim.value or ""


def _name_change(kind: str, old: list[str], new: list[str]) -> str:
    changes = [
        f"only the {which} model has the {kind} {', '.join(map(repr, sorted(names)[:3]))}"
        + (f" and {len(names) - 3} more" if len(names) > 3 else "")
        for which, names in (("first", {*old} - {*new}), ("second", {*new} - {*old}))
        if names
    ]
    return "; ".join(changes) or f"the {kind}s are listed differently"


def _shapes_conflict(a: Port, b: Port) -> bool:
    if a.shape is None or b.shape is None:
        return False
    pairs = zip(a.shape, b.shape, strict=False)
    return len(a.shape) != len(b.shape) or any(
        isinstance(m, int) and isinstance(n, int) and m != n for m, n in pairs
    )
