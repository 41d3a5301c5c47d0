"""Readable names for what is in a body."""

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
    reader: ir.Node | None,
    region: Region,
    functions: Mapping[ir.OperatorIdentifier, ir.Function],
) -> str:
    """`q_proj.weight` for a weight, `past.key` for `past.0.key` and its like, else `input` or `size`."""
    if role is Role.WEIGHT and reader is not None:
        return _weight_name(column[0], reader, region, functions)
    stems = {_INDEX.sub("", value.name or "") for value in column}
    if len(stems) == 1 and all(value.is_graph_input() for value in column):
        return stems.pop() or "input"
    return "size" if role is Role.SIZE else "input"


def node_name(node: ir.Node, region: Region) -> str:
    return _dotted(region.sub_path(node), node.op_type)


def parameter_name(node: ir.Node, region: Region, what: str) -> str:
    """The name of an attribute of the call, such as `act_alpha` or `slice_starts`."""
    return re.sub(r"\W", "_", _dotted(region.sub_path(node) or node.op_type.lower(), what), flags=re.ASCII)


def operand_name(node: ir.Node, index: int) -> str:
    """What ONNX calls the operand, where that says more than `A` or `X` does."""
    formals = onnx.defs.get_schema(node.op_type).inputs if onnx.defs.has(node.op_type) else []
    name: str = formals[index].name if index < len(formals) else ""
    return name.lower() if len(name) > 1 else "value"


def _weight_name(
    value: ir.Value, reader: ir.Node, region: Region, functions: Mapping[ir.OperatorIdentifier, ir.Function]
) -> str:
    sub_path = region.sub_path(reader)
    callee = functions.get(reader.op_identifier())
    if callee is not None and value in reader.inputs[: len(callee.inputs)]:
        return _dotted(sub_path, callee.inputs[reader.inputs.index(value)].name or "weight")
    for name in (parameter_read_by(reader, value), value.name):
        if name and "." in name and not (relative := relative_path(name, region.path)).startswith("/"):
            return relative
    # A quantizer derives `onnx::MatMul_86_scale` from a name that says nothing; its suffix does.
    suffix = re.search(r"(?<=\d)(_[a-z]+)+$", value.name or "")
    return _dotted(
        sub_path, ("bias" if reader.op_type == "Add" else "weight") + (suffix[0] if suffix else "")
    )


def _dotted(path: str, name: str) -> str:
    return f"{path.lstrip('/')}.{name}" if path else name
