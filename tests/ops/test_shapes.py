"""Inferred types, shapes and elements against what onnxruntime computes. An error in a rule is a failure."""

import contextlib
import math

import numpy as np
import onnx_ir as ir
import pytest

import onnxpass
from onnxpass.graph.axes import RANGE_CONSTRAINTS
from onnxpass.graph.inference import RULES, infer_model
from onnxpass.ops.evaluation.kernels import KERNELS
from onnxpass.ops.evaluation.kernels.kernel import ANY, BOOL, FLOATS, INDICES
from onnxpass.ops.shapes.dims import symbols_in
from onnxpass.ops.shapes.onnx_inference import RANKS_BELIEVED, SIZES_BELIEVED
from onnxpass.passes import Optimize
from tests.ops.drawing import REJECTED, ROUNDS, Draw, T, opsets_of, types_in
from tests.ops.samples import SAMPLES
from tests.passes.optimizing import as_bytes, parse, session
from tests.passes.random_graphs import SIZES, feeds_for, random_model
from tests.support import LLAMA, RAW_LLAMA, needs

OPS = sorted(RULES.keys() | SIZES_BELIEVED | RANKS_BELIEVED)
TYPES = (T.FLOAT, T.FLOAT, T.FLOAT16, T.INT64, T.INT32, T.UINT8, T.BOOL)
# Values that no kernel allows, but that a shape rule has to meet.
MORE_CHOICES = {
    "auto_pad": ("NOTSET", "NOTSET", "SAME_LOWER", "SAME_UPPER", "VALID"),
    "keep_aspect_ratio_policy": ("stretch", "not_larger"),
}


class Run:
    """The numbers that the symbols stand for in one run. Each is solved for where it first appears."""

    def __init__(self):
        self.numbers = {}

    def value_of(self, dim):
        terms = [((), dim)] if isinstance(dim, int) else dim.terms
        return sum(factor * math.prod(map(self.numbers.get, symbols)) for symbols, factor in terms)

    def agrees(self, dim, actual):
        new = [symbol for symbol in symbols_in(dim) if symbol not in self.numbers]
        if len(new) != 1:
            return bool(new) or self.value_of(dim) == actual
        self.numbers[new[0]] = 0
        base = self.value_of(dim)
        self.numbers[new[0]] = 1
        if (slope := self.value_of(dim) - base) == 0:
            del self.numbers[new[0]]
            return base == actual
        self.numbers[new[0]], rest = divmod(actual - base, slope)
        return not rest and (new[0].signed or self.numbers[new[0]] >= 0)

    def holds(self, fact, array):
        pairs = [
            (fact.shape, array.shape),
            (fact.items, array.ravel().tolist() if fact.items is not None else ()),
        ]
        return fact.dtype in (None, T.from_numpy(array.dtype)) and all(
            dims is None or (len(dims) == len(actual) and all(map(self.agrees, dims, actual)))
            for dims, actual in pairs
        )


def check_values(model, all_feeds, context=""):
    """Returns the facts of the main graph's values, if the model runs on any of the feeds."""
    inference, graph = infer_model(model), model.graph
    inner = [value for node in graph if node.op_type != "SplitToSequence" for value in node.outputs]
    graph.outputs.clear()
    graph.outputs.extend(inner)
    for value in inner:
        value.type = value.shape = None
    facts = None
    with contextlib.suppress(*REJECTED):
        runner = session(as_bytes(model))
        for feeds in all_feeds:
            with contextlib.suppress(*REJECTED):
                arrays, run = [*(feeds[v.name] for v in graph.inputs), *runner.run(None, feeds)], Run()
                for value, array in zip((*graph.inputs, *inner), arrays, strict=True):
                    fact = inference.fact(value)
                    assert run.holds(fact, array), f"{value.name}: {fact[:3]}, but {array.shape}; {context}"
                facts = list(map(inference.fact, inner))
    return facts


