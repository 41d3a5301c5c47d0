"""Capturing each kind of block once.

Every block's Python code runs, so caches are filled and branches on sizes are noted as ever. But its torch
calls are first compared with the record of an earlier block: the function, the submodule, each scalar, each
size as a symbolic expression, and which tensor goes where. While they agree, nothing is traced or computed;
the call gets a stand-in with the recorded shape. A block that agrees to its end becomes one `repeat` op. At
the first call that differs, those put off so far are traced after all, and the block is a new kind.

    layers.0   linear(#0, #1)  mul(#2, 0.5)  add(#0, #3)     traced, kind 0
    layers.1   linear(#0, #1)  mul(#2, 0.5)  add(#0, #3)     repeat(x, w1, key=0)
    layers.2   linear(#0, #1)  mul(#2, 0.25) ...             traced from its start, kind 1

So equality holds at every size, and no class name counts as evidence. A block is never repeated if it edits
an input, returns a view of one, or reads a tensor's values.
"""

import dataclasses
import logging
import weakref
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import torch

from onnxpass.exporter import torch_private
from onnxpass.exporter.blocks import repeat_ops
from onnxpass.exporter.blocks.call_keys import ByIdentity, is_query, key_of, layout_of, mapped, state_of_torch
from onnxpass.exporter.capture.flat_module import ROOT
from onnxpass.exporter.inputs import trees

logger = logging.getLogger(__name__)


class _Slot(NamedTuple):
    """The number of a tensor, in the order in which the block met it."""

    number: int


class _TorchCall(NamedTuple):
    """One recorded torch call.

    `result` has slots for tensors, and `likes` a fake tensor for each new slot.
    """

    key: Hashable
    result: Any
    likes: Mapping[int, torch.Tensor]
    source_lines: str | None


@dataclasses.dataclass
class BlockKind:
    """A traced block that later calls may repeat. `outputs` has the tensor of each slot that outlives it."""

    number: int
    steps: list[_TorchCall]
    outputs: dict[int, torch.Tensor]
    layouts: list[Hashable]


