"""Finding the PyTorch parameter that a weight came from, also after folding has renamed it to `val_90`."""

import re

import onnx_ir as ir

from onnxpass.graph.constants import constant_value
from onnxpass.graph.scopes import fx_parameters, scope_of

_NOT_IN_FX_NAMES = re.compile(r"[^a-z0-9]")


def parameter_name(value: ir.Value) -> str | None:
    """Return the dotted path of a weight's parameter, from the first consumer whose metadata records one."""
    return next(filter(None, (parameter_read_by(consumer, value) for consumer in value.consumers())), None)


def parameter_read_by(consumer: ir.Node, value: ir.Value) -> str | None:
    """Return the path of the parameter that `consumer` read as `value` in PyTorch, or None if unknown.

    Where equal weights were merged, two consumers of one value give different answers.
    """
    recorded = [name.lower() for name in fx_parameters(consumer)]
    if not recorded:
        return None
    if value.name and _as_fx_name(value.name) in recorded:
        return value.name
    weights = [v for v in consumer.inputs if v is not None and _is_weight(v)]
    if value not in weights or len(weights) > len(recorded):
        return None
    # A linear layer is one PyTorch op, and two in ONNX: a MatMul by its first parameter, an Add of its last.
    name = recorded[-1] if consumer.op_type == "Add" else recorded[weights.index(value)]
    for frame in reversed(scope_of(consumer)):
        prefix = _as_fx_name(frame.path + ".") if frame.path else ""
        if name.startswith(prefix):
            return ".".join(filter(None, (frame.path, name.removeprefix(prefix))))
    return None


def _is_weight(value: ir.Value) -> bool:
    """Whether a value could be a parameter: a constant that is not a scalar, a shape or axes."""
    tensor = constant_value(value)
    return tensor is not None and len(tensor.shape) > 0 and tensor.dtype != ir.DataType.INT64


def _as_fx_name(path: str) -> str:
    return _NOT_IN_FX_NAMES.sub("_", path.lower())
