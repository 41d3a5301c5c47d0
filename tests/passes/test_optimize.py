from collections import Counter

import numpy as np
import onnx_ir as ir
import pytest

from onnxpass import Pipeline, passes
from onnxpass.errors import PassError
from onnxpass.graph.axes import RANGE_CONSTRAINTS
from onnxpass.graph.scopes import Frame, scope_of, set_scope
from onnxpass.graph.walking import PINNED
from onnxpass.passes.fuse_chains import Chains
from tests.passes.optimizing import as_bytes, floats, ops, parse, rewritten
from tests.support import apply_exactly

LITERALS = """<float one = {1}, float near = {1.000001}, float zero = {0}, float tiny = {1e-9},
    float[1,1,1,1] deep = {1}, int64 i1 = {1}, int64[1] a0 = {0}, int64[1] a1 = {1}, int64[1] a2 = {2},
    int64[1] m1 = {-1}, int64[1] end = {9223372036854775807}, int64[2] pair = {2, 3}>"""


def simplified(rewrite, nodes, rank=3):
    result = ",".join("?" * rank)
    model = parse(f"(float[N,M,6] x) => (float[{result}] y) {LITERALS} {{ {nodes} y = Tanh(r) }}")
    rewritten(rewrite, model, {"x": floats(2, 3, 6)}, {"x": floats(1, 1, 6)}, tolerance=0)
    return " ".join(sorted((ops(model) - Counter(["Tanh"])).elements()))


@pytest.mark.parametrize(
    ("nodes", "left"),
    [
        ("a = Identity(x) b = Cast<to=1>(a) c = CastLike(b, one) r = Dropout(c)", ""),
        ("s = Shape(x) a = Reshape(x, s) b = Expand(a, s) r = Slice(b, a0, end, a1)", ""),
        ("a = Mul(one, x) b = Div(a, one) c = Sub(b, zero) r = Concat<axis=0>(c)", ""),
        ("a = Mul(x, near) b = Add(a, tiny) c = Add(b, zero) r = Sub(zero, c)", "Add Add Mul Sub"),
        ("r = Slice(x, a0, a2, a1)", "Slice"),
        ("r = Slice(x, a0, end, a1, a2)", "Slice"),
    ],
)
def test_remove_no_ops(nodes, left):
    assert simplified(passes.RemoveNoOps(), nodes) == left


def test_a_one_that_adds_axes_stays():
    assert simplified(passes.RemoveNoOps(), "r = Mul(x, deep)", rank=4) == "Mul"


@pytest.mark.parametrize(
    ("nodes", "rank", "left"),
    [
        ("a = Transpose<perm=[1,2,0]>(x) r = Transpose<perm=[0,2,1]>(a)", 3, "Transpose"),
        ("a = Transpose<perm=[1,2,0]>(x) r = Transpose<perm=[2,0,1]>(a)", 3, ""),
        ("a = Unsqueeze(x, a1) r = Squeeze(a, a1)", 3, ""),
        ("a = Unsqueeze(x, a1) r = Unsqueeze(a, a0)", 5, "Unsqueeze"),
        ("a = Flatten(x) r = Reshape(a, m1)", 1, "Reshape"),
        ("s = Shape<end=2>(x) t = Concat<axis=0>(s, pair) r = Reshape(x, t)", 4, "Reshape"),
        ("a = Cast<to=11>(x) r = Cast<to=1>(a)", 3, ""),
        ("a = Cast<to=6>(x) r = Cast<to=1>(a)", 3, "Cast Cast"),
        ("a = Slice(x, a0, a1, a0) r = Slice(a, a1, end, a2)", 3, "Slice"),
        ("s = SplitToSequence<axis=2>(x, i1) r = SequenceAt(s, i1)", 3, "Split"),
        ("s = SequenceConstruct(x, x) r = ConcatFromSequence<axis=1>(s)", 3, "Concat"),
    ],
)
def test_fuse_chains(nodes, rank, left):
    assert simplified(passes.FuseChains(), nodes, rank) == left


def test_the_exporters_batched_transpose_becomes_one_node():
    model = parse(
        """(float[B,2,T,4] x) => (float[B,2,4,T] y) <int64[1] m1 = {-1}> {
            lead = Shape<end=2>(x) rows = Shape<start=2, end=3>(x) columns = Shape<start=3>(x)
            flat = Concat<axis=0>(m1, rows, columns) a = Reshape(x, flat) b = Transpose<perm=[0,2,1]>(a)
            back = Concat<axis=0>(lead, columns, rows) y = Reshape(b, back) }"""
    )
    rewritten(passes.Optimize(), model)
    assert ops(model) == {"Transpose": 1}


