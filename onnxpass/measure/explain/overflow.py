"""Finding where a half-precision model first overflows, or first gives NaN.

`round_each_op` has given each float16 op a cast of its result, so the casts to float16 are the only places
where a finite number can become infinite.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import onnx_ir as ir

from onnxpass.graph.builder import Builder
from onnxpass.graph.names import Names
from onnxpass.graph.scopes import scope_of
from onnxpass.measure.compare import Array, is_float, widened
from onnxpass.measure.explain.locate import difference_at
from onnxpass.measure.explain.taken_branches import take_branches
from onnxpass.measure.explain.traces import Trace
from onnxpass.measure.report import Difference
from onnxpass.measure.run.rounding import is_rounded
from onnxpass.measure.run.runtime import Runtime
from onnxpass.measure.run.subject import Subject
from onnxpass.measure.settings import Feeds

_FLOAT16_MAX = float(np.finfo(np.float16).max)


def first_overflow(runtime: Runtime, subject: Subject, samples: Sequence[Feeds]) -> Difference | None:
    """Return the first node outside loops that overflows float16, even if later ops make it finite again."""
    if not subject.has_halves:
        return None
    # Each sample may take other branches, and so needs a model of its own.
    groups = [[sample] for sample in samples] if subject.has_branches else [samples]
    for group in groups:
        model = subject.runnable(runtime)
        take_branches(runtime, model, group[0])
        for node, peak in _peaks(runtime, model, group):
            if peak > _FLOAT16_MAX:
                cause = f"it reaches {peak:.3g}, and float16 ends at {_FLOAT16_MAX:,.0f}"
                return difference_at("second", node, scope_of(node), cause)
    return None


def _peaks(runtime: Runtime, model: ir.Model, samples: Sequence[Feeds]) -> Iterator[tuple[ir.Node, float]]:
    """Yield, in order, each node whose result is cast to float16, with its largest finite magnitude."""
    graph = model.graph
    build = Builder(Names.of_values(model), Names(node.name for node in graph))
    watched: dict[ir.Value, ir.Node] = {}
    for cast in list(filter(_casts_to_float16, graph)):
        if (source := cast.inputs[0]) is not None:
            producer = source.producer()
            watched[_add_peak(source, build.before(cast))] = (
                producer if producer and is_rounded(producer) else cast
            )
    if watched:
        graph.outputs.extend(watched)
        results = runtime.run(model, samples)
        for peak, node in watched.items():
            yield node, max(float(result[peak.name or ""]) for result in results)


def _casts_to_float16(node: ir.Node) -> bool:
    return node.op_type == "Cast" and not node.domain and node.attributes.get_int("to") == ir.DataType.FLOAT16


def _add_peak(value: ir.Value, build: Builder) -> ir.Value:
    """Add the nodes that compute the value's largest finite magnitude, which is 0 if it is empty."""
    size = build.op("Abs", build.op("Cast", value, to=ir.DataType.FLOAT))
    finite = build.op("Where", build.op("Less", size, build.constant(np.inf)), size, build.constant(0.0))
    row = build.op("Reshape", finite, build.constant([-1]))
    return build.op("ReduceMax", build.op("Concat", row, build.constant([0.0]), axis=0), keepdims=0)


def first_nan(runtime: Runtime, models: Sequence[ir.Model], feeds: Sequence[Feeds]) -> Difference | None:
    """Return the second model's first node that gives NaN, or else infinity, where the first does not."""
    old, new = (Trace(runtime, model, given) for model, given in zip(models, feeds, strict=True))
    for test, word in ((np.isnan, "NaN"), (np.isinf, "infinity")):
        excused = {old.origin(value)[0] for value in _holding(old, test)}
        for value in _holding(new, test):
            if new.origin(value)[0] not in excused:
                node = new.node(value)
                return difference_at("second", node, new.scope(node), f"it gives {word}")
    return None


def _holding(trace: Trace, test: Callable[[Array], Array]) -> Iterator[ir.Value]:
    """Yield the computed floats that have an element which passes the test."""
    for value in trace.computed:
        result = trace.result(value)
        if is_float(result) and test(widened(result)).any():
            yield value
