"""Choosing readable names for a function's inputs, nodes and attributes."""

import re
from collections.abc import Mapping

import onnx
import onnx_ir as ir

from onnxpass.graph.roles import Role
from onnxpass.graph.scopes import relative_path
from onnxpass.modules.parameters import parameter_read_by
from onnxpass.modules.regions import Region
from onnxpass.outlining.share import Column

_INDEX = re.compile(r"[._]\d+(?=[._]|$)")


def input_name(
    column: Column,
    role: Role,
    consumer: ir.Node | None,
    region: Region,
    functions: Mapping[ir.OperatorIdentifier, ir.Function],
) -> str:
    """Name a function's input: `q_proj.weight`, `past.key` for each `past.N.key`, else `input` or `size`."""
    if role is Role.WEIGHT and consumer is not None:
        return _weight_name(column[0], consumer, region, functions)
    stems = {_INDEX.sub("", value.name or "") for value in column}
    if len(stems) == 1 and all(value.is_graph_input() for value in column):
        return stems.pop() or "input"
    return "size" if role is Role.SIZE else "input"


def node_name(node: ir.Node, region: Region) -> str:
    return _dotted(region.sub_path(node), node.op_type)


def attribute_name(node: ir.Node, region: Region, what: str) -> str:
    """Name an attribute of the function, such as `act_alpha` or `slice_starts`."""
    return re.sub(r"\W", "_", _dotted(region.sub_path(node) or node.op_type.lower(), what), flags=re.ASCII)


def operand_name(node: ir.Node, index: int) -> str:
    """Return the schema's name for a node's input, or `value` if that is a single letter such as `X`."""
    formals = onnx.defs.get_schema(node.op_type).inputs if onnx.defs.has(node.op_type) else []
    name: str = formals[index].name if index < len(formals) else ""
    return name.lower() if len(name) > 1 else "value"


def _weight_name(
    value: ir.Value, consumer: ir.Node, region: Region, functions: Mapping[ir.OperatorIdentifier, ir.Function]
) -> str:
    """Name a weight by its parameter's path within the region, or else `weight` or `bias` of its module."""
    sub_path = region.sub_path(consumer)
    callee = functions.get(consumer.op_identifier())
    if callee is not None and value in consumer.inputs[: len(callee.inputs)]:
        return _dotted(sub_path, callee.inputs[consumer.inputs.index(value)].name or "weight")
    for name in (parameter_read_by(consumer, value), value.name):
        if name and "." in name:
            relative = relative_path(name, region.path)
            if not relative.startswith("/"):
                return relative
    # A quantizer derives `onnx::MatMul_86_scale` from a name that says nothing; its suffix does.
    suffix = re.search(r"(?<=\d)(_[a-z]+)+$", value.name or "")
    return _dotted(
        sub_path, ("bias" if consumer.op_type == "Add" else "weight") + (suffix[0] if suffix else "")
    )


def _dotted(path: str, name: str) -> str:
    return f"{path.lstrip('/')}.{name}" if path else name
