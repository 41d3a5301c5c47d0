"""Checking a node against its op's schema in some opset."""

from collections.abc import Sequence

import onnx
import onnx_ir as ir

from onnxpass.ops.versions import schema_of


class NoPathError(Exception):
    """A node cannot be converted. The message says what of it stands in the way."""


def misfit(node: ir.Node, opset: int, types: Sequence[ir.DataType | None] = ()) -> str | None:
    """Return what of the node is invalid in this opset, or None if it is valid.

    `types` are the dtypes of its inputs and then of its outputs, as far as they are known.
    """
    schema = schema_of(node.op_type, opset)
    if schema is None or schema.deprecated:
        return "the op"
    if foreign := sorted(node.attributes.keys() - schema.attributes.keys()):
        return f"the attribute {foreign[0]}"
    inputs, outputs = (_count_given(values) for values in (node.inputs, node.outputs))
    if not schema.min_input <= inputs <= schema.max_input:
        return f"{inputs} inputs"
    if outputs > schema.max_output:
        return f"{outputs} outputs"
    return _dtype_misfit(schema, node, types)


def _dtype_misfit(
    schema: onnx.defs.OpSchema, node: ir.Node, types: Sequence[ir.DataType | None]
) -> str | None:
    allowed = {each.type_param_str: each.allowed_type_strs for each in schema.type_constraints}
    bound: dict[str, ir.DataType] = {}
    declared = (*formals(schema.inputs, len(node.inputs)), *formals(schema.outputs, len(node.outputs)))
    for formal, dtype in zip(declared, types, strict=False):
        if formal is None or dtype is None:
            continue
        if f"tensor({dtype.name.lower()})" not in allowed.get(formal.type_str, [formal.type_str]):
            return f"the type {dtype.name.lower()}"
        if formal.is_homogeneous and bound.setdefault(formal.type_str, dtype) != dtype:
            return f"both {bound[formal.type_str].name.lower()} and {dtype.name.lower()}"
    return None


def _count_given(values: Sequence[ir.Value | None]) -> int:
    """Return the number of inputs or outputs, without the omitted ones at the end."""
    return max(
        (index + 1 for index, value in enumerate(values) if value is not None and value.name), default=0
    )


def formals(
    declared: Sequence[onnx.defs.OpSchema.FormalParameter], count: int
) -> list[onnx.defs.OpSchema.FormalParameter | None]:
    """Return the schema's parameter for each of `count` inputs or outputs, or None for one too many."""
    is_variadic = declared and declared[-1].option == onnx.defs.OpSchema.FormalParameterOption.Variadic
    return [*declared, *[declared[-1] if is_variadic else None] * count][:count]
