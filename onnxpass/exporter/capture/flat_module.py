"""A wrapper that gives the user's module a flat signature, which torch.export handles reliably.

forward(x, *, extra={"mask": m}) -> {"y": y}   ->   forward(x, m) -> (y,)
"""

from collections.abc import Mapping, Sequence
from typing import Any
from unittest import mock

import torch

from onnxpass.errors import ExportError
from onnxpass.exporter import torch_private
from onnxpass.exporter.blocks.borrowed_sizes import Lenders, unedited, with_sizes
from onnxpass.exporter.inputs import trees
from onnxpass.exporter.inputs.example import Example, ExampleInput
from onnxpass.exporter.inputs.example_sizes import Resizer

# The user's module is this child. It is taken out of every name and scope again.
ROOT = "onnxpass_root"
_READ_DATA, _WRITE_DATA = torch.Tensor.data.__get__, torch.Tensor.data.__set__


class FlatModule(torch.nn.Module):  # type: ignore[misc]
    """Calls the model with arguments rebuilt from flat inputs, and tells capture which sizes are equal."""

    def __init__(
        self,
        model: Any,
        example: Example,
        inputs: Sequence[ExampleInput],
        *,
        ties_axes: bool = True,
        lenders: Lenders | None = None,
    ) -> None:
        super().__init__()
        setattr(self, ROOT, model)
        self.training = getattr(model, "training", False)
        paths = [leaf.path for leaf in inputs]
        axes = [[(index, axis.name) for index, axis in leaf.axes.items()] for leaf in inputs]
        axes = [[] if place in (lenders or ()) else named for place, named in enumerate(axes)]
        sums = Resizer(example).declared

        # A closure, since torch.export would take the example's tensors for constants of this module.
        def arguments(values: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
            if ties_axes:
                sizes: dict[str, Any] = {}
                for value, named in zip(values, axes, strict=True):
                    for index, name in named:
                        torch_private.assume(value.shape[index] == sizes.setdefault(name, value.shape[index]))
                for name, total in sums.items():
                    torch_private.assume(sizes[name] == total.of(sizes))
            return example.call(dict(zip(paths, values, strict=True)))

        self.arguments = arguments
        self.lenders = lenders or {}

    def forward(self, *inputs: Any) -> tuple[Any, ...]:
        values = with_sizes(inputs, self.lenders)
        args, kwargs = self.arguments(values)
        if torch.compiler.is_dynamo_compiling() or not torch_private.is_capturing():
            return flat_outputs(getattr(self, ROOT)(*args, **kwargs))
        with unedited(values, self.lenders), _CaptureWorkarounds():
            return flat_outputs(getattr(self, ROOT)(*args, **kwargs))


class _CaptureWorkarounds(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Reads `.data` as `.detach()`, since capture loses track of the former, and skips a check on values."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == _WRITE_DATA:  # Capture would not see it, and go on with the old values.
            raise ExportError("an assignment to `.data` cannot be traced, but one to a new variable can")
        if func is torch.nn.functional.gaussian_nll_loss:
            # It reads the variances, only to reject negative ones.
            with mock.patch.object(torch, "any", lambda _: False):
                return func(*args, **kwargs)
        return args[0].detach() if func == _READ_DATA else func(*args, **(kwargs or {}))


def flat_inputs(inputs: Sequence[ExampleInput], values: Mapping[trees.Path, Any]) -> tuple[Any, ...]:
    """Return the arguments of a `FlatModule`: the example's leaves, with these values in place of some."""
    return tuple(
        leaf.value if leaf.is_dynamic_int else as_tensor(values.get(leaf.path, leaf.value)) for leaf in inputs
    )


def flat_outputs(result: Any) -> tuple[Any, ...]:
    """Return the tensors and numbers of a result. None is left out, as both of torch's exporters do."""
    values = [leaf.value for leaf in trees.leaves(result)]
    return tuple([as_tensor(v) for v in values if isinstance(v, torch.Tensor) or trees.is_scalar(v)])


def as_tensor(value: Any) -> torch.Tensor:
    """Turn a Python number into a tensor of the dtype that the TorchScript exporter gives it."""
    if isinstance(value, torch.Tensor):
        return value
    if isinstance(value, bool | torch.SymBool):
        return torch.scalar_tensor(value, dtype=torch.bool)
    return torch.scalar_tensor(
        value, dtype=torch.int64 if isinstance(value, int | torch.SymInt) else torch.float64
    )


def without_root(path: str) -> str:
    """Turn a module's path in the wrapper into its path in the user's model."""
    return path.removeprefix(ROOT).removeprefix(".")
