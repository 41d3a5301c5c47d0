"""Turning the paired and unpaired steps of two models into changes."""

import collections
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import onnx_ir as ir

from onnxpass.graph.scopes import Frame, relative_path
from onnxpass.inspection.diff.alignment import align
from onnxpass.inspection.diff.report import Change
from onnxpass.inspection.diff.steps import Constant, Operand, Setting, Step, StepOutput
from onnxpass.inspection.diff.weights import dequantized, distance
from onnxpass.tensors.recipes import Tensor

# A constant of up to so many elements is shown by its values.
_MOST_SHOWN = 8


def step_changes(first: Sequence[Step], second: Sequence[Step]) -> list[Change]:
    """Return the changes between two expanded models, grouped by module in the order of the computation."""
    comparison = _Comparison(first, second)
    order = dict.fromkeys(_frame(step).path for step in (*first, *second))
    places = {path: place for place, path in enumerate(order)}
    return sorted(dict.fromkeys(comparison.changes()), key=lambda change: places[change.module])


class _Comparison:
    def __init__(self, first: Sequence[Step], second: Sequence[Step]) -> None:
        self._sides = first, second
        self._partners = align(first, second)
        # The constants that were set against one of the other model.
        self._compared: set[int] = set()

    def changes(self) -> Iterator[Change]:
        first, second = self._sides
        paired = [change for step in first if step in self._partners for change in self._of_pair(step)]
        removed, added = (self._unpaired_by_module(steps) for steps in (first, second))
        for path in removed | added:
            old, new = (steps.get(path, []) for steps in (removed, added))
            yield _change((old or new)[0], kind="ops", subject="ops", first=_ops(old), second=_ops(new))
        yield from paired
        yield from self._replaced_weights()

    def _unpaired_by_module(self, steps: Iterable[Step]) -> dict[str, list[Step]]:
        groups: dict[str, list[Step]] = {}
        for step in steps:
            if step not in self._partners and not step.is_port:
                groups.setdefault(_frame(step).path, []).append(step)
        return groups

    def _of_pair(self, a: Step) -> Iterator[Change]:
        b = self._partners[a]
        if a.number == b.number:
            return
        place = b if a.path is None and b.path is not None else a
        for name in sorted({*a.settings, *b.settings}):
            x, y = (step.settings.get(name) for step in (a, b))
            if x is None or y is None or x.key != y.key:
                subject = f"{a.op}.{name}"
                yield _change(place, kind="attribute", subject=subject, first=_value(x), second=_value(y))
        for position, (old, new) in enumerate(itertools.zip_longest(a.operands, b.operands)):
            subject = f"output {a.name}" if a.is_port else f"{a.op} input {position}"
            if isinstance(old, Constant) and isinstance(new, Constant):
                if old.number != new.number:
                    yield self._constant_change(place, subject, old, new)
            elif (weights := self._with_dequantizing(old, new)) is not None:
                yield self._constant_change(place, subject, *weights)
            elif self._is_rewired(old, new):
                sources = {"first": _source(old, a), "second": _source(new, b)}
                yield _change(place, kind="wiring", subject=subject, **sources)

    def _with_dequantizing(self, old: Operand, new: Operand) -> tuple[Constant, Constant] | None:
        """Return two weights, of which one is stored as it is and the other is dequantized."""
        if isinstance(old, Constant) == isinstance(new, Constant):
            return None
        weights = []
        for operand in (old, new):
            if isinstance(operand, StepOutput) and (numbers := _dequantized(operand.step)) is not None:
                codes, *tables = operand.step.constants
                self._compared.update(table.number for table in tables)
                weights.append(codes._replace(dequantized=numbers))
            elif isinstance(operand, Constant):
                weights.append(operand)
        return (weights[0], weights[1]) if weights[1:] else None

    def _is_rewired(self, old: Operand, new: Operand) -> bool:
        """Whether the operands differ, other than by a step that is reported as added or removed."""
        steps = [operand.step for operand in (old, new) if isinstance(operand, StepOutput)]
        if any(step not in self._partners and not step.is_port for step in steps):
            return False
        if isinstance(old, StepOutput) and isinstance(new, StepOutput):
            return self._partners.get(old.step) is not new.step or old.position != new.position
        return old is not None or new is not None

    def _constant_change(self, step: Step, subject: str, old: Constant, new: Constant) -> Change:
        self._compared.update((old.number, new.number))
        apart = distance(old.dequantized or old.tensor, new.dequantized or new.tensor)
        is_weight = max(old.tensor.size, new.tensor.size) > _MOST_SHOWN
        return _change(
            step,
            kind="weight" if is_weight else "constant",
            subject=subject,
            first=_tensor(old.tensor),
            second=_tensor(new.tensor),
            name=old.name,
            distance=apart.relative if apart and is_weight else None,
            max_abs_difference=apart.max_abs if apart else None,
        )

    def _replaced_weights(self) -> Iterator[Change]:
        """Yield the weights that only one model has, such as those of a quantized layer, largest first."""
        first, second = self._sides
        removed = self._own_weights(first, second)
        added = self._own_weights(second, first)
        for path in removed | added:
            for old, new in itertools.zip_longest(removed.get(path, []), added.get(path, [])):
                step, weight = old or new
                if old and new:
                    yield self._constant_change(step, "weight", old[1], new[1])
                else:
                    text = _tensor(weight.tensor)
                    sides = {"first": old and text, "second": new and text}
                    yield _change(step, kind="weight", subject="weight", name=weight.name, **sides)

    def _own_weights(
        self, steps: Sequence[Step], others: Sequence[Step]
    ) -> dict[str, list[tuple[Step, Constant]]]:
        seen = self._compared | {constant.number for step in others for constant in step.constants}
        uses = [(step, c) for step in steps for c in step.constants if c.tensor.size > _MOST_SHOWN]
        groups: dict[str, list[tuple[Step, Constant]]] = {}
        for step, constant in sorted(uses, key=lambda use: -use[1].tensor.nbytes):
            if constant.number not in seen:
                seen.add(constant.number)
                groups.setdefault(_frame(step).path, []).append((step, constant))
        return groups