@pytest.mark.parametrize(
    ("nodes", "left"),
    [
        ("a = Mul(x, near) b = Mul(x, near) r = Add(a, b)", "Add Mul"),
        ("a = Elu<alpha=0.5>(x) b = Elu<alpha=2.0>(x) r = Add(a, b)", "Add Elu Elu"),
        (
            "n = Shape<end=1>(x) m = Shape<start=1, end=2>(x) a = Mul(n, m) b = Mul(m, n) "
            "s = Concat<axis=0>(a, b, a1) r = ConstantOfShape(s)",
            "Concat ConstantOfShape Mul Shape Shape",
        ),
    ],
)
def test_merge_duplicates(nodes, left):
    assert simplified(passes.MergeDuplicates(), nodes) == left


def test_equal_outputs_keep_their_names():
    model = parse(
        "(float[N] x) => (float[N] a, float[N] b, float[N] c) { a = Neg(x) b = Neg(x) c = Identity(x) }"
    )
    rewritten(passes.Optimize(), model)
    assert [value.name for value in model.graph.outputs] == ["a", "b", "c"]
    assert ops(model) == {"Neg": 1, "Identity": 2}


def test_a_body_of_calls_imports_the_standard_ops_when_it_needs_an_identity():
    model = parse(
        "(float[N] x) => (float[N] y, float[N] z) { y, z = local.Twice(x) }",
        "Once (a) => (b) { b = Neg(a) }",
        "Twice (a) => (b, c) { b = local.Once(a) c = local.Once(a) }",
    )
    del model.functions["local", "Twice", ""].opset_imports[""]
    rewritten(passes.MergeDuplicates(), model)
    assert ops(model)["Once"] == 1


def test_random_ops_are_not_merged_even_inside_a_function():
    model = parse(
        "(float[4] x) => (float[4] y) { a = local.Noise(x) b = local.Noise(x) "
        "c = Bernoulli(x) d = Bernoulli(x) y = Sum(a, b, c, d) }",
        "Noise (v) => (n) { n = RandomNormalLike(v) }",
    )
    passes.Optimize()(model)
    assert ops(model) == {"Noise": 2, "RandomNormalLike": 1, "Bernoulli": 2, "Sum": 1}


@pytest.mark.parametrize(("pinned", "inputs"), [(False, 1), (True, 2)])
def test_remove_dead_code(pinned, inputs):
    model = parse(
        "(float[4] x) => (float[4] y) { a = Add(x, w) b = Neg(a) c = Abs(x) y = local.First(x, c) }",
        "First (a, b) => (c) { c = Tanh(a) }",
        w=floats(4),
        unused=floats(4),
    )
    (function,) = model.functions.values()
    function.metadata_props.update({PINNED: "true"} if pinned else {})
    rewritten(passes.RemoveDeadCode(), model)
    assert (len(function.inputs), len(model.graph), len(model.graph.initializers)) == (inputs, inputs, 0)


@pytest.mark.parametrize(
    ("recorded", "left"),
    [("", 1), ("{s0: VR[0, int_oo]}", 0), ("{s0: VR[0, int_oo], s1: VR[0, int_oo]}", 1)],
)
def test_axes_of_one_name_are_equal_only_if_the_exporter_tied_them(recorded, left):
    model = parse("(float[seq] x, float[seq] z) => (float[?] y) { s = Shape(z) e = Expand(x, s) y = Neg(e) }")
    model.graph.metadata_props[RANGE_CONSTRAINTS] = recorded
    rewritten(passes.Optimize(), model)
    assert ops(model)["Expand"] == left


def test_sizes_that_depend_on_data_differ_from_call_to_call():
    model = parse(
        """(float[4] x, float[4] z) => (int64[2] y) { a = local.Find(x) b = local.Find(z)
            s = Shape(a) t = Shape(b) y = Sub(s, t) }""",
        "Find (v) => (i) { i = NonZero(v) }",
    )
    rewritten(passes.Optimize(), model, {"x": np.float32([0, 0, 1, 1]), "z": floats(4)})


def test_data_that_passes_through_int32_is_not_taken_for_a_size():
    model = parse("(int64[1] x) => (int64[1] y) { a = Cast<to=6>(x) b = Cast<to=7>(a) y = Sub(x, b) }")
    rewritten(passes.Optimize(), model, {"x": np.array([2**40 + 1])})


