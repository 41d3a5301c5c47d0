"""Capturing the module with torch.export: non-strict first, then strict.

torch specializes on sizes 0 and 1, so those are captured at 2 if the model allows it.

    x of (1, 7), both axes dynamic   ->   captured at (2, 7), as (batch, length)
"""

import dataclasses
import functools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.export import Dim

from onnxpass.errors import ExportError, one_line
from onnxpass.exporter import torch_private
from onnxpass.exporter.blocks.borrowed_sizes import Lenders, find_lenders, give_sizes
from onnxpass.exporter.capture.flat_module import FlatModule, flat_inputs
from onnxpass.exporter.capture.module_state import detach_weights, preserved
from onnxpass.exporter.inputs.example import Example, ExampleInput
from onnxpass.exporter.inputs.example_sizes import Resizer, Sizes
from onnxpass.exporter.messages import warn

logger = logging.getLogger(__name__)

_SQUEEZES = [
    getattr(getattr(torch.ops.aten, name), overload)
    for name in ("squeeze", "squeeze_", "squeeze_copy")
    for overload in ("dim", "dims")
]


@dataclasses.dataclass
class Captured:
    """A captured program, with what is known of its inputs' sizes.

    Attributes:
        inputs: The example's leaves that are its inputs.
        sizes: The size of each axis during capture.
        static: The axes that had to be captured as static, each with "squeezes" or "broadcasts".
    """

    program: Any
    strategy: str
    inputs: Sequence[ExampleInput]
    sizes: Sizes
    static: Mapping[str, str] = dataclasses.field(default_factory=dict)
    lenders: Lenders = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def assumptions(self) -> list[tuple[Any, str, int]]:
        """The conditions on the sizes under which the program is right, each with the line that made it."""
        return list(dict.fromkeys(torch_private.assumptions(self._sizes[0][1]))) if self._sizes else []

    @property
    def branches(self) -> list[tuple[Any, str, int]]:
        """The tests of sizes that Python made, each as the condition that held, with its line."""
        return torch_private.branches(self._sizes[0][1]) if self._sizes else []

    @functools.cached_property
    def names(self) -> dict[Any, str]:
        """The name of the axis or dynamic int that each symbol of the conditions stands for."""
        own = ((torch_private.own_expression(size), name) for name, size in reversed(self._sizes))
        return {symbol: name for symbol, name in own if symbol.is_Symbol}

    @functools.cached_property
    def fixed(self) -> dict[str, int]:
        """The axes for which the model allows only one size, with that size."""
        equal = {
            c.lhs: c.rhs
            for c, _, _ in self.assumptions
            if getattr(c, "rel_op", "") == "==" and c.rhs.is_Integer
        }
        fixed = {}
        for name, size in self._traced.items():
            least, most = (size, size) if isinstance(size, int) else torch_private.bounds(size)
            if least == most or torch_private.expression(size) in equal:
                fixed[name] = least if least == most else int(equal[torch_private.expression(size)])
        return fixed

    @functools.cached_property
    def symbols(self) -> dict[str, Any]:
        """The sympy symbol of each axis that is neither fixed nor computed from others.

        Tied axes share one.
        """
        sizes = {
            name: torch_private.expression(s) for name, s in self._traced.items() if name not in self.fixed
        }
        return {name: size for name, size in sizes.items() if size.is_Symbol}

    def squeezed_axes(self) -> Iterator[tuple[Any, list[str]]]:
        """Yield each dynamic size that the model squeezes, with the axes that it depends on."""
        for node in self.program.graph.nodes:
            if node.target in _SQUEEZES and (tensor := node.args[0].meta["val"]).ndim:
                for axis in node.args[1] if isinstance(node.args[1], list | tuple) else [node.args[1]]:
                    if isinstance(tensor.shape[axis], torch.SymInt):
                        size = torch_private.expression(tensor.shape[axis])
                        yield size, [name for name, s in self.symbols.items() if s in size.free_symbols]

    def holds_at_its_sizes(self) -> bool:
        """Whether the guards hold at the captured sizes. torch defers some checks, so they may not."""
        sizes = {symbol: self.sizes[name] for name, symbol in self.symbols.items()}
        return all(c.subs(sizes) for c, _, _ in self.assumptions if c.free_symbols <= sizes.keys())

    @functools.cached_property
    def _values(self) -> list[tuple[ExampleInput, Any]]:
        """Each input's leaf, with its fake tensor or symbolic int."""
        values = torch_private.user_inputs(self.program)
        kept = (value for value in values if isinstance(value, torch.Tensor | torch.SymInt))
        return list(zip(self.inputs, kept, strict=True))

    @functools.cached_property
    def _sizes(self) -> list[tuple[str, Any]]:
        """Every symbolic size of the inputs, and every dynamic int, with its name."""
        sizes = [(axis.name, v.shape[index]) for leaf, v in self._values for index, axis in leaf.axes.items()]
        sizes += [(leaf.name, value) for leaf, value in self._values]
        return [(name, size) for name, size in sizes if isinstance(size, torch.SymInt)]

    @functools.cached_property
    def _traced(self) -> dict[str, Any]:
        """The size that capture gave each dynamic axis, by name."""
        pairs = self._values[::-1]  # The first input with an axis wins, since later ones may only borrow it.
        sizes = {axis.name: value.shape[index] for leaf, value in pairs for index, axis in leaf.axes.items()}
        return {axis.name: sizes[axis.name] for leaf in self.inputs for axis in leaf.axes.values()}


