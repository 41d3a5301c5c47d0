"""A model's inputs and outputs, and whether another model's match them."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import onnx_ir as ir

from onnxpass.graph.axes import expand_globs, read_position, size_or_name


class Axis(NamedTuple):
    """One axis of one input."""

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
        shape = None if value.shape is None else tuple(map(size_or_name, value.shape))
        return cls(value.name or "", value.type, shape)

    def accepts(self, shape: tuple[int, ...]) -> bool:
        """Whether an array of this shape fits the declared one."""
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
        """Return an array of floats in this port's dtype. For a port of another type, return it as it is."""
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
    """A model's ports. A caller must give `inputs`, and may give `defaulted`, which have an initializer."""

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
        """Return each dynamic axis of the inputs, with its name."""
        sizes = {Axis(port.name, i): size for port in self.inputs for i, size in enumerate(port.shape or ())}
        return {axis: size for axis, size in sizes.items() if isinstance(size, str)}

    def axis_labels(self) -> list[str]:
        """Return the names by which `--dim` knows the dynamic axes."""
        return list(dict.fromkeys(name or str(axis) for axis, name in self.dynamic_axes().items()))

    def axes_called(self, label: str) -> list[Axis]:
        """Return the dynamic axes of this name or, if there are none, the one at `input:position`."""
        axes = self.dynamic_axes()
        ranks = {port.name: len(port.shape or ()) for port in self.inputs}
        place = read_position(label)
        named = [axis for axis, name in axes.items() if name == label]
        return named or [a for a in axes if place in (a, (a.input, a.position - ranks[a.input]))]

    def plain_dims(self, dims: Mapping[str, int]) -> dict[str, int]:
        """Return the sizes with their globs expanded to this model's axes."""
        return expand_globs(dims, {port.name: port.shape or () for port in self.inputs})

    def own_sizes(self, sizes: Mapping[str, int]) -> dict[str, int]:
        """Return those of the sizes that are for dynamic axes of this model."""
        return {label: size for label, size in self.plain_dims(sizes).items() if self.axes_called(label)}

    def narrowed(self, inputs: Iterable[str], outputs: Iterable[str]) -> "Interface":
        """Return the interface with only the inputs and outputs of these names, in this order."""
        return Interface(_picked(self.inputs, inputs), self.defaulted, _picked(self.outputs, outputs))

    def mismatch(self, other: "Interface", *, same_names: bool) -> str | None:
        """Return why the two cannot be run side by side, with inputs and outputs paired by position.

        Without `same_names`, one float dtype may also stand for another.
        """
        of_inputs = _mismatch("input", self.inputs, other.inputs, same_names=same_names)
        return of_inputs or _mismatch("output", self.outputs, other.outputs, same_names=same_names)

    def fixed_by(self, other: "Interface") -> dict[Axis, int]:
        """Return the dynamic axes whose size is fixed in a matching interface, with that size."""
        return {
            Axis(port.name, position): size
            for port, partner in zip(self.inputs, other.inputs, strict=True)
            for position, (own, size) in enumerate(zip(port.shape or (), partner.shape or (), strict=False))
            if isinstance(own, str) and isinstance(size, int)
        }


def _picked(ports: Sequence[Port], names: Iterable[str]) -> tuple[Port, ...]:
    by_name = {port.name: port for port in ports}
    return tuple(by_name[name] for name in names if name in by_name)


def _mismatch(kind: str, old: Sequence[Port], new: Sequence[Port], *, same_names: bool) -> str | None:
    old_names, new_names = ([port.name for port in ports] for ports in (old, new))
    if len(old) != len(new) or (same_names and old_names != new_names):
        return _name_change(kind, old_names, new_names)
    for a, b in zip(old, new, strict=True):
        if _types_conflict(a, b, same_floats=same_names):
            return f"{kind} {a.name!r} is {a.type_text} in the first model and {b.type_text} in the second"
        if kind == "input" and _shapes_conflict(a, b):
            return f"{kind} {a.name!r} is {a.shape_text} in the first model and {b.shape_text} in the second"
    return None


def _types_conflict(a: Port, b: Port, *, same_floats: bool) -> bool:
    if a.type is None or b.type is None or a.type == b.type:
        return False
    return same_floats or not (a.is_float and b.is_float)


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
