"""Finding the values that are too large for float16, by watching every cast to it.

`rounding.py` has given each float16 op a cast of its result, so these casts are the only places where a
finite number can become infinite.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxpass.graph.builder import Builder
from onnxpass.graph.names import Names
from onnxpass.graph.scopes import scope_of
from onnxpass.measure.compare import is_float, widened
from onnxpass.measure.explain.locate import difference_at
from onnxpass.measure.explain.traces import Trace, take_branches
from onnxpass.measure.report import Difference
from onnxpass.measure.run.rounding import is_rounded
from onnxpass.measure.run.runtime import Runtime
from onnxpass.measure.run.subject import Subject
from onnxpass.measure.settings import Feeds

FLOAT16_MAX = float(np.finfo(np.float16).max)


class Peak(NamedTuple):
    """The largest finite magnitude that a node's result, or a cast's operand, has reached."""

    node: ir.Node
    magnitude: float


def peaks(runtime: Runtime, subject: Subject, samples: Sequence[Feeds], *, rounds: bool = True) -> list[Peak]:
    """In running order, outside the bodies of loops.

    Without `rounds`, nothing is narrowed on the way, so that one overflow does not hide the next.
    """
    found = []
    for group in [[sample] for sample in samples] if subject.has_branches else [samples]:
        take_branches(runtime, model := subject.runnable(runtime), group[0])
        found += _peaks(runtime, model, group, rounds=rounds)
    return found


def _peaks(runtime: Runtime, model: ir.Model, samples: Sequence[Feeds], *, rounds: bool) -> list[Peak]:
    graph = model.graph
    build = Builder(Names.of_values(model), Names(node.name for node in graph))
    watched: list[tuple[ir.Node, ir.Value]] = []
    for cast in [node for node in graph if node.op_type == "Cast" and not node.domain]:
        source = cast.inputs[0]
        if source is None or cast.attributes.get_int("to") != ir.DataType.FLOAT16:
            continue
        size = build.before(cast).op("Abs", wide := build.op("Cast", source, to=ir.DataType.FLOAT))
        finite = build.op("Where", build.op("Less", size, build.constant(np.inf)), size, build.constant(0.0))
        row = build.op(
            "Concat", build.op("Reshape", finite, build.constant([-1])), build.constant([0.0]), axis=0
        )
        maker = source.producer()
        watched.append(
            (maker if maker and is_rounded(maker) else cast, build.op("ReduceMax", row, keepdims=0))
        )
        for reader in () if rounds else cast.outputs[0].consumers():
            if reader.op_type == "Cast" and reader.attributes.get_int("to") == ir.DataType.FLOAT:
                reader.replace_input_with(0, wide)
    if not watched:
        return []
    graph.outputs.extend(value for _, value in watched)
    results = runtime.run(model, samples)
    return [Peak(node, max(float(result[value.name or ""]) for result in results)) for node, value in watched]


def first_overflow(runtime: Runtime, subject: Subject, samples: Sequence[Feeds]) -> Difference | None:
    """The first node whose result is too large, also if what follows makes it finite again."""
    found = peaks(runtime, subject, samples) if subject.has_halves else []
    if (peak := next((peak for peak in found if peak.magnitude > FLOAT16_MAX), None)) is None:
        return None
    cause = f"it reaches {peak.magnitude:.3g}, and float16 ends at {FLOAT16_MAX:,.0f}"
    return difference_at("second", peak.node, scope_of(peak.node), cause)


def first_nan(runtime: Runtime, models: Sequence[ir.Model], feeds: Sequence[Feeds]) -> Difference | None:
    """The second model's first node that gives NaN, or else infinity, where the first model does not."""
    old, new = (Trace(runtime, model, given) for model, given in zip(models, feeds, strict=True))
    for test, word in ((np.isnan, "NaN"), (np.isinf, "infinity")):
        excused, found = (
            [v for v in trace.computed if is_float(trace.result(v)) and test(widened(trace.result(v))).any()]
            for trace in (old, new)
        )
        modules = {old.origin(value)[0] for value in excused}
        for node in (new.node(value) for value in found if new.origin(value)[0] not in modules):
            return difference_at("second", node, new.scope(node), f"it gives {word}")
    return None
