"""Whether a node is one that the rules were written for: a known version, used as its schema says.

Rules may then take for granted that required operands and attributes are there, with the right types.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import onnx
import onnx_ir as ir

from onnxpass.ops.versions import is_known

_OPTIONAL = onnx.defs.OpSchema.FormalParameterOption.Optional


class _Signature(NamedTuple):
    inputs: range
    outputs: range
    optional_inputs: frozenset[int]
    attributes: Mapping[str, ir.AttributeType]
    required_attributes: frozenset[str]


def _attribute_type(kind: Any) -> ir.AttributeType:
    return ir.AttributeType(int(kind))


@functools.cache
def _signature(op_type: str, opset: int) -> _Signature | None:
    if not is_known(op_type, opset):
        return None
    schema = onnx.defs.get_schema(op_type, opset)
    optional = frozenset(index for index, formal in enumerate(schema.inputs) if formal.option == _OPTIONAL)
    return _Signature(
        range(schema.min_input, schema.max_input + 1),
        range(schema.min_output, schema.max_output + 1),
        optional,
        {name: _attribute_type(formal.type) for name, formal in schema.attributes.items()},
        frozenset(name for name, formal in schema.attributes.items() if formal.required),
    )


def conforms(
    op_type: str, opset: int, attributes: Mapping[str, ir.Attr], inputs: Sequence[object], output_count: int
) -> bool:
    """Whether an op is of a reviewed version, and its inputs, attributes and outputs match its schema.

    An omitted input is None.
    """
    signature = _signature(op_type, opset)
    if signature is None or len(inputs) not in signature.inputs or output_count not in signature.outputs:
        return False
    for index, given in enumerate(inputs):
        if given is None and index not in signature.optional_inputs:
            return False
    for name, attribute in attributes.items():
        if signature.attributes.get(name) is not attribute.type:
            return False
    return signature.required_attributes <= attributes.keys()


def is_understood(node: ir.Node, opset: int) -> bool:
    """Whether the node is a standard op that `conforms`."""
    return not node.domain and conforms(
        node.op_type, opset, node.attributes.data, node.inputs, len(node.outputs)
    )
