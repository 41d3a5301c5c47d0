"""Rewriting a model for an opset older than the exporter's own.

Calls written for the TorchScript exporter mostly ask for opsets 11 to 17, and ONNX's converter gives up on
nearly every model that torch translates. Most nodes only need an input moved to an attribute, or an attribute
at its default dropped; the schemas say which. The rest are spelled out here.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import torch

from onnxpass.analysis.constants import constant_value
from onnxpass.analysis.graphs import nested_graphs
from onnxpass.analysis.shapes.schemas import schema_of
from onnxpass.exporter.translate.symbolic_methods import Builder, ScriptValue, replace_nodes
from onnxpass.framework.rollback import restored_on_error
from onnxpass.passes.infer_shapes import InferShapes
from onnxpass.rewrite.editing import Names

OLDEST_OPSET = 11
_END = np.iinfo(np.int64).max


class NotExpressible(Exception):
    """The opset has no way to say what a node does."""


def lower(model: ir.Model, opset: int) -> None:
    """Rewrite every node, or raise NotExpressible and change nothing."""
    if opset < OLDEST_OPSET:
        raise NotExpressible(f"the oldest opset that torch.export leads to is {OLDEST_OPSET}")
    InferShapes()(model)
    names, source = Names.of_values(model), model.opset_imports.get("", opset)

    def spell_out(g: Builder, node: ir.Node) -> Sequence[ir.Value] | None:
        since, rule = _RULES.get(node.op_type, (0, None))
        if node.domain != "" or rule is None or opset >= since:
            return None
        result = rule(g, node, *(value and ScriptValue(value) for value in node.inputs))
        return result and [item.value for item in (result if isinstance(result, tuple) else [result])]

    with restored_on_error(model):
        for graph in list(nested_graphs(model.graph)):
            replace_nodes(graph, lambda: Builder(model, opset, names), spell_out)
        for node in model.graph.all_nodes():
            if node.domain == "":
                _fit_schema(node, source, opset)
        model.opset_imports[""] = opset


def _fit_schema(node: ir.Node, source: int, opset: int) -> None:
    old, new = schema_of(node.op_type, opset), schema_of(node.op_type, source)
    if old is None or new is None:
        raise NotExpressible(f"it has no {node.op_type}")
    if old.since_version == new.since_version:
        return
    while len(node.inputs) > old.max_input:
        name, value = new.inputs[len(node.inputs) - 1].name, node.inputs[-1]
        numbers = None if value is None else _numbers(value)
        if value is not None and (numbers is None or name not in old.attributes):
            raise NotExpressible(f"its {node.op_type} cannot take {name} as an input")
        if numbers is not None and numbers.size:
            is_list = old.attributes[name].type == onnx.defs.OpSchema.AttrType.INTS
            node.attributes.add(
                ir.convenience.convert_attribute(
                    name, numbers.ravel().tolist() if is_list else numbers.item()
                )
            )
            node.attributes.pop("noop_with_empty_axes", None)
        node.resize_inputs(len(node.inputs) - 1)
    for name in [name for name in node.attributes if name not in old.attributes]:
        default = new.attributes[name].default_value
        if (
            not default.name
            or node.attributes.pop(name).value != ir.serde.deserialize_attribute(default).value
        ):
            raise NotExpressible(f"its {node.op_type} has no attribute {name}")
    if node.op_type.startswith("Scatter") and node.attributes.get_string("reduction") in ("max", "min"):
        raise NotExpressible(f"its {node.op_type} has no such reduction")
    for value, formal in zip(node.inputs, old.inputs, strict=False):
        if value is not None and isinstance(value.type, ir.TensorType):
            kind = f"tensor({value.type.dtype.name.lower()})"
            if kind not in formal.types:
                raise NotExpressible(f"its {node.op_type} takes no {kind}")


def _numbers(value: ir.Value | None) -> np.ndarray[Any, Any] | None:
    """A small constant, also behind the reshaping and casting that torch's translations put around it."""
    node = None if value is None else value.producer()
    if value is not None and (tensor := constant_value(value)) is not None:
        return tensor.numpy().ravel()
    if node is None or node.op_type not in ("Cast", "Concat", "Identity", "Reshape", "Squeeze", "Unsqueeze"):
        return None
    parts = [_numbers(operand) for operand in node.inputs[: None if node.op_type == "Concat" else 1]]
    return None if any(part is None for part in parts) else np.concatenate(parts)  # type: ignore[arg-type]


def _known(value: ScriptValue | None, what: str) -> Any:
    known = value and getattr(value.value, what)
    if known is None:
        raise NotExpressible(f"it needs the {what} of {value and value.debugName()!r}, which is not known")
    return known


def _like(g: Builder, number: float, other: ScriptValue) -> Any:
    return g.op("Cast", torch.tensor(number, dtype=torch.float64), to_i=int(_known(other, "dtype")))


def _constant(g: Builder, node: ir.Node) -> Any:
    tensor = None if "value" in node.attributes else constant_value(node.outputs[0])
    return None if tensor is None else g.op("Constant", value_t=torch.from_numpy(tensor.numpy()))


def _shape(g: Builder, node: ir.Node, x: ScriptValue) -> Any:
    start, end = node.attributes.get_int("start", 0), node.attributes.get_int("end", _END)
    return None if (start, end) == (0, _END) else g.op("Slice", g.op("Shape", x), [start], [end])


