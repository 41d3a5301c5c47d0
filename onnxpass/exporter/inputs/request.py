"""The validated arguments of `export`, and the result of capture and translation."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import onnx_ir as ir

from onnxpass.exporter.functions.selection import SelectedModule
from onnxpass.exporter.inputs.example import Example, ExampleInput
from onnxpass.pipeline.runner import Pipeline


@dataclasses.dataclass(frozen=True, kw_only=True)
class Request:
    """The checked arguments of `export`.

    Attributes:
        selected: The modules that become functions, by path.
        names_opset: Whether the user chose the opset. Then no pass may exceed it.
        training: The mode to export in, or None for the module's own.
        script_options: The arguments that only the TorchScript exporter takes.
        from_metadata: The pass that forms the functions of an ExportedProgram, which has no markers.
    """

    model: Any
    example: Example
    output_axes: Mapping[str, Mapping[int, str]]
    selected: Mapping[str, SelectedModule]
    opset: int
    names_opset: bool = False
    custom_opsets: Mapping[str, int]
    translations: Mapping[Any, Callable[..., Any]]
    training: bool | None
    dynamo: bool
    fallback: bool
    script_options: Mapping[str, Any]
    from_metadata: ir.passes.PassBase | None
    weights_are_inputs: bool
    optimizer: Pipeline | None
    pipeline: Pipeline

    @property
    def in_training(self) -> bool:
        return bool(getattr(self.model, "training", False) if self.training is None else self.training)

    @property
    def plugins(self) -> list[str]:
        """The paths of the modules that become plugins."""
        return [path for path, selected in self.selected.items() if selected.is_plugin]


@dataclasses.dataclass
class TracedModel:
    """An unoptimized model that still holds the markers of the recorded calls.

    Attributes:
        inputs: The example's leaves that are the model's inputs, in order.
        capture: "non-strict", "strict", "torchscript" or "exported-program".
        fixed: The axes that were asked to be dynamic and that the model fixed, with their sizes.
        conditions: What must hold for the model to be right, in sympy, with the axes' names as symbols.
    """

    model: ir.Model
    inputs: list[ExampleInput]
    capture: str
    exported_program: Any = None
    fixed: Mapping[str, int] = dataclasses.field(default_factory=dict)
    conditions: Sequence[Any] = ()
