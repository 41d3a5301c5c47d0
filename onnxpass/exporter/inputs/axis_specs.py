"""Matching a nested `dynamic_axes` or `dynamic_shapes` to the example's flattened inputs.

{"batch": {"mask": {-1: "length"}}}   ->   axis 1 of the input batch_mask is "length"
"""

import inspect
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from torch.export import Dim

from onnxpass.errors import InputError, did_you_mean
from onnxpass.exporter.inputs import trees
from onnxpass.exporter.inputs.example import DynamicAxis, Example, ExampleInput

_Hint = type(Dim.AUTO)


class SpecReader:
    """Marks the example's inputs with the axes of a spec. `argument` is the spec's name in errors."""

    def __init__(self, example: Example, argument: str) -> None:
        self._example = example
        self._argument = argument
        self._leaves = {leaf.path: leaf for leaf in example.inputs}
        self._meanings: dict[str, dict[trees.Path, None]] = {
            name: {(name,): None} for name in example.arguments
        }
        for leaf in example.inputs:
            self._meanings.setdefault(leaf.name, {})[leaf.path] = None
        for leaf in example.inputs:
            self._meanings.setdefault(trees.path_name(leaf.path), {leaf.path: None})

    def find(self, key: str, *, may_be_absent: bool = False) -> trees.Path:
        """Return the path of the argument or leaf with this name, in `forward` or in `input_names`."""
        if key not in self._meanings:
            if may_be_absent and key in self._example.signature.parameters:
                return ()
            known = [*self._meanings, *self._example.output_names]
            hint = did_you_mean(str(key), known) or f"; the names are {', '.join(known[:20])}"
            raise InputError(f"{self._argument} names {key!r}, which is no input of the example{hint}")
        meanings = list(self._meanings[key])
        found = {tuple(self._tensors(path)): path for path in reversed(meanings) if self._tensors(path)}
        if len(found) > 1:
            raise InputError(
                f"{key!r} in {self._argument} is ambiguous: it could mean two inputs, forward's {key!r} or "
                f"{trees.path_name(meanings[1])!r}, which input_names renames to it; choose another name"
            )
        if found and len(meanings) > 1:
            return next(iter(found.values()))
        return meanings[0]

    def by_path(self, specs: Sequence[Any]) -> list[tuple[trees.Path, Any]]:
        """Pair a tuple of specs with the arguments' paths.

        `*args` and `**kwargs` are spread, or one item each.
        """
        example = self._example
        grouped = list(by_parameter(example, example.arguments))  # The names of `forward`'s parameters.
        if example.groups and len(specs) == len(grouped):
            by_name = dict(zip(grouped, specs, strict=True))
            if all(self._is_group(name, by_name[name]) for name in example.groups):
                return [((name,), spec) for name, spec in self.ungrouped(by_name)]
        passed = [(name,) for name, value in example.arguments.items() if trees.tensors(value)]
        for paths in [(name,) for name in example.arguments], passed:
            if len(paths) == len(specs):
                return list(zip(paths, specs, strict=True))
        raise InputError(
            f"dynamic_shapes has {len(specs)} items and the example {len(example.arguments)} arguments "
            f"({', '.join(example.arguments)}); give one for each, with None for a static one"
        )

    def ungrouped(self, specs: Mapping[str, Any]) -> list[tuple[str, Any]]:
        """Return pairs of name and spec. A spec for all of `*args` or `**kwargs` is split into its items."""
        pairs: list[tuple[str, Any]] = []
        for key, spec in specs.items():
            if key in self._meanings or not self._is_group(key, spec):
                pairs.append((key, spec))
            elif isinstance(spec, Mapping):
                pairs.extend(spec.items())
            else:
                pairs.extend(zip(self._example.groups[key], spec, strict=True))
        return pairs

    def read(self, path: trees.Path, spec: Any) -> None:
        """Mark the leaves under `path`. The spec is nested like the argument there."""
        if spec is None:
            return
        if path in self._leaves:
            self._read_leaf(self._leaves[path], spec)
        elif trees.is_object(self._at(path)):
            self._read_object(path, spec)
        else:
            self._read_container(path, spec)

    def _read_leaf(self, leaf: ExampleInput, spec: Any) -> None:
        if leaf.is_tensor:
            self.read_tensor(leaf, spec)
        elif type(leaf.value) is int and isinstance(spec, _Hint | Dim | str):
            leaf.is_dynamic_int = spec != Dim.STATIC
        elif spec and not isinstance(spec, int):
            self.tensors_under(leaf.path)  # Raises unless it is a scalar.

    def _read_container(self, path: trees.Path, spec: Any) -> None:
        keys = [key for key, _ in trees.children(self._at(path)) or ()]
        if isinstance(spec, list | tuple) and len(spec) == len(keys):
            spec = dict(zip(keys, spec, strict=True))
        if not isinstance(spec, Mapping) or not set(spec) <= set(keys):
            raise self._error(path, f"must be nested like the argument, whose keys are {keys}, not {spec!r}")
        for key, inner in spec.items():
            self.read((*path, key), inner)

    def read_tensor(self, leaf: ExampleInput, spec: Any) -> None:
        """Mark one tensor's axes, from `{axis: name}` or from a list of sizes."""
        rank = leaf.value.ndim
        if not _is_axes(spec) or (not isinstance(spec, Mapping) and len(spec) > rank):
            raise self._error(leaf.path, f"takes {{axis: name}} or a list of {rank} sizes, not {spec!r}")
        for index, size in spec.items() if isinstance(spec, Mapping) else enumerate(spec):
            if not -rank <= index < rank:
                raise self._error(leaf.path, f"names axis {index}, and the example has {rank} axes")
            if isinstance(size, int) and size != leaf.value.shape[index]:
                raise self._error(leaf.path, f"fixes axis {index} at {size}, which is not the example's size")
            axis = _axis_of(size, default_axis_name(leaf, index % rank))
            if axis is None:
                continue
            if leaf.axes.setdefault(index % rank, axis) != axis:
                raise self._error(leaf.path, f"gives axis {index} two meanings; keep one")
            if not axis.least <= leaf.value.shape[index] <= (axis.most or sys.maxsize):
                raise self._error(leaf.path, f"gives {axis.name!r} a range that the example lies outside")

    def tensors_under(self, path: trees.Path) -> list[ExampleInput]:
        """Return the tensors under `path`. Raises if there is neither one nor a scalar."""
        found = self._tensors(path)
        # A scalar has no axes, but calls written for TorchScript list named scalars with the tensors.
        if not found and not trees.is_scalar(self._at(path)):
            raise self._error(path, f"has axes, but the example passes no tensor there: {self._at(path)!r}")
        return found

    def _read_object(self, path: trees.Path, spec: Any) -> None:
        """Mark a cache's tensors, from one set of axes for all, or one for each, nested in any way."""
        specs = _flat_axes(spec)
        inputs = self._tensors(path)
        if len(specs) not in (1, len(inputs)):
            raise self._error(path, f"needs one set of axes, or one for each of its {len(inputs)} tensors")
        for leaf, axes in zip(inputs, specs * len(inputs), strict=False):
            self.read(leaf.path, axes)

    def _is_group(self, name: str, spec: Any) -> bool:
        """Whether the spec is for all of the `*args` or `**kwargs` called `name`, and not for one item."""
        items = self._example.groups.get(name)
        if items is None or not isinstance(spec, Mapping | list | tuple):
            return False
        if self._example.signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD:
            return isinstance(spec, Mapping) and set(spec) <= set(items)
        if isinstance(spec, Mapping) or len(spec) != len(items):
            return False
        first = self._example.arguments[items[0]]
        return len(items) > 1 or _depth(spec) > _depth(first) + 1

    def _tensors(self, path: trees.Path) -> list[ExampleInput]:
        found = (self._leaves.get((*path, *leaf.path)) for leaf in trees.tensors(self._at(path)))
        return [leaf for leaf in found if leaf]

    def _at(self, path: trees.Path) -> Any:
        tree = self._example.arguments
        for key in path:
            tree = tree[key] if isinstance(tree, Mapping | list | tuple) else getattr(tree, key)
        return tree

    def _error(self, path: trees.Path, complaint: str) -> InputError:
        name = self._leaves[path].name if path in self._leaves else trees.path_name(path)
        return InputError(f"{self._argument} for {name!r} {complaint}")


