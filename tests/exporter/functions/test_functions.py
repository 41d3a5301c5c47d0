import numpy as np
import pytest
import torch
from torch import nn, randn

import onnxpass
from onnxpass.graph.walking import is_pinned
from tests.exporter.support import Net, assert_agrees, attributes, calls, export, function_names, producers
from tests.support import needs

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:The .grad attribute")


class Gate(nn.Module):
    label: str
    heads: int
    slope: float
    window: list[int]
    table: torch.Tensor
    unset: int

    def __init__(self, index=0):
        super().__init__()
        self.label, self.heads, self.slope, self.window = f"gate {index}", index, 0.5 + index, [index, 7]
        self.table = torch.full((2,), float(index))
        self.weight = nn.Parameter(randn(4))

    def forward(self, a, unused, *, b):
        return b * self.weight, (a + self.slope).tanh()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.drop = nn.Linear(4, 4), nn.Dropout()

    def forward(self, x):
        return self.drop(self.linear(x)).relu() + x


def test_signature_is_forwards_and_attributes_are_each_instances():
    def body(s, x):
        for gate in s.gates:
            _, x = gate(b=x.sin(), unused=x.exp(), a=x.cos())
        return x

    module = Net(body, gates=nn.ModuleList([Gate(0), Gate(1)]))
    proto = export(module, randn(3, 4), export_modules_as_functions={Gate})
    (function,) = proto.functions
    assert (function.domain, list(function.input)) == (Gate.__module__, ["a", "unused", "b", "weight"])
    for index, call in enumerate(calls(proto.graph, "Gate")):
        assert producers(proto.graph, call) == ["Cos", "Exp", "Sin", f"gates.{index}.weight"]
        settings = attributes(call)
        assert settings["table"].dims == [2] and "unset" not in settings
        expected = f"gate {index}".encode(), index, 0.5 + index, [index, 7]
        assert tuple(settings[name] for name in ("label", "heads", "slope", "window")) == expected
    assert proto.graph.output[0].name == calls(proto.graph, "Gate")[1].output[1]
    assert_agrees(proto, module, randn(3, 4))


def test_true_nests_every_module_that_does_something():
    module = nn.Sequential(Block(), Block(), nn.Identity())
    program = onnxpass.export(module, (randn(2, 4),), export_modules_as_functions=True)
    assert function_names(program.model_proto) == ["Block", "Linear", "Sequential"]
    assert all(map(is_pinned, program.model.functions.values()))
    program.optimize()
    assert function_names(program.model_proto) == ["Block", "Linear", "Sequential"]
    assert_agrees(program.model_proto, module, randn(2, 4))


@pytest.mark.parametrize(
    ("wanted", "names"),
    [
        ("auto", ["Block"]),
        ({"blocks.*=Layer", nn.Linear}, ["Layer", "Linear"]),
        (["blocks.1.linear"], ["Linear"]),
    ],
)
def test_selectors(wanted, names):
    module = Net(lambda s, x: s.blocks[1](s.blocks[0](x)), blocks=nn.ModuleList([Block(), Block()]))
    proto = export(module, randn(2, 4), export_modules_as_functions=wanted)
    assert function_names(proto) == names
    assert_agrees(proto, module, randn(2, 4))


def test_selections_that_find_nothing_say_so():
    with pytest.raises(ValueError, match=r"no module matches 'Blok'.*Block"):
        export(nn.Sequential(Block()), randn(2, 4), export_modules_as_functions={"Blok"})
    with pytest.raises(ValueError, match="takes True, or a set"):
        export(Block(), randn(2, 4), export_modules_as_functions={Block()})
    with pytest.warns(UserWarning, match="'Gate' finds no module"):
        export(Block(), randn(2, 4), export_modules_as_functions={Gate})
    with pytest.warns(UserWarning, match="Block is not a function"):
        export(Net(lambda _, x: -x, idle=Block()), randn(2, 4), export_modules_as_functions={Block})


def test_other_wiring_gets_another_body():
    class Subtract(Net):
        pass

    one, other = Subtract(lambda _, x: x.sin() - x.cos()), Subtract(lambda _, x: x.cos().sin() - x)
    module = nn.Sequential(one, other, one)
    proto = export(module, randn(3), export_modules_as_functions={Subtract})
    assert [node.op_type for node in proto.graph.node] == ["Subtract", "Subtract.1", "Subtract"]
    assert_agrees(proto, module, randn(3))


def test_nothing_is_fused_across_a_boundary():
    module = nn.Sequential(nn.Conv1d(2, 2, 1), nn.BatchNorm1d(2))
    proto = export(module, randn(2, 2, 3), export_modules_as_functions={nn.Conv1d})
    assert [node.op_type for node in proto.graph.node] == ["Conv1d", "BatchNormalization"]
    assert list(proto.graph.node[0].input[1:]) == ["0.weight", "0.bias"]