def test_infer_shapes_follows_sizes_through_arithmetic():
    model = parse(
        """(float[batch,past,4] x, float[1,seq,4] z, float[1,3,H,7] image) => (y, c) {
            b = Shape<end=1>(x) t = Concat<axis=0>(b, ones) e = Expand(z, t) j = Concat<axis=1>(x, e)
            y = Reshape(j, two) c = Conv<pads=[1,1,1,1], strides=[1,2]>(image, w) }""",
        two=np.array([2, -1]),
        ones=np.array([1, 1]),
        w=floats(5, 3, 3, 3),
    )
    passes.InferShapes()(model)
    assert [list(value.shape) for value in model.graph.outputs] == [
        [2, "2*batch*past + 2*batch*seq"],
        [1, 5, "H", 4],
    ]


STATISTICS = {"s": floats(4) + 2, "o": floats(4), "m": -floats(4), "v": floats(4) ** 2 + 1}


@pytest.mark.parametrize(
    ("shape", "call", "weight"),
    [
        ("N,6,5", "Conv(x, w)", (4, 6, 3)),
        ("N,6,5", "Conv<group=2>(x, w, o)", (4, 3, 3)),
        ("N,6,5", "ConvTranspose<group=2>(x, w, o)", (6, 2, 3)),
        ("N,6", "Gemm<alpha=2.0, beta=0.5>(x, w, o)", (6, 4)),
        ("N,6", "Gemm<transB=1>(x, w)", (4, 6)),
    ],
)
def test_batch_norm_is_fused_unless_exact(shape, call, weight):
    result = ",".join("?" * len(weight))
    graph = (
        f"(float[{shape}] x) => (float[{result}] y) {{ c = {call} y = BatchNormalization(c, s, o, m, v) }}"
    )
    model = parse(graph, w=floats(*weight), **STATISTICS)
    rewritten(passes.Optimize(exact=True), model, tolerance=0)
    assert ops(model)["BatchNormalization"] == 1
    rewritten(passes.Optimize(), model, tolerance=1e-5)
    assert len(model.graph) == 1


def test_a_convolution_whose_weight_is_shared_is_not_fused():
    graph = """(float[N,4,5] x) => (float[N,4,5] y) {
        c = Conv(x, w) n = BatchNormalization(c, s, o, m, v) y = Conv(n, w) }"""
    model = parse(graph, w=floats(4, 4, 1), **STATISTICS)
    rewritten(passes.FuseConvolutions(), model)
    assert ops(model)["BatchNormalization"] == 1


@pytest.mark.parametrize(
    ("pad", "left"), [("Pad(x, p)", 0), ('Pad<mode="edge">(x, p)', 1), ("Pad(x, p, k)", 1)]
)
def test_only_zero_padding_moves_into_a_convolution(pad, left):
    graph = f"(float[N,2,5] x) => (float[N,4,?] y) {{ a = {pad} y = Conv<pads=[1,0]>(a, w) }}"
    model = parse(graph, w=floats(4, 2, 3), p=np.array([0, 0, 1, 0, 0, 2]), k=np.float32(1))
    rewritten(passes.FuseConvolutions(), model, tolerance=1e-5)
    assert ops(model)["Pad"] == left


@pytest.mark.parametrize(("fill", "left"), [(0, 0), (1, 1)])
def test_a_made_up_bias_of_zeros_is_dropped(fill, left):
    graph = """(float[1,2,5] x, float[C,2,3] w) => (float[1,C,3] y) {
        s = Shape<end=1>(w) b = Expand(k, s) y = Conv(x, w, b) }"""
    model = parse(graph, k=np.float32(fill))
    rewritten(passes.FuseConvolutions(), model)
    assert ops(model)["Expand"] == left


def in_layers(model, nodes_per_layer):
    for index, node in enumerate(model.graph):
        set_scope(node, (Frame("", "net.Net"), Frame(f"layers.{index // nodes_per_layer}", "net.Block")))
    return model


