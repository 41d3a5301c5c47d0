"""A part of a random graph, fed with what the whole computes, gives what the whole gives, or is refused."""

import contextlib
import random

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from onnxpass import InputError
from onnxpass.graph.scopes import Frame, set_scope
from onnxpass.graph.walking import all_nodes, sorted_nodes, values_of
from onnxpass.modules.tree import ModuleIndex
from onnxpass.passes import InlineFunctions, ToFunctions
from onnxpass.passes.extract import extract, extract_between
from tests.ops.drawing import REJECTED, ROUNDS
from tests.outlining.test_random_graphs import random_model as layered_model
from tests.passes.optimizing import as_bytes, assert_same, floats, session
from tests.passes.random_graphs import SIZES, Builder, feeds_for
from tests.passes.test_optimize_random import is_valid
from tests.support import needs

pytestmark = needs("onnxruntime", "1.32")  # 1.23 crashes on some of these graphs.
SEEDS = range(30 * ROUNDS)
REFUSALS = ("is not computed from", "both --from and --to", "no output is computed", "draw other random")


def drawn_model(seed):
    """Shape arithmetic and data movement, now and then with noise, and with stored weights."""
    builder = Builder(seed)
    builder.grow(6)
    if builder.random.random() < 0.25:
        noise = builder.add("RandomUniformLike", value := builder.pick()) if builder.opset < 22 else None
        builder.data += [noise, builder.add("Add", value, noise)] if noise else []
    builder.grow(8)
    model = ir.from_proto(proto := builder.model())
    for node in [node for node in model.graph if node.op_type == "Constant"]:
        if builder.random.random() < 0.5 and not node.outputs[0].is_graph_output():
            weight = ir.Value(name=node.outputs[0].name, const_value=node.attributes["value"].value)
            node.outputs[0].replace_all_uses_with(weight)
            model.graph.remove(node, safe=True)
            model.graph.register_initializer(weight)
    return model if is_valid(proto) else None


def opened(model, replaced=()):
    """A session that gives every value of the inlined model, and takes those that are `replaced`."""
    graph = InlineFunctions()(model.clone()).model.graph
    proto = ir.to_proto(ir.Model(graph, ir_version=model.ir_version))
    names = [value.name for value in values_of(graph)]
    del proto.graph.value_info[:], proto.graph.output[:]
    proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    for value in replaced:
        for node in proto.graph.node:
            node.output[:] = [f"{name}_unread" if name == value.name else name for name in node.output]
        proto.graph.input.append(ir.to_proto(ir.Value(name=value.name, type=value.type)))
    runner = session(proto.SerializeToString())
    return lambda feeds: dict(zip(names, runner.run(None, feeds), strict=True))


def runs_of(model, all_feeds):
    found = []
    with contextlib.suppress(*REJECTED):
        whole = opened(model)
        for feeds in all_feeds:
            with contextlib.suppress(*REJECTED):
                found.append(whole(feeds))
    return found


def require_equal(part, runs):
    data = as_bytes(part)
    edge = (*part.graph.inputs, *part.graph.outputs)
    if not any(isinstance(value.type, ir.TensorType) and value.shape is None for value in edge):
        onnx.checker.check_model(data, full_check=True)  # The command warns of an unknown rank.
    runner = session(data)
    for values in runs if not draws(part) else ():
        found = runner.run(None, {value.name: values[value.name] for value in part.graph.inputs})
        for value, result in zip(part.graph.outputs, found, strict=True):
            expected = values[value.name]
            assert_same(*(x if isinstance(x, list) else [x] for x in (result, expected)), 1e-5)


def draws(model):
    return {node.outputs[0].name for node in all_nodes(model) if node.op_type.startswith("Random")}


def require_the_cut_is_read(model, part, cut, values):
    """With other numbers at the cut, the part still gives what the whole would."""
    if cut.producer() is None or getattr(values[cut.name], "dtype", None) != np.float32 or draws(model):
        return
    feeds = {name: values[name] for name in "xy"} | {cut.name: np.asarray(values[cut.name] * 2)}
    with contextlib.suppress(*REJECTED):
        values = opened(model, [ir.val(cut.name, ir.DataType.FLOAT)])(feeds)
        require_equal(part, [values])


@pytest.mark.parametrize("seed", SEEDS)
def test_a_cut_at_any_tensors(seed):
    chance, model = random.Random(seed), drawn_model(seed)
    if model is None or not (runs := runs_of(model, map(feeds_for, SIZES))):
        pytest.skip("onnxruntime runs this graph at no size, or the checker rejects it")
    before, flat = as_bytes(model), InlineFunctions()(model.clone()).model
    own = {value.name for value in values_of(model.graph)}
    for _ in range(4):
        ends = chance.sample(values_of(flat.graph), chance.randint(0, 2))
        cone = sorted_nodes(flat.graph, filter(None, (v.producer() for v in ends or flat.graph.outputs)))
        pool = sorted({value.name: value for node in cone for value in node.inputs if value}.items())
        starts = [value for _, value in chance.sample(pool, min(len(pool), chance.randint(not ends, 2)))]
        names = [[value.name for value in side] for side in (starts, ends)]
        try:
            part = extract_between(model, *names).model
        except InputError as error:
            assert any(words in str(error) for words in REFUSALS), names
            continue
        assert [value.name for value in part.graph.inputs][: len(starts)] == names[0]
        assert not ends or [value.name for value in part.graph.outputs] == names[1]
        require_equal(part, runs)
        if not own >= {*names[0], *names[1]} or not model.functions:
            earlier = sorted_nodes(flat.graph, filter(None, (value.producer() for value in starts)))
            assert not draws(part) & {node.outputs[0].name for node in earlier}, "noise is drawn twice"
        if len(starts) == 1:
            require_the_cut_is_read(model, part, starts[0], runs[0])
    assert as_bytes(model) == before


@pytest.mark.parametrize("seed", SEEDS)
def test_any_modules(seed):
    if seed % 2:
        model, chance = layered_model(seed)
        all_feeds = [{"x": floats(rows, 2)} for rows in (1, 3)]
        with contextlib.suppress(InputError):  # No module of the class is left.
            ToFunctions(chance.choice(["Outer", "Middle", "Inner", "Missing"]))(model)
    else:
        model, chance, all_feeds = drawn_model(seed), random.Random(seed), map(feeds_for, SIZES)
        for index, node in enumerate(model.graph if model else ()):
            layer = chance.randrange(4) if chance.random() < 0.1 else 4 * index // len(model.graph)
            set_scope(node, (Frame("", "Net"), Frame(f"layers.{layer}", "Layer")))
    if model is None or not (runs := runs_of(model, all_feeds)):
        pytest.skip("onnxruntime runs this graph at no size, or the checker rejects it")
    paths = [module.path for module in ModuleIndex(model).root.walk()][1:]
    for _ in range(3):
        try:
            part = extract(model, chance.sample(paths, min(len(paths), chance.randint(1, 2)))).model
        except InputError as error:
            assert "uses no result" in str(error)
        else:
            require_equal(part, runs)
