"""The ops that are known to break in half precision, found without data.

squares    x² → mean → +ε → √ → x / …      from a square, a power or Exp to the op that makes it small again
epsilons   … + 1e-12 → x / …               from a tiny scalar to the op that joins it with an activation
large      x · 1e6 → …                     from a constant that overflows to the next product or bounded op
angles     positions · rates → Cos         back from Cos, Sin, a cast to integers, or an op that stays
sizes      Shape → Cast → √                all that depends on no float input and no matrix
"""

from collections.abc import Iterable, Iterator

import onnx_ir as ir

from onnxpass.analysis.dataflow import OUTSIDE, Op
from onnxpass.analysis.ops import is_heavy
from onnxpass.analysis.shapes.facts import known
from onnxpass.passes.convert_precision.floats import DEQUANTIZERS, SHAPE_OPS, Floats
from onnxpass.passes.convert_precision.ranges import Ranges

# Their results are small whatever they are given.
_BOUNDED = ("Cos", "Erf", "HardSigmoid", "Log", "Sigmoid", "Sign", "Sin", "Tanh")
_ROOTS = ("Pow", "Reciprocal", "ReduceL2", "Sqrt")
_EXACT = ("Ceil", "Cos", "Floor", "Sin")
LEAVES = ("Constant", "ConstantOfShape")


def hazards(floats: Floats, ranges: Ranges, unfit: Iterable[Op]) -> Iterator[tuple[Op, str]]:
    """Ops that stay in float32, each with the reason. `unfit` are those that cannot do otherwise."""
    ops = floats.flow.ops
    yield from ((op, "squares and epsilons") for op in _squares(floats))
    yield from ((op, "squares and epsilons") for op in _until_joined(floats, ranges.too_small))
    tiny = floats.flow.downstream(
        ranges.too_small, lambda op, _: op.moves or op.op_type == "DequantizeLinear"
    )
    yield from ((op, "tiny weights") for op in _readers(floats, tiny))
    yield from ((op, "large constants") for op in _readers(floats, _grown(floats, ranges.too_large)))
    yield from ((op, "angles and sizes") for op in _exact(floats, unfit))
    for op in ops:
        is_free = op.moves or op.op_type in (*LEAVES, *SHAPE_OPS, *DEQUANTIZERS)
        if not is_free and floats.data.isdisjoint(op.inputs):
            yield op, "angles and sizes"


def _squares(floats: Floats) -> Iterator[Op]:
    flow = floats.flow
    growing = {op for op in flow.ops if not floats.data.isdisjoint(op.inputs) and _grows(floats, op)}

    def ends(op: Op) -> bool:
        return op.op_type in (*_BOUNDED, *_ROOTS, "Div", OUTSIDE) and op not in growing

    seeds = (value for op in growing for value in op.outputs)
    large = flow.downstream(seeds, lambda op, at: _passes(floats, op, at) and not ends(op))
    last = [op for op in _readers(floats, large) if ends(op)]
    last += (op for op in flow.ops if op.op_type == "ReduceL2")
    # A square that no op makes small again has to fit the type anyway.
    needed = flow.upstream(
        (v for op in last for v in op.inputs if v in large), lambda op, at: op.inputs[at] in large
    )
    yield from (*last, *(flow.makers[value] for value in needed))
    # The inverse of a small norm is large.
    roots = (
        op for op in last if op.op_type in _ROOTS or (op.op_type == "Div" and op.inputs[0] not in floats.data)
    )
    yield from _until_joined(floats, (value for op in roots for value in op.outputs))


def _grows(floats: Floats, op: Op) -> bool:
    if op.op_type == "Pow":
        return max(floats.numbers(op, op.inputs[1]), default=2) > 1
    return op.op_type in ("Exp", "ReduceSumSquare") or (op.op_type == "Mul" and op.inputs[0] is op.inputs[1])


def _until_joined(floats: Floats, seeds: Iterable[ir.Value]) -> Iterator[Op]:
    def passes(op: Op, index: int) -> bool:
        return _passes(floats, op, index) and (op.moves or len(floats.data.intersection(op.inputs)) < 2)

    return (op for op in _readers(floats, floats.flow.downstream(seeds, passes)) if not _is_layer(op))


def _grown(floats: Floats, seeds: Iterable[ir.Value]) -> set[ir.Value]:
    return floats.flow.downstream(seeds, lambda op, index: _passes(floats, op, index))


def _exact(floats: Floats, unfit: Iterable[Op]) -> Iterator[Op]:
    flow, seeds = (
        floats.flow,
        [value for op in unfit if op.op_type != OUTSIDE for value in floats.operands(op)],
    )
    for op in flow.ops:
        is_to_integer = op.op_type == "Cast" and not any(map(floats.is_real, op.outputs))
        if (op.op_type in _EXACT or is_to_integer) and op.inputs[0] not in floats.learned:
            seeds += floats.operands(op)
            yield op
        seeds += (known(op.inputs[at]) for at in floats.fixed(op) if at < len(op.inputs))

    def passes(op: Op, index: int) -> bool:
        return floats.carries(op, index) and floats.learned.isdisjoint(op.outputs)

    yield from (flow.makers[v] for v in flow.upstream(seeds, passes) - floats.learned if v in flow.makers)


def _passes(floats: Floats, op: Op, index: int) -> bool:
    return floats.carries(op, index) and op.op_type not in _BOUNDED and not _is_layer(op)


def _is_layer(op: Op) -> bool:
    return op.node is not None and (is_heavy(op.node) or bool(op.node.domain))


def _readers(floats: Floats, values: Iterable[ir.Value]) -> Iterator[Op]:
    return (op for value in values for op, _ in floats.flow.readers[value] if op.op_type not in SHAPE_OPS)
