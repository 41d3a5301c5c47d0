"""`dynamic_axes` and `dynamic_shapes`: reading either onto the example's inputs, and writing either back."""

import dataclasses
import inspect
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from torch.export import Dim

from onnxpass.errors import InputError, did_you_mean
from onnxpass.exporter import trees
from onnxpass.exporter.example import Axis, Example, Input
from onnxpass.exporter.warning import warn
from onnxpass.passes.editing import Names

DynamicAxes = Mapping[str, Mapping[int, str] | Sequence[int]]

_Hint = type(Dim.AUTO)


def axes_to_shapes(
    model: Any,
    args: Any,
    dynamic_axes: DynamicAxes | None,
    *,
    kwargs: Mapping[str, Any] | None = None,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
) -> dict[str, Any] | None:
    """The `dynamic_shapes` that say the same of the inputs: keyed and nested like `forward`'s arguments."""
    if dynamic_axes is None:
        return None
    example = Example(model, args, kwargs, input_names, output_names)
    read_axes(example, dynamic_axes)
    axes = {leaf.path: _axis_names(leaf) or None for leaf in example.inputs}

    def nest(tree: Any, path: trees.Path) -> Any:
        items = trees.children(tree)
        if items is None:
            return axes[path]
        if isinstance(tree, Mapping):
            return {key: nest(child, (*path, key)) for key, child in items}
        if trees.is_object(tree):
            return [axes[leaf.path] for leaf in trees.leaves(tree, path)]
        nested = [nest(child, (*path, key)) for key, child in items]
        return (
            tree._make(nested) if hasattr(tree, "_make") else tuple(nested) if type(tree) is tuple else nested
        )

    return _grouped(example, nest(example.arguments, ()))


def shapes_to_axes(
    model: Any,
    args: Any,
    dynamic_shapes: Any,
    *,
    kwargs: Mapping[str, Any] | None = None,
    input_names: Sequence[str] | None = None,
) -> dict[str, dict[int, str]] | None:
    """The `dynamic_axes` that say the same: keyed by the names of the model's inputs."""
    if dynamic_shapes is None:
        return None
    example = Example(model, args, kwargs, input_names)
    read_shapes(example, dynamic_shapes, model)
    return {leaf.name: _axis_names(leaf) for leaf in example.inputs if leaf.axes}


def read_axes(example: Example, dynamic_axes: DynamicAxes) -> dict[str, dict[int, str]]:
    """Mark the inputs' axes, and return the names given to the outputs' axes."""
    reader, outputs = _Reader(example, "dynamic_axes"), {}
    for key, axes in named_axes(dynamic_axes).items():
        if key in example.output_names:
            outputs[key] = axes
        elif axes:
            path = reader.find(key)
            for leaf in reader.tensors_under(path):
                reader.read_tensor(leaf, axes)
        else:
            reader.find(key, may_be_absent=True)
    return outputs


def named_axes(dynamic_axes: DynamicAxes) -> dict[str, dict[int, Any]]:
    """Turn the list form into the dict form, with the names that the TorchScript exporter chose."""
    if not isinstance(dynamic_axes, Mapping):
        raise InputError(f"dynamic_axes takes a dict from names to axes, not {dynamic_axes!r}")
    named = {}
    for key, axes in dynamic_axes.items():
        if not isinstance(axes, Mapping | list | tuple | None) or not all(type(a) is int for a in axes or ()):
            raise InputError(f"dynamic_axes[{key!r}] takes {{axis: name}} or [axis, ...], not {axes!r}")
        if isinstance(axes, Mapping) and not all(_is_name(name) for name in axes.values()):
            raise InputError(f"dynamic_axes[{key!r}] takes a name for each axis, not {axes!r}")
        listed = {axis: f"{key}_dynamic_axes_{count}" for count, axis in enumerate(axes or (), 1)}
        named[key] = dict(axes) if isinstance(axes, Mapping) else listed
    return named


def read_shapes(example: Example, dynamic_shapes: Any, model: Any) -> None:
    """Mark the inputs' axes."""
    reader = _Reader(example, "dynamic_shapes")
    if hasattr(dynamic_shapes, "dynamic_shapes"):  # A ShapesCollection or AdditionalInputs.
        args, kwargs = example.call({})
        dynamic_shapes = dynamic_shapes.dynamic_shapes(model, tuple(args), kwargs)
    if isinstance(dynamic_shapes, list | tuple):
        dynamic_shapes = reader.by_path(dynamic_shapes)
    elif isinstance(dynamic_shapes, Mapping):
        specs = reader.ungrouped(dynamic_shapes)
        dynamic_shapes = [(reader.find(key, may_be_absent=not spec), spec) for key, spec in specs]
    else:
        raise InputError(f"dynamic_shapes takes a tuple, a list or a dict, not {dynamic_shapes!r}")
    for path, spec in dynamic_shapes:
        if path:
            reader.read(path, spec)


