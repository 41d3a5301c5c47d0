import json
import random

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import onnxpass
from onnxpass import passes
from onnxpass.graph.walking import sorted_nodes
from onnxpass.inspection.diff import weights
from onnxpass.inspection.diff.equal_axes import axis_classes
from onnxpass.inspection.diff.steps import Expansion, Numbers
from tests.measure.building import change_weight, model, unary
from tests.support import LLAMA, results

BODY = "a = MatMul(x, wa) b = LeakyRelu<alpha=0.5>(a) c = MatMul(b, wb) d = Mul(c, half) y = Sub(d, a)"
SCOPES = {"a": "up", "b": "act", "c": "down", "d": "down", "y": "mix", "n": "act"}
ARRAYS = {"wa": (4, 4), "wb": (4, 4), "half": np.float32(0.5)}


def listed(first, second):
    return [(c.module, c.kind, c.first, c.second) for c in onnxpass.diff(first, second).changes]


@pytest.fixture(scope="module")
def llama():
    return onnxpass.load(LLAMA)


@pytest.mark.parametrize("scopes", [SCOPES, None])
@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("alpha=0.5", "alpha=0.25", ("act", "attribute", "0.5", "0.25")),
        ("<alpha=0.5>", "", ("act", "attribute", "0.5", "0.0099999998")),
        ("LeakyRelu<alpha=0.5>", "Tanh", ("act", "ops", "LeakyRelu", "Tanh")),
        ("c = MatMul(b,", "n = Neg(b) c = MatMul(n,", ("act", "ops", None, "Neg")),
        ("MatMul(b,", "MatMul(a,", ("act", "ops", "LeakyRelu", None)),
        ("Sub(d, a)", "Sub(d, x)", ("mix", "wiring", "MatMul in up", "input x")),
    ],
)
def test_one_edit_is_one_change(old, new, expected, scopes):
    (change,) = listed(*(unary(body, scopes=scopes, **ARRAYS) for body in (BODY, BODY.replace(old, new))))
    assert change == expected if scopes else change[1::2] == expected[1::2]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("y = Sub(d, a)", "e = Identity(d) y = Sub(e, a)"),
        ("y = Sub(d, a)", "e = MatMul(x, wa) y = Sub(d, e)"),
        ("y = Sub(d, a)", "unused = Sin(d) y = Sub(d, a)"),
        ("d = Mul(c, half)", "k = Constant<value_float=0.5>() d = Mul(c, k)"),
    ],
)
def test_another_spelling_is_no_change(old, new):
    assert not onnxpass.diff(unary(BODY, **ARRAYS), unary(BODY.replace(old, new), **ARRAYS))


def test_a_default_that_is_written_out_is_no_change():
    assert not onnxpass.diff(unary("y = Softmax(x)"), unary("y = Softmax<axis=-1>(x)"))


def test_two_draws_are_not_one():
    twice = "a = RandomNormalLike(x) b = RandomNormalLike(x) y = Sub(a, b)"
    assert not onnxpass.diff(unary(twice), unary(twice))
    assert onnxpass.diff(unary(twice), unary(twice.replace("Sub(a, b)", "Sub(a, a)")))


def test_a_change_inside_a_branch_is_found():
    body = "y = If(flag) <then_branch = t () => (p) { p = Neg(x) }, else_branch = e () => (q) { q = %s(x) }>"
    first, second = (unary(body % op, scopes={"y": "gate"}, flag=np.array(True)) for op in ("Sin", "Cos"))
    assert listed(first, second) == [("gate", "ops", "Sin", "Cos")]


def test_the_interface_and_the_opset():
    first = model("(float[n] x, float[n] z) => (float[n] y, float[n] v)", "y = Neg(x) v = Neg(z)")
    signature = "(float[2] x, float[m] renamed) => (float[m] v, float[m] y)"
    second = model(signature, "y = Neg(x) v = Neg(renamed)", opset=20)
    assert [change[1:] for change in listed(first, second)] == [
        ("input", "float[n]", "float[2]"),
        ("input", "z", "renamed"),
        ("output", "y", "v"),
        ("opset", "21", "20"),
    ]


def test_names_order_metadata_and_storage_are_no_change(llama, tmp_path):
    proto = onnx.load(LLAMA)
    kept = {port.name for port in (*proto.graph.input, *proto.graph.output)}
    del proto.graph.value_info[:]
    for node in proto.graph.node:
        node.ClearField("name")
        node.ClearField("metadata_props")
        for names in (node.input, node.output):
            names[:] = [name if name in kept or not name else f"_{name[::-1]}" for name in names]
    for tensor in proto.graph.initializer:
        tensor.name = f"_{tensor.name[::-1]}"
    other = ir.from_proto(proto)
    other.graph.extend(
        sorted_nodes(other.graph, random.Random(0).sample(list(other.graph), len(other.graph)))
    )
    onnxpass.save(other, tmp_path / "m.onnx", external_data=True, dedupe_weights=True)
    assert not onnxpass.diff(llama, tmp_path / "m.onnx")


