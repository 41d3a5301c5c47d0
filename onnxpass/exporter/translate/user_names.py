"""Giving the model's inputs, outputs, weights and axes the user's names, in place of torch's."""

import functools
import re
from collections.abc import Mapping, Sequence

import onnx_ir as ir

from onnxpass.errors import InputError
from onnxpass.exporter.capture.flat_module import ROOT
from onnxpass.graph.builder import Builder
from onnxpass.graph.names import Names, rename_values
from onnxpass.graph.scopes import FX_NODE
from onnxpass.graph.walking import all_graphs, all_nodes, values_of

_SYMBOL = re.compile(r"[A-Za-z_]\w*")
_ORIGINAL_NAME = "pkg.torch.onnx.original_node_name"


def drop_root(model: ir.Model) -> None:
    """Remove the wrapper's name from the weights' names and from the metadata."""
    for key, text in model.graph.metadata_props.items():
        model.graph.metadata_props[key] = text.replace(ROOT + "_", "").replace(ROOT + ".", "")
    weights = [
        value for value in model.graph.initializers.values() if (value.name or "").startswith(ROOT + ".")
    ]
    rename_values(model.graph, {value: (value.name or "").removeprefix(ROOT + ".") for value in weights})
    for owner, key in ((weights, _ORIGINAL_NAME), (all_nodes(model), FX_NODE)):
        for item in owner:
            if key in item.metadata_props:
                item.metadata_props[key] = item.metadata_props[key].replace(ROOT + "_", "")


def name_interface(model: ir.Model, input_names: Sequence[str], output_names: Sequence[str]) -> None:
    """Name the inputs and outputs. An output that is repeated, or is an input, gets an Identity."""
    graph = model.graph
    for argument, names, values in (
        ("input", input_names, graph.inputs),
        ("output", output_names, graph.outputs),
    ):
        if len(names) > len(values):
            raise InputError(
                f"{argument}_names has {len(names)} names and the model only {len(values)} {argument}s; "
                f"remove {names[len(values)]!r}"
            )
    build = Builder(Names.of_values(model)).into(graph.append)
    seen = set()
    for index, value in enumerate(graph.outputs):
        if value in seen or value.producer() is None:
            graph.outputs[index] = build.identity(value, f"output_{index}")
        seen.add(value)
    wanted = [*zip(graph.inputs, input_names, strict=False), *zip(graph.outputs, output_names, strict=False)]
    rename_values(model.graph, dict(wanted))


def name_input_axes(model: ir.Model, axes: Sequence[Mapping[int, str | int]]) -> None:
    """Put the user's names in place of torch's symbols. `axes` has the names, or fixed sizes, by input."""
    inputs = list(zip(model.graph.inputs, axes, strict=False))
    names: dict[str, str | int] = {}
    for value, named in inputs:
        for index, name in named.items():
            if value.shape is not None and isinstance(size := value.shape[index], ir.SymbolicDim):
                names.setdefault(str(size.value), name)
    if names:
        _rename_symbols(model, names)
    # Two names that the model made equal both stay on their inputs.
    for value, named in inputs:
        if value.shape is not None:
            value.shape = ir.Shape(
                [d if isinstance(d, int) else named.get(i, d) for i, d in enumerate(value.shape)]
            )


def _rename_symbols(model: ir.Model, names: Mapping[str, str | int]) -> None:
    """Rename symbols in every shape of the model, also inside expressions such as `s0 + s1`."""

    def operand(symbol: re.Match[str]) -> str:
        name = str(names.get(symbol[0], symbol[0]))
        return name if name.isidentifier() or name.isdigit() else f"({name})"

    @functools.cache
    def renamed(size: str) -> str | int:
        return names[size] if size in names else _SYMBOL.sub(operand, size)

    for graph in all_graphs(model):
        for value in values_of(graph):
            if value.shape is not None and not value.shape.is_static():
                value.shape = ir.Shape(
                    [d if isinstance(d, int) or not d.value else renamed(d.value) for d in value.shape]
                )


def name_output_axes(model: ir.Model, axes: Mapping[str, Mapping[int, str]]) -> None:
    """Give the outputs' axes the names from `dynamic_axes`."""
    for value in model.graph.outputs:
        if value.shape is None or value.name not in axes:
            continue
        sizes: list[int | str | ir.SymbolicDim] = list(value.shape)
        for index, name in axes[value.name or ""].items():
            if not -len(sizes) <= index < len(sizes):
                raise InputError(
                    f"dynamic_axes for {value.name!r} names axis {index}, and it has {len(sizes)} axes"
                )
            sizes[index] = getattr(name, "__name__", name)
        value.shape = ir.Shape(sizes)