class BlockCall(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Watches the torch calls of one call of a block, and puts off tracing them while they match a kind.

    The block's code only ever holds stand-ins, so those still alive at the end are its outputs.
    """

    def __init__(self, tracer: torch_private.Tracer, kinds: list[BlockKind], arguments: Any) -> None:
        super().__init__()
        self._tracer = tracer
        self._kinds = kinds
        self._state = state_of_torch()
        self._path = tracer.module()[0] + "."
        self._depth = len(tracer.modules())
        self._slots: dict[int, tuple[weakref.ref[torch.Tensor], int]] = {}
        self._tensors: list[torch.Tensor] = []  # By slot: the traced tensor, or a fake one like it.
        self._stand_ins: dict[int, weakref.ref[torch.Tensor]] = {}
        self._edits: dict[int, int] = {}  # For each input's slot, how often it had been edited.
        self._steps: list[_TorchCall] = []
        self._put_off: list[tuple[Callable[..., Any], Any, Any]] | None = []
        self._obstacle = ""  # Why the block cannot be repeated.
        # Arguments count even if no call reads them, since a function may take its sizes from them.
        given = [leaf.value for leaf in trees.tensors(arguments) if not leaf.is_state]
        self._steps.append(_TorchCall(key_of(given, self._identify), None, {}, None))
        self._equals = [kind for kind in kinds if kind.steps[0].key == self._steps[0].key]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        arguments = args, kwargs or {}
        if is_query(func, args):
            return func(*mapped(args, self._tensor_for), **arguments[1])
        if func is torch.ops.aten.lift_fresh_copy.default:  # The tracer's own call, as for `from_numpy`.
            raise repeat_ops.CannotCopy("a block makes a tensor without a torch call that could be compared")
        path, kind = self._tracer.module()
        place = path.removeprefix(self._path) if path != self._path[:-1] else "", kind
        state = state_of_torch()
        index = len(self._steps)
        key = func, place, len(self._tracer.modules()) - self._depth, state, key_of(arguments, self._identify)
        if state != self._state:
            self._obstacle = "changes a mode of torch"
        if self._put_off is not None:
            self._equals = [k for k in self._equals if index < len(k.steps) and k.steps[index].key == key]
            if self._equals:
                self._put_off.append((func, mapped(arguments, self._slot_for), self._tracer.modules().copy()))
                return self._hand_out(self._equals[0].steps[index])
            self._catch_up()
        args, kwargs = mapped(arguments, self._tensor_for)
        return self._hand_out(self._record(key, func, func(*args, **kwargs)))

    def finish(self) -> None:
        """End the call: emit a `repeat` if it matched a kind, or else trace it and record a new kind."""
        alive = {slot: tensor for slot, ref in self._stand_ins.items() if (tensor := ref()) is not None}
        inputs = [self._tensors[slot] for slot in self._edits]
        if self._put_off is not None:
            if (kind := self._matching_kind(alive)) is not None:
                results = {alive[slot]: like for slot, like in kind.outputs.items()}
                self._tracer.call(repeat_ops.repeat, (inputs, list(results.values()), kind.number), results)
                return
            self._catch_up()
        outputs = {slot: self._tensors[slot] for slot in alive}
        for slot, tensor in outputs.items():
            self._tracer.bind(alive[slot], tensor)
        obstacle = self._obstacle or self._side_effect(inputs, list(outputs.values()))
        logger.info(
            "traced %s%s", self._path[:-1].partition(f"{ROOT}.")[2], obstacle and f", which {obstacle}"
        )
        if not obstacle:
            repeat_ops.edge([*inputs, *outputs.values()], self._number, len(inputs))
            self._kinds.append(
                BlockKind(self._number, self._steps, outputs, [*map(layout_of, outputs.values())])
            )

    def _matching_kind(self, alive: Mapping[int, torch.Tensor]) -> BlockKind | None:
        """Return a kind that ends here too, with the same outputs, whose layouts have not changed since."""
        for kind in self._equals:
            is_whole = len(kind.steps) == len(self._steps) and kind.outputs.keys() == alive.keys()
            if is_whole and kind.layouts == list(map(layout_of, kind.outputs.values())):
                return kind
        return None

    def _side_effect(self, inputs: list[torch.Tensor], outputs: list[torch.Tensor]) -> str:
        """Return why a `repeat` cannot replace the block, or "". A `repeat` neither edits nor gives views."""
        if not outputs:
            return "returns nothing of its own"
        edits = list(map(torch_private.edit_count, inputs))
        if list(self._edits.values()) != edits or any(tensor.is_inference() for tensor in inputs):
            return "may edit an input"
        if any(map(torch_private.has_offset, outputs)):
            return "returns a view"
        own = set(map(torch_private.memory_of, outputs))
        others = (t for slot, t in enumerate(self._tensors) if slot not in self._stand_ins)
        is_apart = len(own) == len(outputs) and own.isdisjoint(map(torch_private.memory_of, others))
        return "" if is_apart else "returns a view"

    def _catch_up(self) -> None:
        """Trace the calls that were put off."""
        assert self._put_off is not None
        if self._put_off and state_of_torch() != self._state:
            raise repeat_ops.CannotCopy(
                "a block differs from an earlier one where it changes the mode of torch"
            )
        self._number = len(self._tracer.graph.nodes)
        repeat_ops.edge([], self._number, repeat_ops.OPENS)
        for (func, arguments, modules), step in zip(self._put_off, self._steps[1:], strict=True):
            args, kwargs = mapped(arguments, lambda slot: self._tensors[slot.number], _Slot)
            with self._tracer.placed(modules, step.source_lines):
                result = func(*args, **kwargs)
            slots = list[_Slot]()
            tensors = list[torch.Tensor]()
            mapped(step.result, slots.append, _Slot)
            mapped(result, tensors.append)
            for slot, tensor in zip(slots, tensors, strict=True):
                self._tensors[slot.number] = tensor
                if slot.number in self._stand_ins and (held := self._stand_ins[slot.number]()) is not None:
                    self._tracer.bind(held, tensor)
        self._put_off = None

    def _record(self, key: Hashable, func: Any, result: Any) -> _TorchCall:
        """Describe a call that was just traced, and note if it keeps the block from being repeated."""
        name = getattr(func, "__name__", "")
        known = {id(tensor): slot for slot, tensor in enumerate(self._tensors)}
        likes = {}

        def slot_of(tensor: torch.Tensor) -> Any:
            if not torch_private.is_plain_fake(tensor):
                self._obstacle = f"gets a size that depends on data from {name}"
                return tensor
            if id(tensor) not in known:
                known[id(tensor)] = len(self._tensors)
                likes[len(self._tensors)] = torch_private.fake_like(tensor)
                self._tensors.append(tensor)
            return _Slot(known[id(tensor)])

        parts = result if isinstance(result, list | tuple) else [result]
        is_tensors = all(isinstance(part, torch.Tensor | None) for part in parts) and result is not None
        if name.endswith("_") and torch_private.changes_layout(name):
            raise repeat_ops.CannotCopy(f"a block calls {name}, which a stand-in would not follow")
        if not is_tensors and name != "__setitem__":
            self._obstacle = f"calls {name}, whose result is no tensor"
        return _TorchCall(key, mapped(result, slot_of), likes, self._tracer.source_lines())

    def _hand_out(self, step: _TorchCall) -> Any:
        """Record the call, and return its result with a stand-in for each of the block's tensors."""
        self._steps.append(step)
        if self._put_off is not None:
            self._tensors += step.likes.values()

        def stand_in(slot: _Slot) -> torch.Tensor:
            number = slot.number
            if number not in step.likes and number not in self._stand_ins:
                return self._tensors[number]
            held = self._stand_ins[number]() if number in self._stand_ins else None
            if held is None:
                held = torch_private.fake_like(self._tensors[number])
                self._stand_ins[number] = weakref.ref(held)
                self._slots[id(held)] = self._stand_ins[number], number
                if self._put_off is None:
                    self._tracer.bind(held, self._tensors[number])
            return held

        return mapped(step.result, stand_in, _Slot)

    def _number_of(self, tensor: torch.Tensor) -> int | None:
        """Return the tensor's slot, or None if the block has not met it."""
        reference, number = self._slots.get(id(tensor), (None, None))
        return number if reference is not None and reference() is tensor else None

    def _identify(self, tensor: torch.Tensor) -> Hashable:
        """Return a tensor's key: its slot.

        One from outside gets a new slot, and is keyed by layout or identity.
        """
        if (number := self._number_of(tensor)) is not None:
            return _Slot(number)
        self._slots[id(tensor)] = weakref.ref(tensor), len(self._tensors)
        self._tensors.append(tensor)
        if not torch_private.is_plain_fake(tensor) or tensor.constant is not None:
            return ByIdentity(tensor)
        self._edits[len(self._tensors) - 1] = torch_private.edit_count(tensor)
        return layout_of(tensor)

    def _slot_for(self, tensor: torch.Tensor) -> Any:
        return _Slot(self._slots[id(tensor)][1])

    def _tensor_for(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return the tensor that a stand-in stands for."""
        return tensor if (number := self._number_of(tensor)) is None else self._tensors[number]