def default_axis_name(leaf: ExampleInput, index: int) -> str:
    return f"{leaf.name}_dim_{index}"


def _axis_of(size: Any, default_name: str) -> DynamicAxis | None:
    """Return the axis that one entry of a spec declares, or None if it is static."""
    if size is None or isinstance(size, int) or size == Dim.STATIC:
        return None
    if isinstance(size, str):
        return DynamicAxis(size)
    most = int(size.max) if size.max is not None and size.max < sys.maxsize else None
    if isinstance(size, _Hint):
        return DynamicAxis(default_name, size.type != Dim.AUTO.type, size.min or 0, most)
    step = size.fn(1) - size.fn(0) if hasattr(size, "fn") else 1
    return DynamicAxis(size.__name__, True, int(size.min), most, step)


def is_axis_name(size: Any) -> bool:
    return isinstance(size, Dim | _Hint | str) and size != ""


def _is_axes(spec: Any) -> bool:
    """Whether the spec describes the axes of one tensor, as opposed to a container."""
    if not isinstance(spec, Mapping | list | tuple):
        return False
    pairs = spec.items() if isinstance(spec, Mapping) else enumerate(spec)
    return all(type(key) is int and isinstance(size, Dim | _Hint | str | int | None) for key, size in pairs)


def _flat_axes(spec: Any) -> list[Any]:
    """Flatten a nested spec to a list with the axes of one tensor in each item."""
    if _is_axes(spec) or not isinstance(spec, Mapping | list | tuple):
        return [spec]
    return [axes for _, inner in trees.children(spec) or () for axes in _flat_axes(inner)]


def _depth(tree: Any) -> int:
    if not isinstance(tree, Mapping | list | tuple):
        return 0
    return 1 + max((_depth(child) for _, child in trees.children(tree) or ()), default=0)


def by_parameter(example: Example, by_argument: Mapping[str, Any]) -> dict[str, Any]:
    """Regroup values as `torch.export` wants: one item for all of `*args`, and one for all of `**kwargs`."""
    grouped = {}
    for name, parameter in example.signature.parameters.items():
        if name in example.groups:
            items = {item: by_argument[item] for item in example.groups[name]}
            grouped[name] = items if parameter.kind is parameter.VAR_KEYWORD else tuple(items.values())
        elif name in by_argument:
            grouped[name] = by_argument[name]
    return grouped
