"""What `onnxpass inspect` says about a model, as data."""

import collections
import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import onnx_ir as ir

from onnxpass.graph.axes import dynamic_axes
from onnxpass.graph.constants import constant_value, is_literal
from onnxpass.graph.rolled import iteration_count, rolled_loops
from onnxpass.graph.scopes import Frame, Scope
from onnxpass.graph.unrolling import unrolled
from onnxpass.graph.walking import (
    all_graphs,
    callees_first,
    count_nodes,
    is_pinned,
    nested_nodes,
    subgraphs,
    values_of,
)
from onnxpass.inspection.costs import assumed_sizes, count_multiply_adds
from onnxpass.modules.tree import Module, ModuleIndex, is_inferred


@dataclasses.dataclass(frozen=True)
class ValueSummary:
    """One input or output of the model. A dynamic axis is its name, or None."""

    name: str
    type: str
    shape: tuple[int | str | None, ...] | None


@dataclasses.dataclass(frozen=True)
class FunctionSummary:
    name: str
    domain: str
    calls: int
    nodes: int
    inputs: int
    outputs: int
    pinned: bool
    attributes: tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class ModuleSummary:
    """One module's totals, with its children's, with every call expanded and a shared weight counted once.

    `multiply_adds` is None if a size that counts is unknown.
    """

    path: str
    class_name: str
    qualified_name: str
    nodes: int
    weight_bytes: int
    parameters: int
    multiply_adds: int | None
    children: tuple["ModuleSummary", ...]


@dataclasses.dataclass(frozen=True)
class ModelSummary:
    """All that `onnxpass inspect` shows. Its fields are the keys of the JSON.

    Attributes:
        dims: The size of each dynamic axis at which the multiply-adds were counted.
        inferred: Whether some modules were inferred from structure and names, rather than recorded.
    """

    ir_version: int
    producer: str
    opsets: dict[str, int]
    inputs: tuple[ValueSummary, ...]
    outputs: tuple[ValueSummary, ...]
    nodes: int
    weight_bytes: int
    parameters: int
    multiply_adds: int | None
    dims: dict[str, int]
    functions: tuple[FunctionSummary, ...]
    modules: ModuleSummary
    inferred: bool
    missing_data: tuple[str, ...]


def summarize(model: ir.Model, missing_data: list[str], dims: Mapping[str, int]) -> ModelSummary:
    """Summarize a model. `dims` gives sizes to dynamic axes; the others count as 1."""
    stored = dict.fromkeys(value for graph in all_graphs(model) for value in values_of(graph))
    weights = [weight for value in stored if (weight := _weight(value))]
    layers = unrolled(model)
    index = ModuleIndex(layers, find_blocks=True)
    sizes = assumed_sizes(layers, dims)
    modules, _ = _summarize_module(
        index.root, (), layers, {}, count_multiply_adds(layers, sizes, index.scope_of)
    )
    return ModelSummary(
        ir_version=model.ir_version,
        producer=f"{model.producer_name or ''} {model.producer_version or ''}".strip(),
        opsets=dict(model.opset_imports),
        inputs=tuple(map(_summarize_value, model.graph.inputs)),
        outputs=tuple(map(_summarize_value, model.graph.outputs)),
        nodes=count_nodes(model),
        weight_bytes=sum(weight.nbytes for weight in weights),
        parameters=sum(weight.parameters for weight in weights),
        multiply_adds=modules.multiply_adds,
        dims={label: sizes[axis] for axis, label in dynamic_axes(layers).items()},
        functions=summarize_functions(model),
        modules=modules,
        inferred=any(map(is_inferred, index.root.walk())),
        missing_data=tuple(missing_data),
    )


def summarize_functions(model: ir.Model) -> tuple[FunctionSummary, ...]:
    """Summarize the model's functions. A call counts once for each run of its body or rolled loop."""
    calls = collections.Counter(node.op_identifier() for node in nested_nodes(model.graph))
    for loop in rolled_loops(model):
        for node in nested_nodes(subgraphs(loop)[0]):
            calls[node.op_identifier()] += (iteration_count(loop) or 1) - 1
    for function in reversed(callees_first(model)):
        for node in nested_nodes(function.graph):
            calls[node.op_identifier()] += calls[function.identifier()]
    return tuple(
        FunctionSummary(
            f.name,
            f.domain,
            calls[key],
            len(f),
            len(f.inputs),
            len(f.outputs),
            is_pinned(f),
            tuple(f.attributes),
        )
        for key, f in model.functions.items()
    )


def _summarize_value(value: ir.Value) -> ValueSummary:
    shape = None if value.shape is None else tuple(d if isinstance(d, int) else d.value for d in value.shape)
    kind = value.type.dtype.name.lower() if isinstance(value.type, ir.TensorType) else str(value.type)
    return ValueSummary(value.name or "", kind, shape)


class _Weight(NamedTuple):
    nbytes: int
    parameters: int


def _weight(value: ir.Value) -> _Weight | None:
    """Return a weight's size, or None for another value. Masks and positions take bytes but no parameters."""
    tensor = value.const_value if value.is_initializer() else constant_value(value)
    if tensor is None or tensor.dtype == ir.DataType.STRING or is_literal(value, tensor):
        return None
    return _Weight(tensor.nbytes, 0 if tensor.dtype in (ir.DataType.BOOL, ir.DataType.INT64) else tensor.size)


def _summarize_module(
    module: Module,
    scope: Scope,
    model: ir.Model,
    passed: Mapping[ir.Value | None, ir.Value | None],
    costs: Mapping[Scope, int | None],
) -> tuple[ModuleSummary, dict[ir.Value, _Weight]]:
    """Return a module's summary and the weights that it reads. `passed` maps a body's inputs to values."""
    weights: dict[ir.Value, _Weight] = {}
    own = 0
    for node in module.own_nodes:
        read = [passed.get(value, value) for value in node.inputs]
        if (function := model.functions.get(node.op_identifier())) is not None:
            passed = {**passed, **dict(zip(function.inputs, read, strict=False))}
        else:
            own += 1
        weights |= {value: weight for value in read if value is not None and (weight := _weight(value))}
    children = []
    for child in module.children:
        summary, theirs = _summarize_module(
            child, (*scope, Frame(child.path, child.qualified_name)), model, passed, costs
        )
        children.append(summary)
        weights |= theirs
    products = [costs.get(scope, 0), *(child.multiply_adds for child in children)]
    return ModuleSummary(
        path=module.path,
        class_name=module.class_name,
        qualified_name=module.qualified_name,
        nodes=own + sum(child.nodes for child in children),
        weight_bytes=sum(weight.nbytes for weight in weights.values()),
        parameters=sum(weight.parameters for weight in weights.values()),
        multiply_adds=None if None in products else sum(filter(None, products)),
        children=tuple(children),
    ), weights
