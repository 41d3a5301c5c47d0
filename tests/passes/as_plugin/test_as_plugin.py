import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
from torch import nn, randn

import onnxpass
from onnxpass.graph.walking import is_pinned
from onnxpass.passes import AsPlugin
from tests.exporter.support import (
    Net,
    assert_agrees,
    attributes,
    calls,
    export,
    function_names,
    producers,
    shapes,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

BODILESS = "as-plugin{select=Core,namespace=serve,version=2,keep_body=false}"


class Core(nn.Module):
    params: str

    def __init__(self, params="", body=lambda q, k: q.transpose(0, 1).sin() + k):
        super().__init__()
        self.params, self.body = params, body

    def forward(self, q, k):
        return self.body(q, k)


class Layer(nn.Module):
    def __init__(self, core):
        super().__init__()
        self.core = core

    def forward(self, x):
        return self.core(x.cos().transpose(0, 1), x.exp()).relu()


def layers(*cores):
    return nn.Sequential(*map(Layer, cores or (Core("a"), Core("b")))).eval()


def test_calls_are_marked_and_the_body_still_runs():
    module = layers()
    program = onnxpass.export(module, (randn(3, 3),), passes="as-plugin{select=Core=Fused,namespace=serve}")
    proto = program.model_proto
    onnx.checker.check_model(proto, full_check=True)
    marks = {"plugin_namespace": b"serve", "plugin_version": b"1"}
    assert [attributes(call) for call in calls(proto.graph, "Fused")] == [
        {"params": p} | marks for p in (b"a", b"b")
    ]
    assert function_names(proto) == ["Fused"]
    assert_agrees(proto, module, randn(3, 3))
    assert not AsPlugin("Core=Fused", namespace="serve")(program.model).modified


def test_a_plugin_inside_a_function_gets_each_calls_attributes():
    program = onnxpass.export(
        layers(), (randn(3, 3),), export_modules_as_functions={Layer, Core}, passes=BODILESS
    )
    proto = program.model_proto
    onnx.checker.check_model(proto, full_check=True)
    assert function_names(proto) == ["Layer"]
    assert not onnxpass.Pipeline(BODILESS)(program.model).modified
    onnxpass.passes.InlineFunctions()(program.model)
    assert [attributes(call)["params"] for call in calls(program.model_proto.graph, "Core")] == [b"a", b"b"]


def test_a_body_that_cannot_be_exported():
    class Native(Core):
        def __init__(self):
            super().__init__("n")
            self.gain = nn.Parameter(randn(3))

        def forward(self, q, k):
            return torch.from_numpy(
                np.sort(np.concatenate([q.numpy(), k.numpy()]), 0) * self.gain.tolist()[0]
            )

    module = Net(lambda s, x, y: s.core(k=y.exp(), q=x.cos()).flatten(), core=Native())
    passes = AsPlugin(Native, keep_body=False)
    proto = export(module, randn(2, 3), randn(2, 3), dynamic_shapes=({0: "a"}, {0: "b"}), passes=passes)
    (call,) = calls(proto.graph, "Native")
    assert producers(proto.graph, call) == ["Cos", "Exp", "core.gain"] and attributes(call)["params"] == b"n"
    assert shapes(proto.graph.value_info)[call.output[0]] in (["a + b", 3], ["b + a", 3])
    assert not proto.functions and {entry.domain for entry in proto.opset_import} == {"", Native.__module__}
    assert "forward" not in vars(module.core)


@pytest.mark.parametrize(("second", "fields"), [("b", 3), ("a", 4)])
def test_a_bodys_constants_stay_only_where_nothing_else_tells_the_calls_apart(second, fields):
    module = layers(Core("a", lambda q, k: q * 2 + k), Core(second, lambda q, k: q * 3 + k))
    proto = export(module, randn(3, 3), passes=BODILESS)
    assert [len(call.attribute) for call in calls(proto.graph, "Core")] == [fields] * 2


def test_a_placeholder_that_returns_its_argument_is_a_call():
    proto = export(layers(Core(body=lambda q, k: q)), randn(3, 3), passes=BODILESS)
    assert producers(proto.graph, *calls(proto.graph, "Relu")) == ["Core"]
    assert producers(proto.graph, *calls(proto.graph, "Core")) == ["Transpose", "Exp"]


@pytest.mark.parametrize(
    ("second", "words"),
    [
        (lambda s, x: s.b(x, None), "has 2 inputs and .* has 1"),
        (lambda s, x: s.b(x, x[0]), "input 1 of rank 2 and .* has rank 1"),
        (lambda s, x: s.b(x.double(), x), "input 0 of type FLOAT and .* has type DOUBLE"),
    ],
)
def test_calls_whose_signatures_disagree_are_refused(second, words):
    module = Net(lambda s, x: (s.a(x, x), second(s, x)), a=Core(), b=Core(body=lambda q, k: -q))
    model = onnxpass.export(module, (randn(3, 3),), export_modules_as_functions={Core}).model
    before = ir.to_proto(model)
    with pytest.raises(onnxpass.PassError, match=words):
        AsPlugin("Core", keep_body=False)(model)
    assert ir.to_proto(model) == before


def test_two_bodies_can_be_one_plugin_only_without_them():
    module = layers(Core("sum"), Core("product", torch.mul))
    model = onnxpass.export(module, (randn(3, 3),), export_modules_as_functions={Core}).model
    with pytest.raises(onnxpass.PassError, match="2 bodies"):
        AsPlugin("Core")(model)
    report = AsPlugin("Core", keep_body=False)(model).report
    assert "tell them apart" in report.warnings[0] and report.plugins[0].calls == 2
    assert len(calls(ir.to_proto(model).graph, "Core")) == 2 and not model.functions


def test_two_bodies_that_nothing_tells_apart_cannot_be_one_plugin():
    module = layers(Core("same"), Core("same", torch.mul))
    model = onnxpass.export(module, (randn(3, 3),), export_modules_as_functions={Core}).model
    with pytest.raises(onnxpass.PassError, match="equal attributes and shapes"):
        AsPlugin("Core", keep_body=False)(model)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("optimize", [False, True])
def test_a_file_from_torch_is_refused_where_a_fusion_moved_the_boundary(optimize):
    module = layers()
    model = torch.onnx.export(module, (randn(3, 3),), optimize=optimize, verbose=False).model
    if optimize:
        with pytest.raises(onnxpass.PassError, match=r"moved the boundary.*allow_misreading=true"):
            AsPlugin("Core")(model)
    warnings = AsPlugin("Core", allow_misreading=optimize)(model).report.warnings
    assert sum("moved the boundary" in text for text in warnings) == (2 if optimize else 0)
    assert any("inferred" in text for text in warnings) and all(map(is_pinned, model.functions.values()))
    assert_agrees(ir.to_proto(model), module, randn(3, 3))


def test_bad_options():
    with pytest.raises(onnxpass.InputError, match="no module matches 'Kore'"):
        export(layers(), randn(3, 3), passes="as-plugin{select=Kore}")
    with pytest.raises(onnxpass.InputError, match="belongs to ONNX"):
        AsPlugin("Core", domain="")


def test_the_summary_spells_out_the_signature(command):
    onnxpass.export(layers(), (randn(3, 3),), "model.onnx", export_modules_as_functions={Core})
    assert "Core<params>(q, k) x2 with 1 output" in command("run", "model.onnx", "-p", BODILESS).out
