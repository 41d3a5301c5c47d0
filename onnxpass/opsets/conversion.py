"""Raising a model's opset where that changes the meaning of no node."""

from collections.abc import Iterable

import onnx
import onnx_ir as ir

from onnxpass.analysis.graphs import nested_nodes
from onnxpass.analysis.shapes.schemas import schema_of
from onnxpass.errors import PassError

# Since this opset, new versions of an op have added types and optional attributes, or show in the schema.
_STABLE_SINCE = 18
_CHANGED_WITHIN_ITS_SCHEMA = frozenset({"GroupNormalization"})


def raise_opset(roots: Iterable[ir.Graph], version: int) -> None:
    """Make these main graphs or bodies import at least `version` of the standard ops, or raise."""
    for root in roots:
        old = root.opset_imports.get("", version)
        if old < version:
            ops = {node.op_type for node in nested_nodes(root) if node.domain == ""}
            if changed := sorted(op for op in ops if not _means_the_same(op, old, version)):
                raise PassError(
                    f"opset {version} is needed, but {changed[0]} changed its meaning since opset {old}; "
                    f"export the model with opset_version={version}"
                )
            root.opset_imports[""] = version


def schema_version(op_type: str, opset: int) -> int | None:
    """The opset that last changed this op, if the op exists."""
    schema = schema_of(op_type, opset)
    return None if schema is None else int(schema.since_version)


def _means_the_same(op_type: str, old_opset: int, new_opset: int) -> bool:
    since = schema_version(op_type, old_opset)
    if since is None or since == schema_version(op_type, new_opset):
        return since == schema_version(op_type, new_opset)
    old, new = (onnx.defs.get_schema(op_type, opset) for opset in (old_opset, new_opset))
    if old_opset < _STABLE_SINCE or op_type in _CHANGED_WITHIN_ITS_SCHEMA or new.deprecated:
        return False
    same_attributes = all(
        name in new.attributes and new.attributes[name].default_value == attribute.default_value
        for name, attribute in old.attributes.items()
    )
    newly_required = any(a.required and name not in old.attributes for name, a in new.attributes.items())
    same_operands = [formal.name for formal in old.inputs] == [
        formal.name for formal in new.inputs[: len(old.inputs)]
    ]
    return same_attributes and not newly_required and same_operands and new.min_input <= old.min_input