class Part(Net):
    pass


@pytest.mark.parametrize(
    ("outer", "inner", "inputs"),
    [
        (lambda s, x: s.part(x.t()), lambda _, y: y.reshape(y.shape[0] * y.shape[1]), 1),
        (lambda s, x: s.part(x.flatten(), x[0]), lambda _, y, z: y.reshape(y.shape[0] // z.shape[0], -1), 2),
        (lambda s, x: s.part(torch.cat([x, x]), x.shape[0]), lambda _, y, n: y.reshape(2, n, -1), 1),
        (lambda s, x: s.part(x.sum(0), x.shape[0]), lambda _, y, n: y.expand(n + 1, -1) * n, 2),
        (lambda s, x: s.part(x[x > 0]), lambda _, y: y + torch.arange(y.shape[0]), 1),
    ],
    ids=["read", "product", "solved", "out of reach", "from data"],
)
def test_sizes_come_from_the_arguments_where_they_can(outer, inner, inputs):
    module = Net(lambda s, x: outer(s, x).sum() * (x.shape[0] * x.shape[1]), part=Part(inner))
    spec = ({0: "rows", 1: "columns"},)
    proto = export(module, randn(3, 4), dynamic_shapes=spec, export_modules_as_functions={Part})
    (call,) = calls(proto.graph, "Part")
    assert (len(call.input), len(call.output)) == (inputs, 1)
    assert_agrees(proto, module, randn(5, 7))


def test_an_edited_argument_follows_the_results():
    def edit(_, a, b):
        b.mul_(3)
        return a + b

    def body(s, x):
        b = x.exp()
        return s.part(x, b).neg(), b

    module = Net(body, part=Part(edit))
    proto = export(module, randn(3), export_modules_as_functions={Part})
    (call,) = calls(proto.graph, "Part")
    assert list(call.output) == [calls(proto.graph, "Neg")[0].input[0], proto.graph.output[1].name]
    assert_agrees(proto, module, randn(3))


def test_edits_through_views_stay_right():
    def body(s, x):
        whole = x.exp()
        view = s.part(whole[:2])
        view.add_(1)
        return whole, s.part(whole[1:]) * 2

    module = Net(body, part=Part(lambda _, a: a.mul_(3)[:, 0]))
    assert_agrees(export(module, randn(3, 3), export_modules_as_functions={Part}), module, randn(3, 3))


@needs("torch", "2.13")
def test_calls_inside_a_cond():
    module = Net(lambda s, x: torch.cond(x.sum() > 0, s.a, s.b, (s.a(x) * 0 + x,)), a=Block(), b=Block())
    proto = export(module, randn(2, 4), export_modules_as_functions={Block})
    assert function_names(proto) == ["Block"]
    for branch in calls(proto.graph, "If")[0].attribute:
        assert len(calls(branch.g, "Block")) == 1
    for x in torch.ones(2, 4), -torch.ones(2, 4):
        assert_agrees(proto, module, x)


def test_user_hooks_stay_outside():
    module = nn.Sequential(Block())
    module[0].register_forward_pre_hook(lambda _, args: args[0].sin())
    module[0].register_forward_hook(lambda _, args, result: result.cos())
    proto = export(module, randn(2, 4), export_modules_as_functions={Block})
    assert [node.op_type for node in proto.graph.node] == ["Sin", "Block", "Cos"]
    assert_agrees(proto, module, randn(2, 4))


@needs("torch", "2.13")
def test_a_call_that_raises_and_is_caught():
    def body(s, x):
        try:
            return s.part(x)
        except KeyError:
            return s.block(x)

    module = Net(body, part=Part(lambda _, x: {}[x.sin().ndim]), block=Block())
    proto = export(module, randn(2, 4), export_modules_as_functions=True)
    assert function_names(proto) == ["Block", "Linear", "Net"]
    assert_agrees(proto, module, randn(2, 4))


def test_an_attribute_has_its_annotations_type_in_every_call():
    class Core(nn.Module):
        scale: float
        bounds: "list[float]"
        tags: list[str]
        heads: int

        def __init__(self, *values):
            super().__init__()
            self.scale, self.bounds, self.tags, self.heads = values

        def forward(self, x):
            return x.relu()

    module = nn.Sequential(Core(1, [0, 1], [], np.int64(2)), Core(0.5, [0.5], ["last"], 3))
    first, second = calls(export(module, randn(2), export_modules_as_functions={Core}).graph, "Core")
    assert [a.type for a in first.attribute] == [a.type for a in second.attribute]
    assert attributes(first) == {"scale": 1.0, "bounds": [0.0, 1.0], "tags": [], "heads": 2}