def read_both(
    example: Example, dynamic_axes: DynamicAxes | None, dynamic_shapes: Any, model: Any
) -> dict[str, dict[int, str]]:
    """Mark the axes of either, and return the outputs'. Where both have an axis, `dynamic_shapes` leads."""
    outputs = {} if dynamic_axes is None else read_axes(example, dynamic_axes)
    if dynamic_shapes is None:
        return outputs
    named = [leaf.axes for leaf in example.inputs]
    for leaf in example.inputs:
        leaf.axes = {}
    read_shapes(example, dynamic_shapes, model)
    for leaf, axes in zip(example.inputs, named, strict=True):
        for index, axis in axes.items():
            shaped = leaf.axes.setdefault(index, axis)
            if shaped.name == _default_name(leaf, index):
                leaf.axes[index] = dataclasses.replace(shaped, name=axis.name, required=True)
            elif shaped.name != axis.name:
                warn(
                    f"dynamic_shapes names axis {index} of {leaf.name!r} {shaped.name!r}, "
                    f"so the name {axis.name!r} from dynamic_axes is not used there"
                )
    return outputs


def separate_unequal_axes(example: Example) -> None:
    """One name means one size to a runtime, so axes whose examples differ cannot share theirs."""
    free = Names(axis.name for leaf in example.inputs for axis in leaf.axes.values())
    names: dict[str, dict[int, str]] = {}
    for leaf in example.inputs:
        for index, axis in leaf.axes.items():
            size, by_size = leaf.value.shape[index], names.setdefault(axis.name, {})
            if size not in by_size:
                by_size[size] = free.fresh(axis.name) if by_size else axis.name
                if by_size[size] != axis.name:
                    warn(
                        f"axis {axis.name!r} has sizes {next(iter(by_size))} and {size} in the example, "
                        f"so axis {index} of {leaf.name!r} is named {by_size[size]!r}"
                    )
            leaf.axes[index] = dataclasses.replace(axis, name=by_size[size])


