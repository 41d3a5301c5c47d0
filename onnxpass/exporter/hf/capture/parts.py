"""A part of a model, which becomes one ONNX file, and the plan that says how the parts work together."""

import abc
import dataclasses
from collections.abc import Callable, Collection, Sequence

import onnx_ir as ir

from onnxpass.errors import InputError
from onnxpass.exporter.hf.capture.input_specs import HEIGHT, InputFactory, InputSpec, Sizes, Tensors
from onnxpass.exporter.hf.loading.source import ModelSource
from onnxpass.graph.state import StatePiece

RunPart = Callable[[str, Tensors], Tensors]
"""Runs the part with this name, on those of the tensors that it takes."""

FIRST_LOGITS, LATER_LOGITS = "logits of the first step", "logits of later steps"


@dataclasses.dataclass(frozen=True)
class Part:
    """A piece of a model that becomes one ONNX graph.

    Attributes:
        example: The inputs that it is captured with.
        call: Computes its outputs from its inputs, in PyTorch.
        finish: Edits the captured graph.
        state: The caches among its inputs and outputs, which are recorded in the model.
    """

    name: str
    inputs: Sequence[InputSpec]
    example: Tensors
    call: Callable[[Tensors], Tensors]
    finish: Callable[[ir.Model], None] = lambda model: None
    state: Sequence[StatePiece] = ()


class ExportPlan(abc.ABC):
    """How one kind of model is cut into parts, and how those give the results of the whole.

    Attributes:
        trials: The sizes to verify at, which all differ from those of the capture.
        merged: For each file that holds two decoders, the parts for the first step and the later ones.
    """

    parts: Sequence[Part]
    trials: Sequence[Sizes]

    def __init__(self, source: ModelSource) -> None:
        self.source = source
        self.model = source.model
        self.merged: dict[str, tuple[str, str]] = {}

    @abc.abstractmethod
    def sample(self, factory: InputFactory, sizes: Sizes) -> Tensors:
        """Make arguments for the whole model's `forward`."""

    @abc.abstractmethod
    def expected(self, sample: Tensors) -> Tensors:
        """Compute the results with one call of the whole model, which shares no code with the parts."""

    @abc.abstractmethod
    def actual(self, run: RunPart, sample: Tensors, expected: Tensors) -> Tensors:
        """Compute the same results from the parts. `expected` may only settle an order that is left open."""

    @property
    def has_dynamic_image(self) -> bool:
        return HEIGHT in self.trials[0]

    def with_fixed_image_size(self) -> "ExportPlan":
        """Return the plan to use if the image's height and width cannot be dynamic."""
        return self

    def leave_out(self, outputs: Collection[str]) -> bool:
        """Drop these outputs from the plan if the task can do without them, and return whether it can."""
        return False

    def merge_decoders(self) -> None:
        """Plan one file for both decoders. Raises `InputError` if the model does not have two."""
        raise InputError(
            f"{type(self.model).__name__} has no two decoders to merge; leave out --merge-decoders"
        )

    def parts_in(self, file: str) -> tuple[str, ...]:
        """Return the names of the parts that a file holds."""
        return self.merged.get(file, (file,))