def drawn(op_type, seed):
    opsets, kernel = opsets_of(op_type), KERNELS.get(op_type)
    opset = opsets[seed % len(opsets)]
    has_operands = not op_type.startswith("Random") or op_type.endswith("Like")
    allowed = types_in(op_type, opset, kernel.data if kernel else 0) if has_operands else TYPES
    types = [dtype for dtype in TYPES if dtype in allowed]
    choices = {name: v for name, v in (kernel.attributes if kernel else {}).items() if v is not ANY}
    options = {"other_types": FLOATS | INDICES | BOOL, "choices": choices | MORE_CHOICES, "edges": False}
    draw = Draw(op_type, opset, types[seed // len(opsets) % len(types)], seed, **options)
    return draw, SAMPLES[op_type](draw)


def with_open_sizes(draw, operands):
    """The first operand is an input, and so are some others. Some of their sizes are only named."""
    fed = [i for i, array in enumerate(operands) if array is not None and draw.chance(0.3 if i else 0.8)]
    model, share = draw.model(operands, fed), draw.choice([0, 0.5, 1])
    for value in model.graph.inputs:
        sizes = enumerate(value.shape)
        value.shape = ir.Shape([f"{value.name}_{axis}" if draw.chance(share) else n for axis, n in sizes])
    return model, {f"in{index}": np.array(operands[index]) for index in fed}


@pytest.mark.parametrize("op_type", OPS)
@needs("onnxruntime", "1.32")
def test_what_is_inferred_of_one_node_holds(op_type):
    if not opsets_of(op_type):
        pytest.skip("newer than the installed onnx or onnxruntime")
    shaped = 0
    for seed in range(max(20, 3 * len(opsets_of(op_type))) * ROUNDS):
        draw, operands = drawn(op_type, seed)
        if op_type in ("Div", "Mod"):
            operands[1] = abs(operands[1]) + operands[1].dtype.type(1)
        model, feeds = with_open_sizes(draw, operands)
        facts = check_values(model, [feeds], draw.describe(operands))
        shaped += bool(facts) and facts[0].shape is not None
    assert shaped >= 3, "hardly any draw both ran and got a shape"


@pytest.mark.parametrize("seed", range(60 * ROUNDS))
@needs("onnxruntime", "1.32")
def test_what_is_inferred_in_a_random_graph_holds(seed):
    if not check_values(ir.from_proto(random_model(seed, form="flat")), map(feeds_for, SIZES)):
        pytest.skip("onnxruntime runs this graph at no size")


@pytest.mark.parametrize("path", [LLAMA, RAW_LLAMA], ids=["optimized", "raw"])
def test_what_is_inferred_in_an_export_holds(path):
    shapes = [(2, 7), (1, 1), (1, 5), (3, 1), (0, 3), (2, 0), (0, 0)]
    feeds = [dict.fromkeys(("input_ids", "attention_mask"), np.ones(shape, np.int64)) for shape in shapes]
    facts = check_values(onnxpass.load(path), feeds)
    assert all(fact.dtype is not None and fact.shape is not None for fact in facts)


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        ("y = Attention(heads, heads, heads)", "FLOAT[b,2,s,4]"),
        ("y = Attention<q_num_heads=2, kv_num_heads=2>(x, x, x)", "FLOAT[b,s,8]"),
        ("a, y, v = Attention(heads, heads, heads, , past, past)", "FLOAT[b,2,p + s,4]"),
        ("y = RMSNormalization(x, scale)", "FLOAT[b,s,8]"),
        ("y = RotaryEmbedding(heads, angles, angles)", "FLOAT[b,2,s,4]"),
        ("n, y, d = LayerNormalization(x, scale)", "FLOAT[b,s,1]"),
        ("y = Gelu(x)", "FLOAT[b,s,8]"),
        ("y = QuantizeLinear(x, step)", "UINT8[b,s,8]"),
        ("q = QuantizeLinear(x, step) y = DequantizeLinear(q, step)", "FLOAT[b,s,8]"),
        ("q, k, z = DynamicQuantizeLinear(x) y = MatMulInteger(q, bytes, z)", "INT32[b,s,3]"),
        ('y = Einsum<equation="bhsd,bhtd->bhst">(heads, past)', "FLOAT[b,2,s,p]"),
        ("i = Cast<to=7>(angles) y = GatherND(past, i)", "FLOAT[b,s,p,4]"),
        ("i = Cast<to=7>(angles) y = GatherElements<axis=2>(x, i)", "FLOAT[b,s,2]"),
        ("v, y = TopK(x, three)", "INT64[b,s,3]"),
        ("y = ConvTranspose<strides=[2,2], pads=[1,1,1,1]>(heads, filters)", "FLOAT[b,5,2*s,8]"),
    ],
)
def test_symbolic_sizes_flow(call, expected):
    weights = {"scale": np.ones(8, "f"), "step": np.float32(1), "bytes": np.ones((8, 3), np.uint8)}
    model = parse(
        "(float[b,s,8] x, float[b,2,s,4] heads, float[b,2,p,4] past, float[b,s,2] angles) "
        f"=> (y) {{ {call} }}",
        opset=23,
        three=np.int64([3]),
        filters=np.ones((2, 5, 4, 4), "f"),
        **weights,
    )
    model.graph.metadata_props[RANGE_CONSTRAINTS] = "{s0: a, s1: b, s2: c}"
    (result,) = onnxpass.passes.InferShapes()(model).model.graph.outputs
    assert f"{result.dtype}{result.shape}" == expected


def spoil(draw, operands):
    """One mistake in the node: an operand or attribute that is missing, left over or of another kind."""
    names, junk = sorted(draw.schema.attributes), [draw.between(-3, 4) for _ in range(draw.between(0, 5))]
    way, index = draw.between(0, 7), draw.between(0, max(len(operands) - 1, 0))
    if way == 0:
        operands[index : index + 1] = draw.choice([[], [None], [np.int64(junk)] * 2])
    elif way <= 2:
        operands[index : index + 1] = [draw.tensor(draw.shape(), draw.choice([*TYPES, draw.dtype]))]
    elif way == 3:
        operands[index : index + 1] = [np.array(draw.choice([junk, [junk], 2**63 - 1, -1, 0]), np.int64)]
    elif way == 4:
        draw.outputs = draw.between(0, 3)
    elif names:
        name = draw.choice(names)
        by_kind = {
            "INT": draw.choice([-9, -1, 0, 7, 99]),
            "INTS": ir.AttrInt64s(name, junk),
            "FLOAT": math.nan,
        }
        fitting = by_kind.get(draw.schema.attributes[name].type.name, "ab.,->c")
        draw.attributes[name] = draw.choice([fitting, fitting, fitting, None, 1.5, "text"])


@pytest.mark.parametrize("op_type", sorted(SAMPLES))
def test_a_malformed_node_is_no_error(op_type):
    for seed in range(12 * ROUNDS if opsets_of(op_type) else 0):
        draw, operands = drawn(op_type, seed)
        spoil(draw, operands)
        model = with_open_sizes(draw, operands)[0] if draw.chance() else draw.model(operands)
        try:
            Optimize()(model)
        except onnxpass.PassError as error:
            pytest.fail(f"{error}: {draw.describe(operands)}")
        assert len(model.graph.outputs) == draw.outputs
