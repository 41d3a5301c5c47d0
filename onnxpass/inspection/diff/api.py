"""`diff`: what differs between two models."""

import os
from collections.abc import Iterator

import onnx_ir as ir

from onnxpass import storage
from onnxpass.gc_pause import collection_paused
from onnxpass.graph.unrolling import unrolled
from onnxpass.inspection.diff.changes import step_changes
from onnxpass.inspection.diff.equal_axes import axis_classes
from onnxpass.inspection.diff.ports import port_changes
from onnxpass.inspection.diff.report import Change, Diff
from onnxpass.inspection.diff.steps import Expansion, Numbers


def diff(a: ir.Model | str | os.PathLike[str], b: ir.Model | str | os.PathLike[str]) -> Diff:
    """Say what differs between two models, and in which modules, without running them.

    The names and the order of nodes and weights, their storage, and being flat, in functions or rolled
    are no change.

    Args:
        a: A path or an `onnx_ir.Model`. Neither model is changed.
        b: The model to compare with it.

    Returns:
        The changes. The result is false if there are none.

    Raises:
        InputError: A file cannot be read.

    Example:
        for change in onnxpass.diff("model.onnx", "tuned.onnx").changes:
            print(change.module, change.subject, change.first, change.second, change.distance)
    """
    first, second = (model if isinstance(model, ir.Model) else storage.load(model) for model in (a, b))
    changes = [
        *port_changes("input", first.graph.inputs, second.graph.inputs),
        *port_changes("output", first.graph.outputs, second.graph.outputs),
    ]
    with collection_paused():
        old, new = _expand(first, second)
        return Diff(
            (*changes, *_opset_changes(old.opsets(), new.opsets()), *step_changes(old.steps, new.steps))
        )


def _expand(first: ir.Model, second: ir.Model) -> tuple[Expansion, Expansion]:
    old, new = map(unrolled, (first, second))
    is_either_rolled = old is not first or new is not second
    classes = axis_classes(old if old is first else new) if is_either_rolled else {}
    numbers = Numbers()
    return Expansion(old, new, numbers, classes), Expansion(new, old, numbers, classes)


def _opset_changes(old: dict[str, set[int]], new: dict[str, set[int]]) -> Iterator[Change]:
    for domain in old | new:
        first, second = (", ".join(map(str, sorted(each.get(domain, ())))) or None for each in (old, new))
        if first != second:
            yield Change(kind="opset", subject=domain or "ai.onnx", first=first, second=second)
