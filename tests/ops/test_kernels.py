"""Each kernel against onnxruntime, on everything that its declaration allows."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from onnxpass.ops.evaluation.kernels import KERNELS
from onnxpass.ops.evaluation.kernels.kernel import ANY, NARROW
from onnxpass.passes import FoldConstants
from tests.ops.drawing import NO_KERNEL, ROUNDS, Draw, T, newest_opset, opsets_of, types_in
from tests.ops.samples import SAMPLES
from tests.passes.optimizing import as_bytes, session
from tests.support import needs

DRAWS, MOST_DRAWS = 30 * ROUNDS, 3000 + 100 * ROUNDS

NOT_IN_NUMPY = NARROW | {T.BFLOAT16}
# IEEE 754 fixes their every bit. The ops that only move elements are held to that too.
EXACT = set("Abs Add Ceil ConstantOfShape Div Dropout Floor Mod Mul Neg Range Round Sqrt Sub Sum".split())
# Their error grows with their operands, however small the result.
SUMMING = (
    "Reduce",
    "CumSum",
    "Pool",
    "Conv",
    "MatMul",
    "Gemm",
    "Einsum",
    "Resize",
    "Softmax",
    "Loss",
    "Normal",
)


def allowed_by(op_type):
    """Everything that the declaration allows, of what the installed onnx and onnxruntime have."""
    kernel, allowed, pairs = KERNELS[op_type], set(), []
    for opset in opsets_of(op_type):
        schema = onnx.defs.get_schema(op_type, opset)
        if schema.since_version in kernel.versions:
            pairs += [(opset, t) for t in types_in(op_type, opset, kernel.data) if t in kernel.types]
            for name in kernel.attributes.keys() & schema.attributes.keys():
                values = kernel.attributes[name]
                allowed |= {(name, ANY)} if values is ANY else {(name, value) for value in values}
    exists = set(onnx.TensorProto.DataType.values())
    allowed |= {("opset", opset) for opset, _ in pairs} | {("outputs", min(kernel.outputs, 3))}
    is_judge_older = newest_opset() < kernel.versions[-1]
    allowed |= {("type", t) for t in ([t for _, t in pairs] if is_judge_older else kernel.types)}
    allowed |= {("other type", t) for t in kernel.other_types if t in exists}
    return {item for item in allowed if item[0] != "to" or item[1] in exists}, pairs


def exercised_by(draw, operands, results):
    kernel = KERNELS[draw.op_type]
    others = [array for index, array in enumerate((*operands, *results)) if index != kernel.data]
    return {
        ("opset", draw.opset),
        ("type", draw.dtype),
        ("outputs", len(results)),
        *(("other type", T.from_numpy(array.dtype)) for array in others if array is not None),
        *(
            (name, ANY if kernel.attributes.get(name) is ANY else v)
            for name, v in draw.attributes.items()
            if kernel.attributes.get(name) is ANY or name in kernel.attributes
        ),
    }


def as_floats(array):
    return array.astype(np.float32) if T.from_numpy(array.dtype) in NOT_IN_NUMPY else array


def in_onnxruntime(draw, operands, results):
    """It cannot return the types that numpy lacks, so those are widened, which is exact."""
    model = draw.model(operands)
    for index, result in enumerate(results):
        if T.from_numpy(result.dtype) in NOT_IN_NUMPY:
            wide = ir.Value(name=f"wide{index}")
            model.graph.append(ir.node("Cast", [model.graph.outputs[index]], {"to": T.FLOAT}, outputs=[wide]))
            model.graph.outputs[index] = wide
    return session(as_bytes(model)).run(None, {})


def judged(draw, operands, results):
    """Our results and onnxruntime's, or None if it has no kernel for this version and these types."""
    try:
        return list(map(as_floats, results)), in_onnxruntime(draw, operands, results)
    except NO_KERNEL:
        if not KERNELS[draw.op_type].moves or "Cast" in draw.op_type:
            return None
    # An op that only moves elements moves floats in the same way. Indices keep their type.
    dtype = draw.dtype.numpy()
    is_data = [a is not None and a.dtype == dtype and dtype not in (np.int32, np.int64) for a in operands]
    is_data[0] &= draw.op_type != "Where"
    floats = [a.astype(np.float32) if flag else a for a, flag in zip(operands, is_data, strict=True)]
    results = [result.astype(np.float32) for result in results]
    try:
        return results, in_onnxruntime(draw, floats, results)
    except NO_KERNEL:
        return None


def assert_agree(draw, operands, ours, theirs):
    message, op_type = draw.describe(operands), draw.op_type
    if ours.dtype.kind != "f" or KERNELS[op_type].moves or op_type in EXACT:
        np.testing.assert_array_equal(ours, theirs, message, strict=True)
        if ours.dtype.kind == "f" and op_type != "Where":  # onnxruntime's Where turns -0.0 into 0.0.
            np.testing.assert_array_equal(
                np.signbit(ours) | np.isnan(ours), np.signbit(theirs) | np.isnan(ours), message
            )
        return
    scale = 1.0
    if any(word in op_type for word in SUMMING):
        sizes = [
            abs(a[np.isfinite(a)].astype(np.float64))
            for a in operands
            if a is not None and a.dtype.kind == "f"
        ]
        scale = np.prod([size.max(initial=1) for size in sizes])
    relative = 2e-3 if T.FLOAT16 in (draw.dtype, T.from_numpy(ours.dtype)) else 1e-4
    np.testing.assert_allclose(ours, theirs, relative, 1e-5 * scale, err_msg=message, strict=True)


@pytest.mark.parametrize("op_type", sorted(KERNELS))
@needs("onnxruntime", "1.32")
def test_a_fold_gives_what_onnxruntime_computes(op_type):
    kernel, (untried, pairs) = KERNELS[op_type], allowed_by(op_type)
    if not pairs:
        pytest.skip("newer than the installed onnx or onnxruntime")
    for seed in range(MOST_DRAWS):
        if seed >= max(DRAWS, len(pairs)) and not untried:
            break
        choices = {name: values for name, values in kernel.attributes.items() if values is not ANY}
        draw = Draw(op_type, *pairs[seed % len(pairs)], seed, other_types=kernel.other_types, choices=choices)
        operands = SAMPLES[op_type](draw)
        graph = FoldConstants()(draw.model(operands)).model.graph
        if len(graph):
            continue
        results = [value.const_value.numpy() for value in graph.outputs]
        try:
            with np.errstate(all="ignore"):
                both = judged(draw, operands, results)
        except Exception as error:
            raise AssertionError(f"folded what onnxruntime rejects: {draw.describe(operands)}") from error
        if both:
            for ours, theirs in zip(*both, strict=True):
                assert_agree(draw, operands, ours, theirs)
            untried -= exercised_by(draw, operands, results)
    assert not untried, "allowed, and never compared with onnxruntime"
