import concurrent.futures

import numpy as np
import pytest
import torch
from torch import nn, randn

import onnxpass
from benchmarks.architectures import build
from onnxpass.exporter import torch_private
from onnxpass.exporter.blocks import reuse, unrolling
from onnxpass.exporter.blocks.unrolling import COPIED
from onnxpass.exporter.capture.strategies import CopyingFailed
from onnxpass.graph.scopes import scope_of
from tests.exporter.support import Net, assert_agrees, assert_gives, calls, export, function_names
from tests.support import needs

pytestmark = needs("torch", "2.13")


class Block(nn.Module):
    """A linear layer, and then `rest(self, its result, the block's input)`."""

    def __init__(self, rest, index):
        super().__init__()
        self.linear, self.rest, self.index, self.seen = nn.Linear(4, 4), rest, index, []

    def forward(self, x):
        return self.rest(self, self.linear(x), x)


def stack(rest, after=lambda s, x, between: x):
    def body(s, x):
        between = [x + 1]
        for block in s.blocks:
            between.append(block(between[-1]))
        return after(s, between[-1], between)

    return Net(body, blocks=nn.ModuleList(Block(rest, index) for index in range(4)))


def exported(module, **options):
    return onnxpass.export(module, (randn(3, 4),), dynamic_shapes=({0: "rows"},), **options)


