"""Making a TorchScript export fail on the inputs for which the model's Python would do something else.

A trace keeps one side of `if x.shape[0] > 4` or `if x.sum() > 0`, and makes a constant of `int(n)`. Each
tensor that Python reads is therefore compared, in the graph, with the value that it had in the trace.
"""

import functools
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import onnx_ir as ir
import torch

from onnxpass.exporter.functions import markers
from onnxpass.exporter.ignored_names import listed
from onnxpass.exporter.messages import is_library_file
from onnxpass.graph.assertions import assert_before_outputs, size_of
from onnxpass.graph.builder import Builder
from onnxpass.graph.constants import constant_value
from onnxpass.pipeline.runner import Pipeline

# The methods that give Python a tensor's contents, each with the tensor that holds what Python learns.
_READS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("__index__", "__float__", "__array__", "item", "tolist", "numpy"), lambda x, *_: x),
    **dict.fromkeys(("__bool__", "is_nonzero"), lambda x: x.bool()),
    "__int__": lambda x: x.long(),
    "__len__": lambda x: x.shape[0],
    "equal": lambda x, y: (x == y).all() if x.shape == y.shape else x.new_zeros(()),
}
# A runtime rounds differently from PyTorch, also on the example.
_FLOAT_TOLERANCE = 1e-3


class PythonRead(NamedTuple):
    """A value that Python read at `place`. `differs` is a traced flag, which is false on the example."""

    differs: Any
    place: str


class PythonReads(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Collects what Python reads of tensors during a trace."""

    def __init__(self) -> None:
        super().__init__()
        self.found: list[PythonRead] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        with warnings.catch_warnings(action="ignore"):  # The tracer warns of the constants made here.
            for tensor in _tensors_read(getattr(func, "__name__", ""), args, kwargs or {}):
                self.found.append(PythonRead(_differs(tensor), _place()))
        return result


def _tensors_read(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Iterator[Any]:
    """Yield the traced tensors on which the Python result of this torch call depends."""
    if name in _READS:
        yield _READS[name](*args[:2])
    elif name == "split":  # The number of pieces.
        given = dict(zip(("tensor", "split_size", "dim"), args, strict=False)) | kwargs
        size = given.get("split_size")
        if isinstance(size, int) and size:
            yield (args[0].shape[given.get("dim", 0)] + size - 1) // size
    elif name in ("tensor", "as_tensor") and args and isinstance(args[0], list | tuple):
        yield from (item for item in args[0] if isinstance(item, torch.Tensor))


def _differs(tensor: Any) -> Any:
    """Return a traced flag that is true if the tensor has other values than it has now."""
    value = tensor.detach().float() if tensor.is_floating_point() else tensor.long()
    seen = torch.tensor(value.tolist(), dtype=value.dtype)
    changes = value != seen
    if value.is_floating_point():
        changes = changes & ~((value - seen).abs() < _FLOAT_TOLERANCE * seen.abs())
    return changes.long().sum() > 0


def _place() -> str:
    """Return the `file:line` of the model's code that is running."""
    frames = ((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(None))
    return next((f"{Path(file).name}:{line}" for file, line in frames if not is_library_file(file)), "")


class ReadCheck(NamedTuple):
    """A `PythonRead` in the graph. It does not count where one of the `harmless` input axes has size 1."""

    differs: ir.Value
    place: str
    harmless: Sequence[tuple[ir.Value, int]] = ()


def may_fail(model: ir.Model, flags: Sequence[ir.Value]) -> list[bool]:
    """Return, for each of these outputs, whether it depends on the inputs.

    Most test static sizes, and do not.
    """
    copy = model.clone()
    outputs = {value.name: value for value in copy.graph.outputs}
    copy.graph.outputs.clear()
    copy.graph.outputs.extend(outputs[flag.name] for flag in flags)
    markers.remove_marks([node for node in copy.graph if markers.is_mark(node)])
    return [constant_value(value) is None for value in Pipeline("optimize")(copy).model.graph.outputs]


def add_checks(model: ir.Model, checks: Sequence[ReadCheck]) -> None:
    """Make the model fail at run time if any of the checks' flags is true."""

    def violation(build: Builder, check: ReadCheck) -> ir.Value:
        flag = check.differs
        for value, axis in check.harmless:
            is_one = build.op("Equal", size_of(build, value, axis), build.constant(1))
            flag = build.op("And", flag, build.op("Not", is_one))
        return flag

    def violations(build: Builder) -> ir.Value:
        flags = (violation(build, check) for check in checks)
        return functools.reduce(functools.partial(build.op, "Or"), flags)

    places = listed(list(dict.fromkeys(check.place for check in checks)))
    assert_before_outputs(model, violations, f"the model was exported only for the values read at {places}")