def test_a_rolled_model_differs_only_in_the_layer_that_was_changed(llama, tmp_path):
    rolled = onnxpass.load(LLAMA)
    passes.Roll()(rolled)
    onnxpass.save(rolled, tmp_path / "m.onnx", external_data=True)
    assert not onnxpass.diff(tmp_path / "m.onnx", llama)
    changed = onnxpass.load(LLAMA)
    (product,) = (m for m in onnxpass.module_tree(changed).walk() if m.path == "model.layers.2.mlp.up_proj")
    change_weight(product.weights[0], lambda array: array * 1.25)
    (change,) = onnxpass.diff(tmp_path / "m.onnx", changed).changes
    assert (change.module, change.distance) == (product.path, pytest.approx(0.25))


def test_rolling_may_let_layers_share_a_size_that_must_be_equal():
    def sized(source):
        body = f"s = Shape({source}) c = Concat<axis=1>(x, z) t = Add(x, c) y = Reshape(t, s)"
        return model("(float[n, 1] x, float[m, 1] z) => (float[?, ?] y)", body)

    first, second = sized("x"), sized("z")
    numbers = Numbers()
    old, new = (Expansion(each, first, numbers, axis_classes(first)) for each in (first, second))
    assert old.steps[-1].number == new.steps[-1].number
    assert onnxpass.diff(first, second)


def chain(layers, seed=0):
    body = " ".join(
        f"p{i} = MatMul(h{k}, w{i}x) r{i} = Relu(p{i}) h{k + 1} = Add(r{i}, h{k})"
        for k, i in enumerate(layers)
    )
    arrays = {
        f"w{i}x": np.random.default_rng([seed, i]).normal(size=(40, 40)).astype(np.float32) for i in layers
    }
    return model("(float[2, 40] h0) => (float[2, 40] y)", f"{body} y = Tanh(h{len(layers)})", **arrays)


def test_files_without_scopes_are_aligned_by_structure():
    dropped = listed(chain(range(6)), chain([0, 1, 2, 4, 5]))
    assert [change[1:] for change in dropped] == [
        ("ops", "Add, MatMul, Relu", None),
        ("weight", "float[40, 40]", None),
    ]
    retrained = onnxpass.diff(chain(range(6)), chain(range(6), seed=1)).changes
    assert [change.name for change in retrained] == [f"w{i}x" for i in range(6)]
    assert len({change.module for change in retrained}) == 6


@pytest.mark.parametrize("seed", range(12))
def test_a_random_rewiring_is_one_change_at_its_node(seed):
    draw = random.Random(seed)
    ops = ["Add", "Sub", "Mul", "Max"]
    nodes = [[draw.choice(ops), i, draw.randrange(i + 1)] for i in range(12)]

    def build():
        body = " ".join(f"v{i + 1} = {op}(v{a}, v{b})" for i, (op, a, b) in enumerate(nodes))
        return unary(f"v0 = Sin(x) {body} y = Neg(v12)")

    first = build()
    at = draw.randrange(2, 12)
    nodes[at][2] = (nodes[at][2] + 1) % (at + 1)
    changes = onnxpass.diff(first, build()).changes
    assert len(changes) == 1 and changes[0].name == f"v{at + 1}"


@pytest.mark.parametrize("position", [0, 270_000, -1])
@pytest.mark.parametrize("external", [False, True])
def test_one_element_of_a_large_weight(position, external, tmp_path):
    array = np.random.default_rng(0).normal(size=(4, 70_000)).astype(np.float32)
    other = array.copy()
    other.flat[position] += 2
    for name, w in (("a", array), ("b", other)):
        made = unary("y = MatMul(x, w)", "(float[n, 4] x) => (float[n, 70000] y)", w=w)
        onnxpass.save(made, tmp_path / name, external_data=external)
    (change,) = onnxpass.diff(tmp_path / "a", tmp_path / "b").changes
    assert change.max_abs_difference == pytest.approx(2, 1e-5)
    assert change.distance == pytest.approx(2 / np.linalg.norm(array), 1e-3)


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ([-np.inf, np.nan, 4], [-np.inf, np.nan, 5], (0.25, 1)),
        ([1, 1], [1, np.nan], (np.inf, np.inf)),
        ([0, 0], [0, 3], (np.inf, 3)),
        ([1e30, 0], [2e30, 0], (1, 1e30)),
    ],
)
def test_the_distance_of_unusual_numbers(first, second, expected):
    assert weights.distance(*(ir.tensor(np.float32(each)) for each in (first, second))) == pytest.approx(
        expected
    )


