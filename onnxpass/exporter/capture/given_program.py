"""Treating an ExportedProgram that the user captured like one of our own captures."""

import dataclasses
from typing import Any

import torch

from onnxpass.errors import InputError
from onnxpass.exporter import torch_private
from onnxpass.exporter.capture.torch_export import Captured
from onnxpass.exporter.inputs import trees
from onnxpass.exporter.inputs.example import DynamicAxis, Example, ExampleInput, name_arguments
from onnxpass.exporter.inputs.example_sizes import Resizer


def as_captured(program: Any, example: Example) -> Captured:
    """Match the program's inputs with the example's leaves, and mark the leaves with its dynamic axes."""
    inputs = _paired_inputs(program, example)
    _mark_dynamic_axes(program, inputs)
    return Captured(program, "exported-program", list(inputs), Resizer(example).sizes)


def _paired_inputs(program: Any, example: Example) -> dict[ExampleInput, Any]:
    """Return the program's fake tensor or symbolic int for each leaf that is an input."""
    values = torch_private.user_inputs(program)
    leaves = _in_program_order(program, example)
    if len(leaves) != len(values):
        leaves = [leaf for leaf in leaves if leaf.is_tensor]
    if len(leaves) != len(values):
        values = [value for value in values if isinstance(value, torch.Tensor)]
    if len(leaves) != len(values):
        raise InputError(f"the example has {len(leaves)} tensors and the ExportedProgram takes {len(values)}")
    pairs = zip(leaves, values, strict=True)
    return {leaf: value for leaf, value in pairs if isinstance(value, torch.Tensor | torch.SymInt)}


def _mark_dynamic_axes(program: Any, inputs: dict[ExampleInput, Any]) -> None:
    """Give each symbolic axis the program's range, and the user's name for it or else the symbol's."""
    sizes = [
        (leaf, index, torch_private.expression(size))
        for leaf, value in inputs.items()
        for index, size in enumerate(getattr(value, "shape", ()))
        if isinstance(size, torch.SymInt) and not torch_private.expression(size).is_number
    ]
    names = {size: leaf.axes[index].name for leaf, index, size in sizes if index in leaf.axes}
    for leaf, index, size in sizes:
        axis = leaf.axes.get(index) or DynamicAxis(names.get(size, str(size)), required=False)
        if (bounds := program.range_constraints.get(size)) is not None:
            most = int(bounds.upper) if bounds.upper.is_Integer else None
            axis = dataclasses.replace(axis, least=int(bounds.lower), most=most)
        leaf.axes[index] = axis


def _in_program_order(program: Any, example: Example) -> list[ExampleInput]:
    """Sort the example's leaves as the program takes them. A dict's items may be in another order."""
    if program.example_inputs is None:
        return example.inputs
    arguments, _ = name_arguments(example.signature, *program.example_inputs)
    places = {leaf.path: place for place, leaf in enumerate(trees.leaves(arguments))}
    if not all(leaf.path in places for leaf in example.inputs):
        return example.inputs
    return sorted(example.inputs, key=lambda leaf: places[leaf.path])
