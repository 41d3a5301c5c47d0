"""An op of a version that was never reviewed is left alone by every rule."""

import numpy as np
import onnx
import pytest

from onnxpass.graph.inference import RULES
from onnxpass.ops import versions, well_formed
from onnxpass.ops.evaluation.kernels import KERNELS
from onnxpass.passes import Optimize
from tests.passes.optimizing import as_bytes, floats, ops, parse

NEWEST = onnx.defs.onnx_opset_version()
WEIGHTS = {"w": floats(4, 4), "c": floats(4) ** 2, "flat": np.int64([-1]), "zero": np.int64(0)}


def forget_what_is_known():
    versions.is_known.cache_clear()
    well_formed._signature.cache_clear()


@pytest.fixture
def outdate(monkeypatch):
    """Pretends that an op has changed since it was reviewed."""

    def outdate(op_type):
        monkeypatch.setitem(versions.NEWEST_VERSIONS, op_type, 0)
        forget_what_is_known()

    yield outdate
    forget_what_is_known()


def test_the_table_names_real_versions_of_every_op_that_has_a_rule():
    assert RULES.keys() | KERNELS.keys() <= versions.NEWEST_VERSIONS.keys()
    for op_type, version in versions.NEWEST_VERSIONS.items():
        assert version > NEWEST or onnx.defs.get_schema(op_type, version).since_version == version


@pytest.mark.skipif(NEWEST < 29, reason="Gemm changed in opset 29")
def test_the_shape_of_a_batched_gemm_is_not_taken_for_a_matrix():
    model = parse("(float[2,3,4] x) => (y) { t = Gemm(x, w) y = Shape(t) }", opset=29, **WEIGHTS)
    assert ops(Optimize()(model).model) == {"Gemm": 1, "Shape": 1}


@pytest.mark.parametrize("opset", [6, NEWEST + 1])
def test_nothing_is_rewritten_in_an_opset_that_is_too_old_or_too_new(opset):
    nodes = "n = Neg(w) a = Identity(x) b = Neg(a) d = Neg(b) dead = Abs(x) y = Add(d, n)"
    model = parse(f"(float[4,4] x) => (float[4,4] y) {{ {nodes} }}", opset=opset, w=floats(4, 4))
    before = as_bytes(model)
    assert Optimize()(model).report.skipped == {f"Neg: not known in opset {opset}": 1}
    assert as_bytes(model) == before


@pytest.mark.parametrize(
    ("op_type", "nodes"),
    [
        ("Neg", "n = Neg(w) y = Add(x, n)"),
        ("Tanh", "t = Tanh(x) y = Shape(t)"),
        ("Tanh", "a = Tanh(x) b = Tanh(x) y = Add(a, b)"),
        ("Tanh", "a = local.F(x) b = local.F(x) y = Add(a, b)"),
        ("Transpose", "y = local.G(x, w)"),
        ("Dropout", "d = Dropout(x) y = Abs(d)"),
        ("Flatten", "f = Flatten<axis=0>(x) y = Reshape(f, flat)"),
        ("Gemm", "g = Gemm(x, w) y = BatchNormalization(g, c, c, c, c)"),
        ("SequenceConstruct", "s = SequenceConstruct(x) e = SequenceAt(s, zero) y = Abs(e)"),
        ("Cast", "y = CastLike(x, zero)"),
    ],
)
def test_no_rule_changes_reads_or_makes_a_newer_version(op_type, nodes, outdate):
    def model():
        functions = {
            "local.F": "F (a) => (b) { b = Tanh(a) }",
            "local.G": "G (a, v) => (b) { t = Transpose(v) b = Add(a, t) }",
        }
        return parse(
            f"(float[4,4] x) => (y) {{ {nodes} }}",
            *(f for n, f in functions.items() if n in nodes),
            **WEIGHTS,
        )

    assert ops(Optimize()(model()).model) != ops(model())
    outdate(op_type)
    assert ops(Optimize()(model()).model) == ops(model())