class _Reader:
    def __init__(self, example: Example, argument: str) -> None:
        self._example, self._argument = example, argument
        self._leaves = {leaf.path: leaf for leaf in example.inputs}
        self._meanings: dict[str, dict[trees.Path, None]] = {
            name: {(name,): None} for name in example.arguments
        }
        for leaf in example.inputs:
            self._meanings.setdefault(leaf.name, {})[leaf.path] = None
        for leaf in example.inputs:
            self._meanings.setdefault(trees.path_name(leaf.path), {leaf.path: None})

    def find(self, key: str, *, may_be_absent: bool = False) -> trees.Path:
        """The argument or leaf that a key means, by its name in `forward` or its new name."""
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
        """Match a tuple with the arguments, with `*args` and `**kwargs` spread or as one item each."""
        example = self._example
        grouped = list(_grouped(example, example.arguments))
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
        if spec is None:
            return
        if path in self._leaves:
            leaf = self._leaves[path]
            if leaf.is_tensor:
                self.read_tensor(leaf, spec)
            elif type(leaf.value) is int and isinstance(spec, _Hint | Dim | str):
                leaf.is_dynamic_int = spec != Dim.STATIC
            elif spec and not isinstance(spec, int):
                self.tensors_under(path)
            return
        tree = self._at(path)
        if trees.is_object(tree):
            self._read_object(path, spec)
            return
        keys = [key for key, _ in trees.children(tree) or ()]
        if isinstance(spec, list | tuple) and len(spec) == len(keys):
            spec = dict(zip(keys, spec, strict=True))
        if not isinstance(spec, Mapping) or not set(spec) <= set(keys):
            raise self._error(path, f"must be nested like the argument, whose keys are {keys}, not {spec!r}")
        for key, inner in spec.items():
            self.read((*path, key), inner)

    def read_tensor(self, leaf: Input, spec: Any) -> None:
        rank = leaf.value.ndim
        if not _is_axes(spec) or (not isinstance(spec, Mapping) and len(spec) > rank):
            raise self._error(leaf.path, f"takes {{axis: name}} or a list of {rank} sizes, not {spec!r}")
        for index, size in spec.items() if isinstance(spec, Mapping) else enumerate(spec):
            if not -rank <= index < rank:
                raise self._error(leaf.path, f"names axis {index}, and the example has {rank} axes")
            if isinstance(size, int) and size != leaf.value.shape[index]:
                raise self._error(leaf.path, f"fixes axis {index} at {size}, which is not the example's size")
            axis = _axis_of(size, _default_name(leaf, index % rank))
            if axis and leaf.axes.setdefault(index % rank, axis) != axis:
                raise self._error(leaf.path, f"gives axis {index} two meanings; keep one")
            if axis and not axis.least <= leaf.value.shape[index] <= (axis.most or sys.maxsize):
                raise self._error(leaf.path, f"gives {axis.name!r} a range that the example lies outside")

    def tensors_under(self, path: trees.Path) -> list[Input]:
        found = self._tensors(path)
        # A scalar has no axes, but calls that named scalars listed them with the rest.
        if not found and not trees.is_scalar(self._at(path)):
            raise self._error(path, f"has axes, but the example passes no tensor there: {self._at(path)!r}")
        return found

    def _read_object(self, path: trees.Path, spec: Any) -> None:
        """A cache takes one set of axes for all its tensors, or one for each in order, nested in any way."""
        specs, inputs = _flat_axes(spec), self._tensors(path)
        if len(specs) not in (1, len(inputs)):
            raise self._error(path, f"needs one set of axes, or one for each of its {len(inputs)} tensors")
        for leaf, axes in zip(inputs, specs * len(inputs), strict=False):
            self.read(leaf.path, axes)

    def _is_group(self, name: str, spec: Any) -> bool:
        items = self._example.groups.get(name)
        if items is None or not isinstance(spec, Mapping | list | tuple):
            return False
        if self._example.signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD:
            return isinstance(spec, Mapping) and set(spec) <= set(items)
        if isinstance(spec, Mapping) or len(spec) != len(items):
            return False
        first = self._example.arguments[items[0]]
        return len(items) > 1 or _depth(spec) > _depth(first) + 1

    def _tensors(self, path: trees.Path) -> list[Input]:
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


def _default_name(leaf: Input, index: int) -> str:
    return f"{leaf.name}_dim_{index}"


def _axis_of(size: Any, default_name: str) -> Axis | None:
    if size is None or isinstance(size, int) or size == Dim.STATIC:
        return None
    if isinstance(size, str):
        return Axis(size)
    most = int(size.max) if size.max is not None and size.max < sys.maxsize else None
    if isinstance(size, _Hint):
        return Axis(default_name, size.type != Dim.AUTO.type, size.min or 0, most)
    step = size.fn(1) - size.fn(0) if hasattr(size, "fn") else 1
    return Axis(size.__name__, True, int(size.min), most, step)


def _is_name(size: Any) -> bool:
    return isinstance(size, Dim | _Hint | str) and size != ""


def _is_axes(spec: Any) -> bool:
    if not isinstance(spec, Mapping | list | tuple):
        return False
    pairs = spec.items() if isinstance(spec, Mapping) else enumerate(spec)
    return all(type(key) is int and isinstance(size, Dim | _Hint | str | int | None) for key, size in pairs)


def _flat_axes(spec: Any) -> list[Any]:
    if _is_axes(spec) or not isinstance(spec, Mapping | list | tuple):
        return [spec]
    return [axes for _, inner in trees.children(spec) or () for axes in _flat_axes(inner)]


def _depth(tree: Any) -> int:
    if not isinstance(tree, Mapping | list | tuple):
        return 0
    return 1 + max((_depth(child) for _, child in trees.children(tree) or ()), default=0)


def _axis_names(leaf: Input) -> dict[int, str]:
    return {index: axis.name for index, axis in sorted(leaf.axes.items())}


def _grouped(example: Example, by_argument: Mapping[str, Any]) -> dict[str, Any]:
    """Keyed as `torch.export` wants: one item for all of `*args`, and one for all of `**kwargs`."""
    grouped = {}
    for name, parameter in example.signature.parameters.items():
        if name in example.groups:
            items = {item: by_argument[item] for item in example.groups[name]}
            grouped[name] = items if parameter.kind is parameter.VAR_KEYWORD else tuple(items.values())
        elif name in by_argument:
            grouped[name] = by_argument[name]
    return grouped
