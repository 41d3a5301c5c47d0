"""Sparing torch the symbolic sizes of tensors that only repeated blocks see.

A cache has two inputs and two outputs for each layer, and torch takes longer over their sizes than over
anything else in a repeated block. So an input with the dtype and the axes of an earlier one is captured as a
static tensor, and the model sees the sizes of that earlier input, its lender. Its node gets those sizes
before an op needs them. Likewise a result of `repeat` has no size until then, since its copy brings one.
"""

import collections
import contextlib
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from onnxpass.exporter import torch_private
from onnxpass.exporter.blocks import repeat_ops
from onnxpass.exporter.inputs.example import ExampleInput

Lenders = Mapping[int, int]
"""For the index of each input that borrows its sizes, the index of its lender."""

_SMALLEST_GROUP = 4


def find_lenders(inputs: Sequence[ExampleInput]) -> Lenders:
    """Map each input that can borrow its symbolic sizes to the earlier, equal one that lends them.

    Inputs are equal if they agree in dtype, shape and axes. Only large groups of them borrow.
    """
    groups = collections.defaultdict(list)
    for place, leaf in enumerate(inputs):
        if leaf.is_tensor and leaf.axes:
            groups[leaf.value.dtype, leaf.value.device, leaf.value.shape, *leaf.axes.items()].append(place)
    return {
        place: group[0] for group in groups.values() if len(group) >= _SMALLEST_GROUP for place in group[1:]
    }


def with_sizes(values: Sequence[Any], lenders: Lenders) -> list[Any]:
    """Return the inputs, with each borrower replaced by a fake tensor that has its lender's sizes."""
    values = list(values)
    for place, first in lenders.items():
        traced = values[place]
        values[place] = torch_private.fake_like(values[first])
        torch_private.Tracer().bind(values[place], traced)
    return values


@contextlib.contextmanager
def unedited(values: Sequence[Any], lenders: Lenders) -> Iterator[None]:
    """Raise `CannotCopy` if the block edits a borrower in place, which torch cannot decompose."""
    before = [torch_private.edit_count(values[place]) for place in lenders]
    yield
    if before != [torch_private.edit_count(values[place]) for place in lenders]:
        raise repeat_ops.CannotCopy("the model edits an input whose sizes are borrowed")


def give_sizes(program: Any, lenders: Lenders, *, to_all: bool) -> None:
    """Give the borrowers' nodes their lenders' sizes: all, or only those that a traced op reads."""
    nodes = torch_private.user_input_nodes(program)
    for place, first in lenders.items():
        if to_all or not _is_only_passed_on(nodes[place]):
            nodes[place].meta["val"] = torch_private.fake_like(nodes[first].meta["val"])


def drop_unread_sizes(program: Any) -> None:
    """Drop the shapes of the `repeat` results that no traced op reads, which speeds up decomposing."""
    for node in program.graph.find_nodes(op="call_function", target=repeat_ops.repeat):
        inputs, like, key = node.args
        read = {i.args[1] for i in node.users if i.target is operator.getitem and not _is_only_passed_on(i)}
        node.args = inputs, [model if index in read else None for index, model in enumerate(like)], key


def _is_only_passed_on(node: torch.fx.Node) -> bool:
    """Whether the node feeds only `repeat` ops or, unless it is an input, the graph's output."""
    is_result = node.op != "placeholder"
    return all(user.target is repeat_ops.repeat or (is_result and user.op == "output") for user in node.users)
