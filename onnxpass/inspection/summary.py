"""What `onnxpass inspect` says about a model, as data."""

import collections
import dataclasses
import os
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import onnx_ir as ir

from onnxpass import storage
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

    @property
    def shape_text(self) -> str:
        sizes = ", ".join("?" if size is None else str(size) for size in self.shape or ())
        return "?" if self.shape is None else f"[{sizes}]"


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

    Attributes:
        multiply_adds: None if a size that counts is unknown.
        weight_types: The bytes of weights in each dtype, the most first.
        ops: The number of nodes of each op, the most first.
    """

    path: str
    class_name: str
    qualified_name: str
    nodes: int
    weight_bytes: int
    parameters: int
    multiply_adds: int | None
    weight_types: dict[str, int]
    ops: dict[str, int]
    children: tuple["ModuleSummary", ...]


@dataclasses.dataclass(frozen=True)
class ModelSummary:
    """All that `onnxpass inspect` shows. Its fields are the keys of the JSON.

    Attributes:
        weight_types: The bytes of weights in each dtype, the most first.
        ops: The number of nodes of each op, with every call expanded.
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
    weight_types: dict[str, int]
    ops: dict[str, int]
    dims: dict[str, int]
    functions: tuple[FunctionSummary, ...]
    modules: ModuleSummary
    inferred: bool
    missing_data: tuple[str, ...]


def inspect(model: ir.Model | str | os.PathLike[str], dims: Mapping[str, int] | None = None) -> ModelSummary:
    """Summarize a model: its inputs, outputs and functions, and each module's weights and multiply-adds.

    Args:
        model: A path or an `onnx_ir.Model`. Its data files need not be there.
        dims: Sizes for dynamic axes, by name, by glob or as `"input:position"`. The others get the sizes
            that `verify` tries first.

    Raises:
        InputError: The file cannot be read, or `dims` names no axis.

    Example:
        print(onnxpass.inspect("model.onnx", {"batch": 1}).multiply_adds)
    """
    if not isinstance(model, ir.Model):
        model = storage.load(model, check_data=False)
    return summarize(model, storage.missing_data(model), dims or {})


def summarize(model: ir.Model, missing_data: list[str], dims: Mapping[str, int]) -> ModelSummary:
    """Summarize a model. `dims` gives sizes to dynamic axes."""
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
        inputs=tuple(map(summarize_value, model.graph.inputs)),
        outputs=tuple(map(summarize_value, model.graph.outputs)),
        nodes=count_nodes(model),
        weight_bytes=sum(weight.nbytes for weight in weights),
        parameters=sum(weight.parameters for weight in weights),
        multiply_adds=modules.multiply_adds,
        weight_types=_bytes_by_type(weights),
        ops=modules.ops,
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


def summarize_value(value: ir.Value) -> ValueSummary:
    shape = None if value.shape is None else tuple(d if isinstance(d, int) else d.value for d in value.shape)
    kind = value.type.dtype.name.lower() if isinstance(value.type, ir.TensorType) else str(value.type)
    return ValueSummary(value.name or "", kind, shape)


class _Weight(NamedTuple):
    nbytes: int
    parameters: int
    dtype: ir.DataType


def _bytes_by_type(weights: Iterable[_Weight]) -> dict[str, int]:
    sizes: collections.Counter[ir.DataType] = collections.Counter()
    for weight in weights:
        sizes[weight.dtype] += weight.nbytes
    return {dtype.name.lower(): size for dtype, size in sizes.most_common()}


def _weight(value: ir.Value) -> _Weight | None:
    """Return a weight's size, or None for another value. Masks and positions take bytes but no parameters."""
    tensor = value.const_value if value.is_initializer() else constant_value(value)
    if tensor is None or tensor.dtype == ir.DataType.STRING or is_literal(value, tensor):
        return None
    parameters = 0 if tensor.dtype in (ir.DataType.BOOL, ir.DataType.INT64) else tensor.size
    return _Weight(tensor.nbytes, parameters, tensor.dtype)


def _summarize_module(
    module: Module,
    scope: Scope,
    model: ir.Model,
    passed: Mapping[ir.Value | None, ir.Value | None],
    costs: Mapping[Scope, int | None],
) -> tuple[ModuleSummary, dict[ir.Value, _Weight]]:
    """Return a module's summary and the weights that it reads. `passed` maps a body's inputs to values."""
    weights: dict[ir.Value, _Weight] = {}
    ops: collections.Counter[str] = collections.Counter()
    for node in module.own_nodes:
        read = [passed.get(value, value) for value in node.inputs]
        if (function := model.functions.get(node.op_identifier())) is not None:
            passed = {**passed, **dict(zip(function.inputs, read, strict=False))}
        else:
            ops[node.op_type] += 1
        weights |= {value: weight for value in read if value is not None and (weight := _weight(value))}
    children = []
    for child in module.children:
        summary, theirs = _summarize_module(
            child, (*scope, Frame(child.path, child.qualified_name)), model, passed, costs
        )
        children.append(summary)
        weights |= theirs
        ops.update(summary.ops)
    products = [costs.get(scope, 0), *(child.multiply_adds for child in children)]
    return ModuleSummary(
        path=module.path,
        class_name=module.class_name,
        qualified_name=module.qualified_name,
        nodes=ops.total(),
        weight_bytes=sum(weight.nbytes for weight in weights.values()),
        parameters=sum(weight.parameters for weight in weights.values()),
        multiply_adds=None if None in products else sum(filter(None, products)),
        weight_types=_bytes_by_type(weights.values()),
        ops=dict(ops.most_common()),
        children=tuple(children),
    ), weights