def window(s, y, x):
    """The windows are longer than the example, so runs at small sizes would take the blocks to be equal."""
    return y * torch.sym_min(y.shape[0], 50 + s.index // 2) / 50


def keeps_an_activation(s, y, x):
    s.seen += [y] * (s.index == 2)
    return y.tanh()


def edits_the_result_later(s, x, between):
    between[2].mul_(2)
    return x + between[1]


def without_grad_in_one(s, y, x):
    y = y.sin()
    with torch.set_grad_enabled(s.index != 2):
        return y.cos()


STACKS = {
    "equal": (stack(lambda s, y, x: y.tanh().reshape(y.shape[0] * 2, 2).add_(1).reshape(-1, 4) + x), 3),
    "a scale by index": (stack(lambda s, y, x: y.tanh() / (s.index + 1)), 0),
    "two kinds in turn": (stack(lambda s, y, x: y.tanh().add_(1) * (s.index % 2 + 2)), 2),
    "other operands": (stack(lambda s, y, x: y - x if s.index else x - y), 2),
    "one is longer": (stack(lambda s, y, x: y.tanh().sin() if s.index == 1 else y.tanh()), 2),
    "one is shorter": (stack(lambda s, y, x: y.tanh() if s.index == 1 else y.tanh().sin()), 2),
    "a constant by index": (stack(lambda s, y, x: y + torch.tensor([1.0, 2, 3, s.index // 3])), 2),
    "an array by index": (stack(lambda s, y, x: y + torch.from_numpy(np.full(1, s.index, "float32"))), 0),
    "a window by index": (stack(window), 2),
    "a side effect in one": (stack(keeps_an_activation, lambda s, x, _: x + s.blocks[2].seen.pop()), 2),
    "edits its input": (stack(lambda s, y, x: x.add_(y).tanh(), lambda s, x, between: x + between[2]), 0),
    "returns a view": (stack(lambda s, y, x: x[:, :], edits_the_result_later), 0),
    "is edited later": (stack(lambda s, y, x: y.tanh() + 1, edits_the_result_later), 3),
    "changes a mode": (stack(without_grad_in_one), 0),
}


@pytest.mark.parametrize("name", STACKS)
def test_a_block_is_copied_only_if_it_computes_the_same(name):
    module, copied = STACKS[name]
    program = exported(module)
    assert program.model.meta[COPIED] == copied
    with torch.no_grad():
        assert_agrees(program.model_proto, module, randn(60, 4))


@pytest.mark.parametrize("name", ["equal", "two kinds in turn"])
def test_each_node_has_the_scope_that_tracing_every_block_gives(name, monkeypatch):
    def scopes():
        graph = exported(STACKS[name][0], optimize=False).model.graph
        return [(n.op_type, scope_of(n)) for n in graph if n.op_type in ("Gemm", "Tanh", "Add")]

    copied = scopes()
    monkeypatch.setattr(torch_private, "is_tested_release", lambda: False)
    assert copied == scopes()


def test_a_bug_in_copying_during_capture_is_shown_and_the_model_is_right(monkeypatch):
    monkeypatch.setattr(reuse, "layout_of", lambda tensor: tensor.no_such_member)
    module = STACKS["equal"][0]
    with pytest.warns(CopyingFailed, match="AttributeError.*no_such_member"):
        program = exported(module)
    assert_agrees(program.model_proto, module, randn(5, 4))


def test_a_bug_in_copying_the_nodes_is_raised(monkeypatch):
    monkeypatch.setattr(unrolling, "operands", lambda node: node.no_such_member)
    with pytest.raises(AttributeError, match="no_such_member"):
        exported(STACKS["equal"][0])


def test_the_exported_program_runs_and_functions_keep_their_signature():
    module, x = STACKS["equal"][0], randn(5, 4)
    program = exported(module, export_modules_as_functions={Block})
    assert program.model.meta[COPIED] == 3
    assert function_names(program.model_proto) == ["Block"]
    assert [len(call.input) for call in calls(program.model_proto.graph, "Block")] == [3] * 4
    torch.testing.assert_close(exported(module).exported_program.module()(x)[0], module(x))


@pytest.mark.parametrize("edits", [False, True])
def test_inputs_with_equal_axes_stay_apart_and_dynamic(edits):
    def body(s, x, caches):
        for block, cache in zip(s.blocks, caches, strict=True):
            x = block(x, cache)
        return x, caches[2] + caches[3]

    def layer(s, x, cache):
        return s.linear(x) + (cache.mul_(2) if edits else cache).sum(0)

    module = Net(body, blocks=nn.ModuleList(Net(layer, linear=nn.Linear(4, 4)) for _ in range(4)))
    program = onnxpass.export(
        module, (randn(3, 4), [*randn(4, 2, 4)]), dynamic_shapes=(None, [{0: "past"}] * 4)
    )
    assert program.model.meta[COPIED] == (0 if edits else 3)
    x, caches = randn(3, 4), randn(4, 6, 4)
    expected = module(x, [*caches.clone()])
    assert_gives(program.model_proto, expected, x, *caches)
    torch.testing.assert_close(program.exported_program.module()(x, *map(torch.clone, caches)), expected)


def test_exports_in_two_threads_leave_torch_as_it_was():
    module = STACKS["equal"][0]
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        programs = list(pool.map(exported, [module, module]))
    # Only now may the module run: while torch traces, it intercepts the calls of every thread.
    for program in programs:
        assert_agrees(program.model_proto, module, randn(5, 4))
    assert torch.backends.mha.get_fastpath_enabled()
    assert not torch.onnx.is_in_onnx_export()


@pytest.mark.parametrize(
    ("model_type", "settings", "copied"),
    [
        ("gpt2", {"n_layer": 2, "scale_attn_by_inverse_layer_idx": True}, 0),
        ("gemma2", {"num_hidden_layers": 3}, 2),  # The windows are in the masks, which are inputs.
        ("smollm3", {"num_hidden_layers": 3, "no_rope_layer_interval": 2}, 1),
        ("qwen2_moe", {"num_hidden_layers": 3, "mlp_only_layers": [0]}, 1),
    ],
)
def test_layers_that_differ_by_index(model_type, settings, copied, tmp_path):
    result = onnxpass.export_pretrained(build(model_type, **settings), tmp_path, verify=True)
    assert result.parts[0].copied_blocks == copied


def test_auto_means_the_same_to_the_export_and_to_the_pass():
    """The outer blocks look alike and compute different things, so only their insides share a body."""
    inner = [Block(lambda s, y, x: y.tanh().sin() * x + y, index) for index in range(2)]
    ends = (torch.sin, torch.cos)
    outer = [
        Net(lambda s, x: s.end(s.inner(x)), inner=i, end=end) for i, end in zip(inner, ends, strict=True)
    ]
    module = Net(lambda s, x: s.outer[1](s.outer[0](x)), outer=nn.ModuleList(outer))
    for options in ({"export_modules_as_functions": "auto"}, {"passes": "to-functions{select=auto}"}):
        graph = exported(module, optimize=False, **options).model.graph
        assert [scope_of(node)[-1].path for node in graph if node.domain] == [
            "outer.0.inner",
            "outer.1.inner",
        ]


def test_a_block_is_not_copied_for_an_input_at_another_place_in_memory():
    def block():
        return Net(lambda s, x: s.linear(x.as_strided((2, 4), (4, 1), 8)), linear=nn.Linear(4, 4))

    def body(s, x):
        whole = x * 2
        return s.blocks[0](whole[:4]) + s.blocks[1](whole[2:])

    module, x = Net(body, blocks=nn.ModuleList([block(), block()])), randn(6, 4)
    assert_agrees(export(module, x), module, x)
