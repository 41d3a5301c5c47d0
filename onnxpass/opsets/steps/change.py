"""The form of a conversion step, and the edits that steps are built from."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from onnxpass.ops.shapes.dims import as_ints
from onnxpass.ops.shapes.facts import UnknownError
from onnxpass.opsets.schemas import NoPathError
from onnxpass.rewrite.full_rewriter import FullRewriter

# A step returns what it costs, if it makes the model slower.
Edit = Callable[[FullRewriter, ir.Node], str | None]


def _nothing(rewriter: FullRewriter, node: ir.Node) -> None:
    pass


def no_path(rewriter: FullRewriter, node: ir.Node) -> None:
    """Refuse the conversion. This is the step for a change of meaning that cannot be undone."""
    raise NoPathError("its meaning changed")


class VersionChange(NamedTuple):
    """The steps across one version of an op: `up` from the version before, and `down` back to it."""

    up: Edit = _nothing
    down: Edit = _nothing


def operand(rewriter: FullRewriter, node: ir.Node, index: int) -> ir.Value | None:
    """Return an optional operand, or None. Refuse one that only some calls of the function give."""
    value = node.inputs[index] if index < len(node.inputs) else None
    if value is not None and rewriter.may_be_omitted(value):
        raise NoPathError(f"a call omits its operand {value.name!r}, so it must be inlined first")
    return value


def setting(rewriter: FullRewriter, node: ir.Node, name: str, default: Any = None) -> Any:
    """Return an attribute's value. Refuse one that differs between the calls of the node's function."""
    first, *others = rewriter.settings(node, name, default)
    if any(other != first for other in others):
        raise NoPathError(f"its {name} differs from call to call")
    return first


def edit(rewriter: FullRewriter, node: ir.Node, *inputs: ir.Value | None, **attributes: object) -> None:
    """Replace all the node's operands, and set some attributes. None omits either."""
    given = list(inputs)
    while given and given[-1] is None:
        given.pop()
    rewriter.change(node, node.op_type, given, {**node.attributes, **attributes})


def as_operand(rewriter: FullRewriter, node: ir.Node, name: str, dtype: Any = np.int64) -> ir.Value | None:
    """Return an attribute's value as a constant, or None if it is not set."""
    values = rewriter.settings(node, name)
    if all(value is None for value in values):
        return None
    if None in values:
        raise NoPathError(f"only some calls set its {name}")
    return rewriter.constant_per_call([ir.Tensor(np.array(value, dtype)) for value in values], name)


def as_attribute(
    rewriter: FullRewriter, value: ir.Value | None, name: str, *, is_list: bool = True
) -> object:
    """Return a constant operand as an attribute's value: a list, or else one number. Empty is None.

    Runtimes take a scalar for a list of one and the reverse, so the operand's rank does not decide.
    """
    if value is None:
        return None
    if (items := as_ints(rewriter.fact(value).items)) is not None:
        return (list(items) if is_list else items[0]) if items else None
    try:
        lists = [tensor.numpy().ravel().tolist() for tensor in rewriter.constants(value)]
    except UnknownError:
        raise NoPathError(f"its {name} is computed at run time") from None
    if [] in lists:
        raise NoPathError(f"only some calls set its {name}")
    return rewriter.attribute_per_call(lists if is_list else [numbers[0] for numbers in lists], name)


def attribute_to_operand(name: str) -> VersionChange:
    """Return the steps for a list of integers that was an attribute, and became the second operand."""

    def up(rewriter: FullRewriter, node: ir.Node) -> None:
        edit(rewriter, node, node.inputs[0], as_operand(rewriter, node, name), **{name: None})

    def down(rewriter: FullRewriter, node: ir.Node) -> None:
        given = operand(rewriter, node, 1)
        value = as_attribute(rewriter, given, name)
        if given is not None and value is None and node.op_type in ("Squeeze", "Unsqueeze"):
            raise NoPathError("its list of axes is empty")
        edit(rewriter, node, node.inputs[0], **{name: value})

    return VersionChange(up, down)


def without_extra_outputs(rewriter: FullRewriter, node: ir.Node) -> None:
    """Refuse a node with more than one output, since the others changed their meaning."""
    if any(value.name for value in node.outputs[1:]):
        raise NoPathError("it has an output that meant something else in the other opset")


def renamed(op_type: str, rewriter: FullRewriter, node: ir.Node) -> None:
    rewriter.change(node, op_type, node.inputs)


def never(name: str, *values: object) -> Edit:
    """Return a step that refuses these values of an attribute, which the other version lacks."""

    def check(rewriter: FullRewriter, node: ir.Node) -> None:
        for value in rewriter.settings(node, name):
            if value in values:
                raise NoPathError(f"its {name} is {value}")

    return check


def only(name: str, value: object, default: object) -> VersionChange:
    """Return the steps for a new attribute whose `default` differs from the old behaviour, `value`."""

    def up(rewriter: FullRewriter, node: ir.Node) -> None:
        edit(rewriter, node, *node.inputs, **{name: value})

    def down(rewriter: FullRewriter, node: ir.Node) -> None:
        if (given := setting(rewriter, node, name, default)) != value:
            raise NoPathError(f"its {name} is {given}")
        edit(rewriter, node, *node.inputs, **{name: None})

    return VersionChange(up, down)
