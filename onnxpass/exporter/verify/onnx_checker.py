"""Running the full ONNX checker on an export.

torch records the type and shape that PyTorch gives each result, and the checker infers those that ONNX gives.
So the check also finds a translation that computes something of another shape or type.
"""

import ast
import contextlib
import contextvars
from collections.abc import Iterable, Iterator
from typing import Any

import onnx_ir as ir

from onnxpass.errors import ExportError
from onnxpass.exporter.functions.markers import is_mark, remove_marks
from onnxpass.exporter.messages import describe_origin, warn
from onnxpass.graph.dead_code import remove_dead
from onnxpass.graph.purity import Purity
from onnxpass.graph.scopes import CLASSES
from onnxpass.graph.validity import first_rejected_node, objection_to, without_weights
from onnxpass.graph.walking import nested_nodes

_SYMBOLIC_NAMESPACE = "onnx_symbolic."
_is_checked_later = contextvars.ContextVar("is_checked_later", default=False)


def require_valid_translation(model: ir.Model, users_ops: Iterable[Any]) -> None:
    """Raise `ExportError` for a node that the checker rejects, unless a runtime may well take it.

    That is so for a node that the user wrote, and for bfloat16, which many ops admit only from opset 22.
    """
    light = without_weights(model)
    remove_marks(list(filter(is_mark, nested_nodes(light.graph))))
    remove_dead([light.graph], Purity(light), ())
    if (rejected := first_rejected_node(light)) is None:
        return
    node, objection = rejected
    op = ast.literal_eval(node.metadata_props.get(CLASSES, repr([node.op_type])))[-1]
    is_users = op.startswith(_SYMBOLIC_NAMESPACE) or op in map(str, users_ops)
    if not is_users and not any(value and value.dtype == ir.DataType.BFLOAT16 for value in node.inputs):
        raise ExportError(
            f"{describe_origin(node)} could not be converted to ONNX: the checker rejects what {op} becomes "
            f"({objection})",
            way_out="change that line or the types that it computes in, or pass a later opset_version",
        )


@contextlib.contextmanager
def checked_later() -> Iterator[None]:
    """Skip `warn_if_invalid` inside the block, for a caller that rewrites the export and checks it then."""
    token = _is_checked_later.set(True)
    try:
        yield
    finally:
        _is_checked_later.reset(token)


def warn_if_invalid(model: ir.Model, name: str = "the model") -> None:
    if not _is_checked_later.get() and (objection := objection_to(model)):
        warn(f"the ONNX checker rejects {name}, so a runtime may too: {objection}")
