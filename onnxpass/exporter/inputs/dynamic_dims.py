"""Reading `dynamic_axes` and `dynamic_shapes` onto the example's inputs, and converting one to the other."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from onnxpass.errors import InputError
from onnxpass.exporter.inputs import trees
from onnxpass.exporter.inputs.axis_specs import SpecReader, by_parameter, default_axis_name, is_axis_name
from onnxpass.exporter.inputs.example import Example, ExampleInput
from onnxpass.exporter.messages import warn
from onnxpass.graph.names import Names

DynamicAxes = Mapping[str, Mapping[int, str] | Sequence[int]]


def axes_to_shapes(
    model: Any,
    args: Any,
    dynamic_axes: DynamicAxes | None,
    *,
    kwargs: Mapping[str, Any] | None = None,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
) -> dict[str, Any] | None:
    """Convert `dynamic_axes` to the `dynamic_shapes` that say the same of the inputs.

    The result is keyed and nested like `forward`'s arguments. The arguments are those of `export`.

    Raises:
        InputError: A name or an axis does not fit the example.

    Example:
        axes_to_shapes(torch.nn.ReLU(), (torch.ones(2, 3),), {"x": {0: "batch"}}, input_names=["x"])
        # {"input": {0: "batch"}}
    """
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
        if hasattr(tree, "_make"):
            return tree._make(nested)
        return tuple(nested) if type(tree) is tuple else nested

    return by_parameter(example, nest(example.arguments, ()))


def shapes_to_axes(
    model: Any,
    args: Any,
    dynamic_shapes: Any,
    *,
    kwargs: Mapping[str, Any] | None = None,
    input_names: Sequence[str] | None = None,
) -> dict[str, dict[int, str]] | None:
    """Convert `dynamic_shapes` to the `dynamic_axes` that say the same.

    The result is keyed by the names of the model's inputs. The arguments are those of `export`.

    Raises:
        InputError: `dynamic_shapes` does not fit the example.

    Example:
        shapes_to_axes(torch.nn.ReLU(), (torch.ones(2, 3),), ({0: "batch"},), input_names=["x"])
        # {"x": {0: "batch"}}
    """
    if dynamic_shapes is None:
        return None
    example = Example(model, args, kwargs, input_names)
    read_shapes(example, dynamic_shapes, model)
    return {leaf.name: _axis_names(leaf) for leaf in example.inputs if leaf.axes}


def read_axes(example: Example, dynamic_axes: DynamicAxes) -> dict[str, dict[int, str]]:
    """Mark the inputs' axes that `dynamic_axes` names, and return its names for the outputs' axes."""
    reader = SpecReader(example, "dynamic_axes")
    outputs = {}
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
        if isinstance(axes, Mapping) and not all(is_axis_name(name) for name in axes.values()):
            raise InputError(f"dynamic_axes[{key!r}] takes a name for each axis, not {axes!r}")
        listed = {axis: f"{key}_dynamic_axes_{count}" for count, axis in enumerate(axes or (), 1)}
        named[key] = dict(axes) if isinstance(axes, Mapping) else listed
    return named


def read_shapes(example: Example, dynamic_shapes: Any, model: Any) -> None:
    """Mark the inputs' axes that `dynamic_shapes` makes dynamic."""
    reader = SpecReader(example, "dynamic_shapes")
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
    """Mark the inputs' axes from both arguments, and return the names of the outputs' axes.

    `dynamic_shapes` wins a conflict.
    """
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
            if shaped.name == default_axis_name(leaf, index):
                leaf.axes[index] = dataclasses.replace(shaped, name=axis.name, required=True)
            elif shaped.name != axis.name:
                warn(
                    f"dynamic_shapes names axis {index} of {leaf.name!r} {shaped.name!r}, "
                    f"so the name {axis.name!r} from dynamic_axes is not used there"
                )
    return outputs


def separate_unequal_axes(example: Example) -> None:
    """Rename axes that share a name but differ in the example, since a runtime takes them to be equal."""
    free = Names(axis.name for leaf in example.inputs for axis in leaf.axes.values())
    names: dict[str, dict[int, str]] = {}
    for leaf in example.inputs:
        for index, axis in leaf.axes.items():
            size = leaf.value.shape[index]
            by_size = names.setdefault(axis.name, {})
            if size not in by_size:
                by_size[size] = free.fresh(axis.name) if by_size else axis.name
                if by_size[size] != axis.name:
                    warn(
                        f"axis {axis.name!r} has sizes {next(iter(by_size))} and {size} in the example, "
                        f"so axis {index} of {leaf.name!r} is named {by_size[size]!r}"
                    )
            leaf.axes[index] = dataclasses.replace(axis, name=by_size[size])


def _axis_names(leaf: ExampleInput) -> dict[int, str]:
    return {index: axis.name for index, axis in sorted(leaf.axes.items())}