@pytest.mark.parametrize("kind", ["int8", "int4"])
def test_a_quantized_weight_is_as_far_as_onnxruntime_computes_it(kind):
    array = np.random.default_rng(0).normal(size=(64, 96)).astype(np.float32)
    first, second = (unary("y = MatMul(x, w)", "(float[n, 64] x) => (float[n, 96] y)", w=array) for _ in "ab")
    passes.Quantize(kind)(second)
    (decoded,) = results(second, {"x": np.eye(64, dtype=np.float32)})
    (change,) = (change for change in onnxpass.diff(first, second).changes if change.kind == "weight")
    assert change.second == f"{kind}[64, 96]"
    assert change.distance == pytest.approx(np.linalg.norm(decoded - array) / np.linalg.norm(array), 1e-3)


def test_the_command_prints_a_shared_change_once(command):
    changed = onnxpass.load(LLAMA)
    for node in changed.graph:
        if node.op_type == "Softmax":
            node.attributes["axis"] = ir.AttrInt64("axis", 2)
    onnxpass.save(changed, "m.onnx")
    status, out, _ = command("diff", LLAMA, "m.onnx")
    (row,) = (line.split() for line in out.splitlines() if "Softmax" in line)
    assert (status, row) == (1, ["model.layers.0-3.self_attn", "attribute", "Softmax.axis", "-1", "2"])
    modules = [
        change["module"] for change in json.loads(command("diff", LLAMA, "m.onnx", "--json").out)["changes"]
    ]
    assert modules == [f"model.layers.{i}.self_attn" for i in range(4)]
    assert command("diff", "m.onnx", "m.onnx").status == 0
    assert command("diff", "m.onnx", "absent.onnx").status == 2


def test_weights_that_start_alike_are_told_apart():
    contents = weights.Contents()
    ends = [*range(7), *range(7)]
    keys = [contents.key(ir.tensor(np.float32([0] * 5000 + [end]))) for end in ends]
    assert keys[:7] == keys[7:] and len(set(keys)) == 7


def test_a_rolled_model_that_reads_another_axis_differs():
    def sized(axis):
        made = onnxpass.load(LLAMA)
        made.graph.inputs.append(ir.val("extra", ir.DataType.FLOAT, ["rows", "columns"]))
        size = ir.val("size", ir.DataType.INT64, [1])
        attributes = {"start": axis, "end": axis + 1}
        made.graph.append(ir.node("Shape", made.graph.inputs[-1:], attributes, outputs=[size]))
        made.graph.outputs.append(size)
        return made

    rolled = sized(0)
    assert passes.Roll()(rolled).modified
    assert not onnxpass.diff(rolled, sized(0))
    assert listed(rolled, sized(1)) == [("", "attribute", "extra[0]", "extra[1]")]


def test_a_graph_in_memory_need_not_be_sorted():
    first, second = (unary(f"a = {op}(x) y = Neg(a)") for op in ("Sin", "Cos"))
    for each in (first, second):
        each.graph.append(each.graph[0])
    assert listed(first, second) == [("", "ops", "Sin", "Cos")]


def test_a_float_attribute_equals_what_a_file_keeps_of_it():
    made = unary("y = LeakyRelu(x)")
    made.graph[0].attributes["alpha"] = ir.AttrFloat32("alpha", 0.1)
    assert not onnxpass.diff(made, ir.from_proto(ir.to_proto(made)))


def test_inputs_with_equal_defaults_are_not_one():
    signature = "(float[4] p, float[4] q) => (float[4] y)"
    ones = np.ones(4, np.float32)
    first, second = (model(signature, f"y = Sub({pair})", p=ones, q=ones) for pair in ("p, q", "q, p"))
    assert onnxpass.diff(first, second) and not onnxpass.diff(first, first.clone())


@pytest.mark.parametrize(("opset", "expected"), [(13, []), (11, [("", "opset", "21", "11, 21")])])
def test_the_opset_of_a_function_counts_where_it_changes_an_op(opset, expected):
    function = f'<domain: "local", opset_import: ["": {opset}]> F(p) => (q) {{ q = Softmax<axis=0>(p) }}'
    shared = unary("a = Neg(x) y = local.F(a)", functions=function)
    assert listed(unary("a = Neg(x) y = Softmax<axis=0>(a)"), shared) == expected


def test_the_domain_of_an_unneeded_node_is_no_change():
    assert not onnxpass.diff(unary("y = Neg(x)"), unary("unused = local.Other(x) y = Neg(x)"))


def test_weights_of_a_replaced_file_are_compared_whole(tmp_path):
    def tied(start):
        return unary("y = Add(wa, wb)", **{name: np.arange(start, 70_000.0) for name in ("wa", "wb")})

    onnxpass.save(tied(0), tmp_path / "m.onnx", external_data=True)
    loaded = onnxpass.load(tmp_path / "m.onnx")
    onnxpass.save(tied(1), tmp_path / "m.onnx", external_data=True)
    assert not onnxpass.diff(loaded, tied(0))
