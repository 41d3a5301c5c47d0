"""What `onnxpass inspect` says about a model, as data."""

import collections
import dataclasses
from collections.abc import Mapping

import onnx_ir as ir

from onnxpass.analysis.constants import constant_value, is_literal
from onnxpass.analysis.graphs import all_graphs, callees_first, count_nodes, is_pinned, nested_nodes
from onnxpass.analysis.modules import Module, module_tree


@dataclasses.dataclass(frozen=True)
class Port:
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


@dataclasses.dataclass(frozen=True)
class ModuleSummary:
    """Counts include the children, with every call expanded and a shared weight counted once."""

    path: str
    class_name: str
    qualified_name: str
    nodes: int
    weight_bytes: int
    children: tuple["ModuleSummary", ...]


@dataclasses.dataclass(frozen=True)
class ModelSummary:
    ir_version: int
    producer: str
    opsets: dict[str, int]
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    nodes: int
    weight_bytes: int
    functions: tuple[FunctionSummary, ...]
    modules: ModuleSummary
    missing_data: tuple[str, ...]


def summarize(model: ir.Model, missing_data: list[str]) -> ModelSummary:
    stored = (
        v for g in all_graphs(model) for v in (*g.initializers.values(), *(o for n in g for o in n.outputs))
    )
    return ModelSummary(
        ir_version=model.ir_version,
        producer=f"{model.producer_name or ''} {model.producer_version or ''}".strip(),
        opsets=dict(model.opset_imports),
        inputs=tuple(map(_port, model.graph.inputs)),
        outputs=tuple(map(_port, model.graph.outputs)),
        nodes=count_nodes(model),
        weight_bytes=sum(map(_weight_bytes, stored)),
        functions=summarize_functions(model),
        modules=_module(module_tree(model), model, {})[0],
        missing_data=tuple(missing_data),
    )


def summarize_functions(model: ir.Model) -> tuple[FunctionSummary, ...]:
    """A call inside a body counts once for each call of that body."""
    calls = collections.Counter(node.op_identifier() for node in nested_nodes(model.graph))
    for function in reversed(callees_first(model)):
        for node in nested_nodes(function.graph):
            calls[node.op_identifier()] += calls[function.identifier()]
    return tuple(
        FunctionSummary(f.name, f.domain, calls[key], len(f), len(f.inputs), len(f.outputs), is_pinned(f))
        for key, f in model.functions.items()
    )


def _port(value: ir.Value) -> Port:
    shape = None if value.shape is None else tuple(d if isinstance(d, int) else d.value for d in value.shape)
    kind = value.type.dtype.name.lower() if isinstance(value.type, ir.TensorType) else str(value.type)
    return Port(value.name or "", kind, shape)


def _weight_bytes(value: ir.Value) -> int:
    tensor = value.const_value if value.is_initializer() else constant_value(value)
    is_weight = tensor is not None and tensor.dtype != ir.DataType.STRING and not is_literal(value, tensor)
    return tensor.nbytes if tensor is not None and is_weight else 0


def _module(
    module: Module, model: ir.Model, passed: Mapping[ir.Value | None, ir.Value | None]
) -> tuple[ModuleSummary, dict[ir.Value, int]]:
    """The summary, and the weights that the module reads. `passed` says what a body's inputs stand for."""
    weights: dict[ir.Value, int] = {}
    own = 0
    for node in module.own_nodes:
        read = [passed.get(value, value) for value in node.inputs]
        if (function := model.functions.get(node.op_identifier())) is not None:
            passed = {**passed, **dict(zip(function.inputs, read, strict=False))}
        else:
            own += 1
        weights |= {value: size for value in read if value is not None and (size := _weight_bytes(value))}
    children = []
    for child in module.children:
        summary, theirs = _module(child, model, passed)
        children.append(summary)
        weights |= theirs
    nodes, size = own + sum(child.nodes for child in children), sum(weights.values())
    return ModuleSummary(
        module.path, module.class_name, module.qualified_name, nodes, size, tuple(children)
    ), weights
