"""A part of a model, which becomes one ONNX file, and the plan that says how the parts work together."""

import abc
import copy
import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import Any

import onnx_ir as ir

from onnxpass.errors import ExportError, InputError, one_line
from onnxpass.exporter.api import export
from onnxpass.exporter.hf.capture.inputs import HEIGHT, Input, Maker, Sizes, Tensors
from onnxpass.exporter.hf.capture.patches import dense_experts, symbolic_builtins
from onnxpass.exporter.hf.loading.source import Source
from onnxpass.exporter.verify.onnx_checker import checked_later
from onnxpass.exporter.weights.stored import dry_run
from onnxpass.graph.state import StatePiece, record_state

Run = Callable[[str, Tensors], Tensors]
"""Runs the part with this name, on those of the tensors that it takes."""

FIRST_LOGITS, LATER_LOGITS = "logits of the first step", "logits of later steps"


@dataclasses.dataclass(frozen=True)
class Part:
    """`call` computes the outputs from the inputs in PyTorch. `finish` edits the graph that it gave."""

    name: str
    inputs: Sequence[Input]
    example: Tensors
    call: Callable[[Tensors], Tensors]
    finish: Callable[[ir.Model], None] = lambda model: None
    state: Sequence[StatePiece] = ()


class Plan(abc.ABC):
    """How one kind of model is cut into parts, and how those give the results of the whole."""

    parts: Sequence[Part]
    trials: Sequence[Sizes]
    """The sizes to verify at. None is the size of the capture."""

    def __init__(self, source: Source) -> None:
        self.source, self.model = source, source.model

    @abc.abstractmethod
    def sample(self, maker: Maker, sizes: Sizes) -> Tensors:
        """Arguments for the whole model's `forward`."""

    @abc.abstractmethod
    def expected(self, sample: Tensors) -> Tensors:
        """The results of one call of the whole model, which shares no code with the parts."""

    @abc.abstractmethod
    def actual(self, run: Run, sample: Tensors, expected: Tensors) -> Tensors:
        """The same results from the parts. `expected` may only settle an order that the model leaves open."""

    @property
    def has_dynamic_image(self) -> bool:
        return HEIGHT in self.trials[0]

    def with_fixed_image_size(self) -> "Plan":
        """What to use if the image's height and width cannot be dynamic."""
        return self

    def leave_out(self, outputs: Collection[str]) -> bool:
        """From now on, do without these outputs, if the task can. Returns whether it can."""
        return False

    def merge_decoders(self) -> None:
        """From now on, let `files` put the decoders into one."""
        raise InputError(
            f"{type(self.model).__name__} has no two decoders to merge; leave out --merge-decoders"
        )

    def files(self, models: dict[str, ir.Model]) -> dict[str, ir.Model]:
        """The models to verify and write, from those of the parts, which stay as they are."""
        return models

    def parts_in(self, file: str) -> tuple[str, ...]:
        return (file,)


def export_part(model: Any, part: Part, opset: int | None) -> ir.Model:
    """The unoptimized model."""
    try:
        with dense_experts(model), dry_run():
            outputs = list(part.call(part.example))
    except ExportError:
        raise
    except Exception as error:
        raise ExportError(f"PyTorch cannot run it on the inputs made for it: {one_line(error)}") from error
    # A shallow copy and not a wrapper, so that weights and scopes keep their paths in the model.
    view = copy.copy(model)
    view.forward = lambda **inputs: tuple(part.call(inputs).values())
    with dense_experts(model), symbolic_builtins(model), checked_later():
        exported: ir.Model = export(
            view,
            kwargs=part.example,
            input_names=list(part.example),
            output_names=outputs,
            dynamic_shapes={spec.name: spec.axes for spec in part.inputs},
            opset_version=opset,
            optimize=False,
        ).model
    for value, spec in list(zip(exported.graph.inputs, part.inputs, strict=True)):
        if spec.optional and not value.uses():
            exported.graph.inputs.remove(value)
    part.finish(exported)
    record_state(exported, part.state)
    return exported
