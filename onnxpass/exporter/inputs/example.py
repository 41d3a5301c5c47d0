"""The example call: its arguments bound to `forward`, flattened, and named."""

import collections
import dataclasses
import inspect
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from onnxpass.errors import InputError
from onnxpass.exporter.inputs import trees
from onnxpass.graph.names import Names


@dataclasses.dataclass(frozen=True)
class DynamicAxis:
    """A dynamic axis. Axes with one name have one size.

    `required` is false for `Dim.AUTO`, which lets the model fix the axis. `step` is 4 for `4 * Dim("n")`.
    """

    name: str
    required: bool = True
    least: int = 0
    most: int | None = None
    step: int = 1


@dataclasses.dataclass(eq=False)
class ExampleInput:
    """One leaf of the arguments. A Python scalar that has a name, or is dynamic, is a model input too."""

    path: trees.Path
    value: Any
    name: str = ""
    is_renamed: bool = False
    is_dynamic_int: bool = False
    axes: dict[int, DynamicAxis] = dataclasses.field(default_factory=dict)

    @property
    def is_tensor(self) -> bool:
        return isinstance(self.value, torch.Tensor)

    @property
    def is_named_scalar(self) -> bool:
        return self.is_renamed and trees.is_scalar(self.value) and not self.is_dynamic_int


class Example:
    """The example's arguments, bound to `forward` and in its order, whatever the order of the keywords.

    Attributes:
        arguments: By name. The items of `*args` are `args_0`, `args_1`; those of `**kwargs` have their keys.
        groups: For `*args` and `**kwargs`, the names of their items.
        inputs: The leaves of the arguments.
    """

    def __init__(
        self,
        model: Any,
        args: Any,
        kwargs: Mapping[str, Any] | None,
        input_names: Sequence[str] | None = None,
        output_names: Sequence[str] | None = None,
    ) -> None:
        self.signature = _signature_of(model)
        args, kwargs = _split(self.signature, args, kwargs)
        self.arguments, self.groups = name_arguments(self.signature, args, kwargs)
        self._positional = len(args)
        self.inputs = [ExampleInput(leaf.path, leaf.value) for leaf in trees.leaves(self.arguments)]
        self.output_names = read_names("output_names", output_names)
        self._name_inputs(read_names("input_names", input_names))

    def call(self, values: Mapping[trees.Path, Any]) -> tuple[list[Any], dict[str, Any]]:
        """Return fresh `args` and `kwargs`, with new values at some leaves."""
        items = list(trees.rebuild(self.arguments, values).items())
        return [value for _, value in items[: self._positional]], dict(items[self._positional :])

    def _name_inputs(self, names: list[str]) -> None:
        """Give the leaves the user's names in order, and default names to the rest."""
        if shared := sorted({*names} & {*self.output_names}):
            raise InputError(f"{shared[0]!r} is in both input_names and output_names; rename one")
        # The dynamo exporter counts only tensors; the TorchScript one counted Python scalars too.
        tensors = [leaf for leaf in self.inputs if leaf.is_tensor]
        numbers = [leaf for leaf in self.inputs if leaf.is_tensor or trees.is_scalar(leaf.value)]
        counted = next((kind for kind in (tensors, numbers, self.inputs) if len(names) <= len(kind)), None)
        if counted is None:
            raise InputError(
                f"input_names has {len(names)} names and the example only {len(self.inputs)} inputs; "
                f"remove {names[len(self.inputs)]!r} or pass its argument"
            )
        for leaf, name in zip(counted, names, strict=False):
            leaf.name = name
            leaf.is_renamed = True
        free = Names([*names, *self.output_names])
        for leaf in self.inputs:
            leaf.name = leaf.name or free.fresh(trees.path_name(leaf.path))


def read_names(argument: str, names: Sequence[str] | None) -> list[str]:
    """Check `input_names` or `output_names`, and return them as a list."""
    is_list = isinstance(names, Iterable | None) and not isinstance(names, str | set | frozenset)
    listed = list(names or ()) if is_list else []
    if not is_list or not all(isinstance(name, str) and name for name in listed):
        raise InputError(f"{argument} takes a list of names, not {names!r}")
    if repeated := [name for name, count in collections.Counter(listed).items() if count > 1]:
        raise InputError(f"{argument} has {repeated[0]!r} twice; give each its own name")
    return listed


def name_arguments(
    signature: inspect.Signature, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, list[str]]]:
    """Bind a call to `forward`. Return each argument by name, and the names in `*args` and `**kwargs`."""
    try:
        bound = signature.bind(*args, **kwargs)
    except TypeError as error:
        raise InputError(f"the example does not fit forward{signature}: {error}") from None
    arguments: dict[str, Any] = {}
    groups: dict[str, list[str]] = {}
    free = Names([*signature.parameters, *kwargs])
    for name, value in bound.arguments.items():
        kind = signature.parameters[name].kind
        if kind is inspect.Parameter.VAR_POSITIONAL:
            value = {free.fresh(f"{name}_{index}"): item for index, item in enumerate(value)}
        elif kind is not inspect.Parameter.VAR_KEYWORD:
            arguments[name] = value
            continue
        arguments.update(value)
        groups[name] = list(value)
    return arguments, groups


def _signature_of(model: Any) -> inspect.Signature:
    try:
        return inspect.signature(getattr(model, "forward", model))
    except (TypeError, ValueError):  # A scripted module has none.
        return inspect.signature(lambda *args, **kwargs: None)


def _split(
    signature: inspect.Signature, args: Any, kwargs: Mapping[str, Any] | None
) -> tuple[Sequence[Any], Mapping[str, Any]]:
    """Split the example into args and kwargs as torch does.

    A last dict holds keywords if `forward` takes them.
    """
    given = tuple(args) if type(args) in (tuple, list) else (args,)
    readings: list[tuple[Sequence[Any], Mapping[str, Any]]] = [(given, kwargs or {})]
    if not kwargs and given and isinstance(given[-1], dict):
        readings.insert(0, (given[:-1], given[-1]))
    if isinstance(args, list):
        readings.append(((args,), kwargs or {}))
    if isinstance(args, tuple) and type(args) is not tuple:
        readings.insert(0, (tuple(args), kwargs or {}))
    for positional, keywords in readings:
        try:
            signature.bind(*positional, **keywords)
        except TypeError:
            continue
        return positional, keywords
    return readings[0]
