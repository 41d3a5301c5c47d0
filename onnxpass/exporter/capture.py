"""Capturing the module as an ExportedProgram: non-strict, then strict."""

import dataclasses
import logging
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.export import Dim

from onnxpass.errors import one_line
from onnxpass.exporter import internals
from onnxpass.exporter.example import Example, Input
from onnxpass.exporter.flat import Flat, as_tensor
from onnxpass.exporter.resizing import Resizer, Sizes
from onnxpass.exporter.warning import warn

logger = logging.getLogger(__name__)


@dataclasses.dataclass
class Captured:
    """A program, the leaves that are its inputs, and the sizes at which it was traced."""

    program: Any
    strategy: str
    inputs: Sequence[Input]
    sizes: Sizes

    def traced_sizes(self) -> dict[str, Any]:
        """For each named axis, a symbolic size, or a number if the model fixed it."""
        values = [
            v for v in internals.user_inputs(self.program) if isinstance(v, torch.Tensor | torch.SymInt)
        ]
        sizes = {}
        for leaf, value in zip(self.inputs, values, strict=True):
            for index, axis in leaf.axes.items():
                size = value.shape[index]
                least, most = (size, size) if isinstance(size, int) else internals.bounds(size)
                sizes[axis.name] = least if least == most else size
        return sizes


def capture(model: torch.nn.Module, example: Example) -> Captured:
    """Try each way in turn. If all fail, raise the error of non-strict capture on the example as given."""
    resizer, errors = Resizer(example), []
    for strict in (False, True):
        for inputs in _choices_of_inputs(example):
            try:
                captured = _capture_at_best_size(model, example, inputs, resizer, strict=strict)
            except Exception as error:
                logger.info("%s capture failed: %s", _name(strict), one_line(error))
                errors += [] if strict else [error]
                continue
            for leaf in example.inputs:
                if leaf not in captured.inputs and (leaf.is_named_scalar or leaf.is_dynamic_int):
                    warn(
                        f"{leaf.name!r} is not an input: the model needs its Python value, "
                        f"so it is fixed at {leaf.value!r}"
                    )
            return captured
    raise errors[-1]


def model_inputs(example: Example) -> list[Input]:
    return [leaf for leaf in example.inputs if leaf.is_tensor or leaf.is_dynamic_int or leaf.is_named_scalar]


def _choices_of_inputs(example: Example) -> Iterator[list[Input]]:
    """A named scalar becomes a tensor, as it did under TorchScript, unless the model cannot take that."""
    inputs = model_inputs(example)
    yield inputs
    if any(leaf.is_named_scalar for leaf in inputs):
        yield [leaf for leaf in inputs if not leaf.is_named_scalar]


def _capture_at_best_size(
    model: torch.nn.Module, example: Example, inputs: list[Input], resizer: Resizer, *, strict: bool
) -> Captured:
    *grown, given = [sizes for sizes in resizer.for_capture() if sizes != resizer.sizes] + [resizer.sizes]
    for sizes in grown:
        try:
            captured = _capture(model, example, inputs, resizer, sizes, strict=strict)
        except Exception as error:
            logger.info("capture at %s failed: %s", sizes, one_line(error))
            continue
        traced = captured.traced_sizes()
        if not any(isinstance(traced[name], int) for name in sizes if sizes[name] != given[name]):
            return captured
    return _capture(model, example, inputs, resizer, given, strict=strict)


def _capture(
    model: torch.nn.Module,
    example: Example,
    inputs: list[Input],
    resizer: Resizer,
    sizes: Sizes,
    *,
    strict: bool,
) -> Captured:
    logger.info("capturing, %s", _name(strict))
    tensors = resizer.values(sizes)
    values, shapes = [], []
    for leaf in inputs:
        # Every axis is AUTO, so that a model which narrows one gets a warning from us and no error.
        axes = {index: Dim.AUTO(min=axis.least, max=axis.most) for index, axis in leaf.axes.items()}
        shapes.append(Dim.AUTO if leaf.is_dynamic_int else axes or None)
        values.append(leaf.value if leaf.is_dynamic_int else as_tensor(tensors.get(leaf.path, leaf.value)))
    dynamic_shapes = (tuple(shapes),) if any(shapes) else None
    program = internals.capture(Flat(model, example, inputs), tuple(values), dynamic_shapes, strict=strict)
    # A dynamic int that the model fixes is a constant of the program.
    pairs = zip(inputs, internals.user_inputs(program), strict=True)
    kept = [leaf for leaf, value in pairs if isinstance(value, torch.Tensor | torch.SymInt)]
    return Captured(program, _name(strict), kept, sizes)


def _name(strict: bool) -> str:
    return "strict" if strict else "non-strict"