def _dequantized(step: Step) -> Tensor | None:
    """Return the result of a DequantizeLinear of constants, or None for any other step."""
    if step.op != "DequantizeLinear" or step.producers or len(step.constants) < 2:
        return None
    codes, scales, *zeros = (constant.tensor for constant in step.constants)
    axis, block = (
        step.settings[n].attribute.value if n in step.settings else 0 for n in ("axis", "block_size")
    )
    return dequantized(codes, scales, zeros[0] if zeros else None, axis % (len(codes.shape) or 1), block)


def _frame(step: Step) -> Frame:
    return step.scope[-1] if step.scope else Frame("", "")


def _change(step: Step, **fields: Any) -> Change:
    path, qualified_name = _frame(step)
    fields.setdefault("name", step.name or None)
    return Change(module=path, module_class=qualified_name.rpartition(".")[2] or None, **fields)


def _ops(steps: Iterable[Step]) -> str | None:
    counts = collections.Counter(step.op for step in steps)
    return ", ".join(op if n == 1 else f"{op} x{n}" for op, n in sorted(counts.items())) or None


def _source(operand: Operand, consumer: Step) -> str | None:
    """Describe where an operand comes from."""
    if not isinstance(operand, StepOutput):
        return None if operand is None else _tensor(operand.tensor)
    step = operand.step
    if step.is_port:
        return f"input {step.name}"
    output = f"output {operand.position} of " if operand.position else ""
    where = relative_path(_frame(step).path, _frame(consumer).path).removeprefix("/")
    return f"{output}{step.op} in {where}" if where else f"{output}{step.op} {step.name}".rstrip()


def _tensor(tensor: Tensor) -> str:
    text = f"{tensor.dtype.name.lower()}{list(tensor.shape.numpy()) or ''}"
    if tensor.size > _MOST_SHOWN:
        return text
    return f"{text} {{{', '.join(map(str, tensor.numpy().flat))}}}"


def _value(setting: Setting | None) -> str | None:
    if setting is None:
        return None
    attribute = setting.attribute
    if attribute.type == ir.AttributeType.TENSOR:
        return _tensor(attribute.value)
    if attribute.type == ir.AttributeType.FLOAT:
        return f"{attribute.value:.8g}"
    return str(list(attribute.value) if isinstance(attribute.value, tuple) else attribute.value)