@pytest.mark.parametrize("outline_first", [False, True])
def test_layers_still_share_a_body(outline_first):
    """The first layer scales by one, and only the later ones have a Transpose just before them."""
    layers = " ".join(
        f"a{i} = Transpose(h{i}) b{i} = Mul(a{i}, k{i}) t{i} = Transpose(w{i}) c{i} = MatMul(t{i}, b{i}) "
        f"h{i + 1} = Transpose(c{i})"
        for i in range(3)
    )
    weights = {f"w{i}": floats(4, 4) + i for i in range(3)} | {
        f"k{i}": np.float32(1 / (i + 1)) for i in range(3)
    }
    model = in_layers(parse(f"(float[N,4] h0) => (float[N,4] h3) {{ {layers} }}", **weights), 5)
    if outline_first:
        passes.ToFunctions("Block")(model)
    rewritten(passes.Optimize(), model)
    if not outline_first:
        passes.ToFunctions("Block")(model)
    assert ops(model) == {"Block": 3, "Transpose": 2, "Mul": 1, "MatMul": 1}


def test_a_new_node_has_the_scope_of_the_one_it_replaces():
    graph = "(float[N,6,5] x) => (float[N,4,3] y) { c = Conv(x, w) y = BatchNormalization(c, s, o, m, v) }"
    model = passes.Optimize()(in_layers(parse(graph, w=floats(4, 6, 3), **STATISTICS), 1)).model
    assert [scope_of(node)[-1].path for node in model.graph] == ["layers.0"]


def test_a_failure_names_the_step_and_the_node_and_changes_nothing(monkeypatch):
    def fail_at_tanh(self, rewriter, node):
        return node.op_type == "Tanh" and 1 / 0

    monkeypatch.setattr(Chains, "rewrite", fail_at_tanh)
    model = parse(
        """(float[4] x) => (float[4] z, float[4] y) { k = Constant<value=float[4] {1, 2, 3, 4}>() n = Neg(w)
            a = Sum(x, n, k) z = Identity(a) [last] y = Tanh(z) }""",
        w=floats(4),
    )
    before = as_bytes(model)
    with pytest.raises(PassError, match="step fuse-chains failed at Tanh 'last'"):
        passes.Optimize()(model)
    assert as_bytes(model) == before


def test_a_long_chain_does_not_recurse():
    value = ir.val("x", ir.DataType.FLOAT, ["N"])
    graph = ir.Graph([value], [], nodes=[], opset_imports={"": 21})
    for _ in range(5001):
        graph.append(ir.node("Neg", [value]))
        (value,) = graph[-1].outputs
    graph.outputs.append(value)
    assert ops(passes.Optimize()(ir.Model(graph, ir_version=10)).model) == {"Neg": 1}


def test_a_body_that_chunks_its_input_is_split_also_when_its_calls_follow_each_other():
    body = """F (x) => (y) { n = Constant<value_int=3>() i = Constant<value_int=0>()
        j = Constant<value_int=-1>()
        s = SplitToSequence<axis=-1>(x, n) a = SequenceAt(s, i) b = SequenceAt(s, j)
        y = Concat<axis=1>(b, a) }"""
    model = parse("(float[N,5] x) => (float[N,5] y) { h = local.F(x) y = local.F(h) }", body)
    rewritten(passes.Optimize(), model)
    assert ops(model) == {"F": 2, "Split": 1, "Concat": 1}


@pytest.mark.parametrize(
    ("node", "left"),
    [
        ("y, i = MaxPool<kernel_shape=[1]>(x)", 1),
        ("y, m, d = LayerNormalization(x, w)", 1),
        ("h, m, d = LayerNormalization(x, w) y = Add(h, m)", 2),
        ("h, m, d = LayerNormalization(x, w) y = Add(h, d)", 3),
        ("h, m = Dropout(x) n = Not(m) y = Neg(h)", 1),
        ("h, rest = Split<axis=-1, num_outputs=2>(x) y = Concat<axis=-1>(h, h)", 2),
    ],
)
def test_optional_outputs_that_nothing_reads_are_dropped(node, left):
    model = parse(f"(float[1,2,4] x) => (float[1,2,4] y) {{ {node} }}", w=floats(4))
    rewritten(passes.RemoveDeadCode(), model)
    assert len(model.graph[0].outputs) == left


@pytest.mark.parametrize("step", ["optimize", "remove-no-ops"])
def test_a_slice_of_opset_10_does_not_take_the_name_of_the_axis_that_it_cuts(step):
    nodes = "r = Reshape(x, m) s = Slice(r, a, b) t = ReduceMax(s) u = Mul(r, t) y = Abs(u)"
    sizes = {"a": np.int64([1]), "b": np.int64([3]), "m": np.int64([-1])}
    model = parse(f"(float[n] x) => (float[k] y) {{ {nodes} }}", opset=10, **sizes)
    apply_exactly(Pipeline(step), model, {"x": floats(5)})
    assert "Reshape" not in ops(model)