def _reshape(g: Builder, node: ir.Node, x: ScriptValue, shape: ScriptValue) -> Any:
    """Without `allowzero` a size of 0 copies the input's, as it did under TorchScript in these opsets."""
    sizes = _numbers(shape.value)
    is_needed = sizes is not None and not sizes.all()
    return g.op("Reshape", x, shape) if node.attributes.get_int("allowzero") and not is_needed else None


def _split(g: Builder, node: ir.Node, x: ScriptValue, *sizes: Any) -> Any:
    """Equal parts, where the last may be shorter."""
    count, axis = node.attributes.get_int("num_outputs"), node.attributes.get_int("axis", 0)
    if count is None:
        return None
    size = _known(x, "shape")[axis]
    if isinstance(size, int):
        part = -(-size // count)
        return g.op(
            "Split", x, [*[part] * (count - 1), size - part * (count - 1)], axis_i=axis, outputs=count
        )
    part = g.op("Div", g.op("Add", g.op("Gather", g.op("Shape", x), [axis]), [count - 1]), [count])
    ends = [g.op("Mul", part, [index]) for index in range(count + 1)]
    return tuple(g.op("Slice", x, start, end, [axis]) for start, end in itertools.pairwise(ends))


def _layer_norm(g: Builder, node: ir.Node, x: ScriptValue, scale: ScriptValue, bias: Any = None) -> Any:
    axis, dtype = node.attributes.get_int("axis", -1), int(_known(x, "dtype"))
    axes = list(range(axis, 0 if axis < 0 else len(_known(x, "shape"))))
    wide = x if dtype == ir.DataType.DOUBLE else g.op("Cast", x, to_i=ir.DataType.FLOAT)
    epsilon = torch.tensor(
        node.attributes.get_float("epsilon", 1e-5), dtype=torch.double if wide is x else torch.float
    )
    mean = g.op("ReduceMean", wide, axes_i=axes)
    centred = g.op("Sub", wide, mean)
    spread = g.op(
        "Sqrt", g.op("Add", g.op("ReduceMean", g.op("Mul", centred, centred), axes_i=axes), epsilon)
    )
    scaled = g.op("Mul", g.op("Cast", g.op("Div", centred, spread), to_i=dtype), scale)
    results = g.op("Add", scaled, bias) if bias else scaled, mean, g.op("Reciprocal", spread)
    return results[: len(node.outputs)]


def _trilu(g: Builder, node: ir.Node, x: ScriptValue, k: Any = None) -> Any:
    rows, columns = (g.op("Range", 0, g.op("Gather", g.op("Shape", x), axis), 1) for axis in (-2, -1))
    above = g.op("Sub", columns, g.op("Reshape", rows, [-1, 1]))
    dropped = g.op("Less" if node.attributes.get_int("upper", 1) else "Greater", above, k or 0)
    if _known(x, "dtype") == ir.DataType.BOOL:
        return g.op("And", g.op("Not", dropped), x)
    return g.op("Where", dropped, _like(g, 0, x), x)


def _softmax(g: Builder, node: ir.Node, x: ScriptValue) -> Any:
    """The old op takes all axes from `axis` on as one."""
    axis = node.attributes.get_int("axis", -1)
    order = list(range(len(_known(x, "shape")))) if axis != -1 else [0]
    if order[axis] == order[-1]:
        return g.op(node.op_type, x, axis_i=-1)
    order[axis], order[-1] = order[-1], order[axis]
    return g.op("Transpose", g.op(node.op_type, g.op("Transpose", x, perm_i=order), axis_i=-1), perm_i=order)


def _resize(
    g: Builder, node: ir.Node, x: ScriptValue, roi: Any = None, scales: Any = None, *sizes: Any
) -> Any:
    inputs = [g.input(value) for value in (x, roi or torch.empty(0), scales or torch.empty(0), *sizes)]
    return ScriptValue(g.node("", "Resize", inputs, list(node.attributes.values()), 1)[0])


def _or_equal(strictly: str) -> Callable[..., Any]:
    return lambda g, node, a, b: g.op("Or", g.op(strictly, a, b), g.op("Equal", a, b))


def _extreme(strictly: str) -> Callable[..., Any]:
    def rule(g: Builder, node: ir.Node, *operands: ScriptValue) -> Any:
        if _known(operands[0], "dtype").is_floating_point():
            return None
        return functools.reduce(lambda a, b: g.op("Where", g.op(strictly, a, b), a, b), operands)

    return rule


# For each op, the first opset that needs no rule, and the rule. A rule returns None to leave a node as it is.
_RULES: dict[str, tuple[int, Callable[..., Any]]] = {
    "CastLike": (15, lambda g, node, x, like: g.op("Cast", x, to_i=int(_known(like, "dtype")))),
    "Constant": (12, _constant),
    "GreaterOrEqual": (12, _or_equal("Greater")),
    "HardSwish": (14, lambda g, node, x: g.op("Mul", x, g.op("HardSigmoid", x, alpha_f=1 / 6, beta_f=0.5))),
    "LayerNormalization": (17, _layer_norm),
    "LessOrEqual": (12, _or_equal("Less")),
    "LogSoftmax": (13, _softmax),
    "Max": (12, _extreme("Greater")),
    "Min": (12, _extreme("Less")),
    "Mish": (18, lambda g, node, x: g.op("Mul", x, g.op("Tanh", g.op("Softplus", x)))),
    "Reshape": (14, _reshape),
    "Resize": (13, _resize),
    "Shape": (15, _shape),
    "Softmax": (13, _softmax),
    "Split": (18, _split),
    "Trilu": (14, _trilu),
}