def capture(model: torch.nn.Module, example: Example, *, is_reusing: bool = False) -> Captured:
    """Capture the module in the first way that works. If none does, raise the last non-strict error."""
    resizer = Resizer(example)
    errors = []
    for strict in (False,) if is_reusing else (False, True):
        for inputs in _choices_of_inputs(example):
            lenders = find_lenders(inputs) if is_reusing else {}
            attempt = functools.partial(_capture, model, example, inputs, resizer, lenders, strict)
            try:
                captured = _with_static_axes(_capture_at_best_size(attempt, resizer), attempt, resizer.sizes)
            except Exception as error:  # Capture runs the model's code, which may fail in any way.
                logger.info("%s capture failed: %s", _name(strict), one_line(error))
                if not strict:
                    errors.append(error)
                continue
            _warn_of_fixed_scalars(example, captured)
            return captured
    raise errors[-1]


def _with_static_axes(captured: Captured, attempt: Callable[..., Captured], sizes: Sizes) -> Captured:
    """Capture again until every axis whose size 1 the example relies on is static."""
    while more := _must_be_static(captured, sizes):
        captured = attempt(sizes, {**captured.static, **more})
    return captured


def _warn_of_fixed_scalars(example: Example, captured: Captured) -> None:
    for leaf in example.inputs:
        if leaf not in captured.inputs and (leaf.is_named_scalar or leaf.is_dynamic_int):
            warn(
                f"{leaf.name!r} is not an input: the model needs its Python value, "
                f"so it is fixed at {leaf.value!r}"
            )


def model_inputs(example: Example) -> list[ExampleInput]:
    """Return the leaves that should become inputs: tensors, dynamic ints and named scalars."""
    return [leaf for leaf in example.inputs if leaf.is_tensor or leaf.is_dynamic_int or leaf.is_named_scalar]


def _choices_of_inputs(example: Example) -> Iterator[list[ExampleInput]]:
    """Yield the inputs to try: with named scalars as tensors, as under TorchScript, and then without them."""
    inputs = model_inputs(example)
    yield inputs
    if any(leaf.is_named_scalar for leaf in inputs):
        yield [leaf for leaf in inputs if not leaf.is_named_scalar]


def _must_be_static(captured: Captured, sizes: Sizes) -> dict[str, str]:
    """Return the axes whose size 1 the example relies on, with what the model does to them.

    Capture takes a dynamic axis to be larger. It would keep a squeezed one, and tie a broadcast one.
    """
    numbers = {symbol: sizes[name] for name, symbol in captured.symbols.items()}
    larger = {symbol for name, symbol in captured.symbols.items() if sizes[name] != 1}
    tied = [name for name, symbol in captured.symbols.items() if symbol in larger]
    tied += [name for name, size in captured.fixed.items() if size != 1]
    squeezed = [name for size, names in captured.squeezed_axes() if size.subs(numbers) == 1 for name in names]
    return {name: "broadcasts" for name in tied if sizes[name] == 1} | dict.fromkeys(squeezed, "squeezes")


def _capture_at_best_size(attempt: Callable[..., Captured], resizer: Resizer) -> Captured:
    """Capture at the first grown sizes that the model takes and does not fix, or else at the example's."""
    *grown, given = [sizes for sizes in resizer.for_capture() if sizes != resizer.sizes] + [resizer.sizes]
    for sizes in grown:
        try:
            captured = attempt(sizes, {})
        except Exception as error:
            logger.info("capture at %s failed: %s", sizes, one_line(error))
            continue
        if captured.holds_at_its_sizes() and all(sizes[name] == given[name] for name in captured.fixed):
            return captured
    return attempt(given, {})


def _capture(
    model: torch.nn.Module,
    example: Example,
    inputs: list[ExampleInput],
    resizer: Resizer,
    lenders: Lenders,
    strict: bool,
    sizes: Sizes,
    static: Mapping[str, str],
) -> Captured:
    """Make one attempt, at these sizes and with the `static` axes left static."""
    logger.info("capturing, %s", _name(strict))
    values = flat_inputs(inputs, resizer.values(sizes))
    shapes = []
    for place, leaf in enumerate(inputs):
        # Every axis is AUTO, so that a model which narrows one gets a warning from us and no error.
        axes = {
            index: Dim.AUTO(min=axis.least, max=axis.most)
            for index, axis in leaf.axes.items()
            if axis.name not in static and place not in lenders
        }
        shapes.append(Dim.AUTO if leaf.is_dynamic_int else axes or None)
    dynamic_shapes = (tuple(shapes),) if any(shapes) else None
    with preserved(model, training=None):  # One attempt must not see what the last left behind.
        flat = FlatModule(model, example, inputs, lenders=lenders)
        program = torch_private.capture(flat, values, dynamic_shapes, strict=strict)
    if any(map(torch_private.is_fake, program.constants.values())):  # Converting it could crash the process.
        raise ExportError("capture lost the values of a tensor; write `.detach()` in place of `.data`")
    detach_weights(program)
    give_sizes(program, lenders, to_all=False)
    # A dynamic int that the model fixes is a constant of the program.
    pairs = zip(inputs, torch_private.user_inputs(program), strict=True)
    kept = [leaf for leaf, value in pairs if isinstance(value, torch.Tensor | torch.SymInt)]
    return Captured(program, _name(strict), kept, sizes, static, lenders)


def _name(strict: bool) -> str:
    return "strict" if strict else "non-strict"
