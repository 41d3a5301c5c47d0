import numpy as np
import onnxscript
import pytest
import torch
from onnxscript import opset18 as op
from torch import nn, randn
from torch.onnx import symbolic_helper

import onnxpass
from tests.exporter.support import Net, assert_agrees, attributes, calls, export, function_names, shapes

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

VENDOR = onnxscript.values.Opset("vendor", 1)
ROWS = ({0: "rows"},)


@onnxscript.script(VENDOR)
def Square(x):
    return op.Mul(x, x)


@onnxscript.script(VENDOR)
def ScaledSquare(x, factor: float):
    return op.Mul(Square(x), op.Constant(value_float=factor))


class ByFunction(torch.autograd.Function):
    @staticmethod
    def forward(x, factor):
        return x.mul_(x) * factor

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def symbolic(g, x, factor):
        return g.onnxscript_op(ScaledSquare, x, factor_f=factor).setTypeAs(x)


class ByNumpy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, mode):
        array = x.detach().numpy()
        return torch.from_numpy(np.concatenate([array, array])), torch.from_numpy(array.argmax(1))

    @staticmethod
    @symbolic_helper.parse_args("v", "s")
    def symbolic(g, x, mode):
        width = symbolic_helper._get_tensor_sizes(x)[1]
        bias = g.op("Constant", value_t=torch.tensor([1.0]))
        return g.op("vendor::Twice", x, bias, mode_s=mode, sizes_i=[width, 2], outputs=2)


by_function = ByFunction.apply


def test_symbolic_with_an_onnxscript_function():
    module, forward = Net(lambda _, x: by_function(x + 1, 3.0).relu()), ByFunction.forward
    proto = export(module, randn(2, 3), dynamic_shapes=ROWS)
    assert function_names(proto) == ["ScaledSquare", "Square"]
    assert attributes(*calls(proto.graph, "ScaledSquare")) == {"factor": 3.0}
    assert ByFunction.forward is forward
    assert_agrees(proto, module, randn(5, 3))


def test_symbolic_whose_forward_cannot_be_traced():
    module = Net(lambda s, x: ByNumpy.apply(s.linear(x), "fast"), linear=nn.Linear(3, 3))
    proto = export(
        module, randn(3, 3), dynamic_shapes=ROWS, output_names=["a", "b"], custom_opsets={"vendor": 4}
    )
    assert attributes(*calls(proto.graph, "Twice")) == {"mode": b"fast", "sizes": [3, 2]}
    assert shapes(proto.graph.output) == {"a": ["2*rows", 3], "b": ["rows"]}
    assert {entry.domain: entry.version for entry in proto.opset_import}["vendor"] == 4


def test_a_faulty_symbolic_is_named():
    class Faulty(ByFunction):
        @staticmethod
        def symbolic(g, x, factor):
            return g.op("vendor::Op", x, outputs=2)

    with pytest.raises(onnxpass.ExportError, match=r"^Faulty.*returns 2 values"):
        export(Net(lambda _, x: Faulty.apply(x, 1.0)), randn(2))


@torch.library.custom_op("tests::scaled", mutates_args=())
def scaled(x: torch.Tensor, factor: float = 2.0) -> torch.Tensor:
    return x * x * factor


@torch.library.custom_op("tests::positive", mutates_args=())
def positive(x: torch.Tensor, bias: torch.Tensor | None, mode: str) -> tuple[torch.Tensor, torch.Tensor]:
    return x.sum(1), x.new_zeros(x.shape[0] ** 2 % 7)


@torch.library.custom_op("tests::undeclared", mutates_args=())
def undeclared(x: torch.Tensor) -> torch.Tensor:
    return x * x


undeclared.register_fake(torch.empty_like)
onnxpass.custom_op(scaled, ScaledSquare)
onnxpass.custom_op("tests::positive", "vendor::Positive", version=3)


@pytest.mark.parametrize("dynamo", [True, False])
def test_an_op_without_a_fake_kernel_stays_a_function(dynamo):
    module = nn.Sequential(Net(lambda _, x: scaled(x).flatten()), nn.Tanh())
    proto = export(module, randn(2, 3), dynamic_shapes=ROWS, export_modules_as_functions={Net}, dynamo=dynamo)
    assert function_names(proto) == ["Net", "ScaledSquare", "Square"]
    assert_agrees(proto, module, randn(5, 3))


def test_an_op_becomes_a_node_and_an_unexplained_size_stays_open():
    module = Net(lambda _, x: positive(x, None, "fast"))
    proto = export(module, randn(2, 3), dynamic_shapes=ROWS, output_names=["sums", "rest"])
    (node,) = proto.graph.node
    assert (node.domain, node.op_type, len(node.input), attributes(node)) == (
        "vendor",
        "Positive",
        1,
        {"mode": b"fast"},
    )
    sums, rest = shapes(proto.graph.output).values()
    assert sums == ["rows"] and isinstance(rest[0], str) and rest != sums
    assert {entry.domain: entry.version for entry in proto.opset_import}["vendor"] == 3


def test_a_translation_table_keeps_its_functions():
    module = Net(lambda _, x: undeclared(x))
    proto = export(module, randn(3), custom_translation_table={torch.ops.tests.undeclared.default: Square})
    assert function_names(proto) == ["Square"]
    assert_agrees(proto, module, randn(3))


def test_an_undeclared_op_names_its_module_and_line():
    class Inner(nn.Module):
        def forward(self, x):
            return undeclared(x)

    line = Inner.forward.__code__.co_firstlineno + 1
    with pytest.raises(
        onnxpass.ExportError, match=rf"^0 \(Inner\) at .*test_custom_ops.py:{line} .*custom_op"
    ):
        export(nn.Sequential(Inner()), randn(3))


@pytest.mark.parametrize(
    ("op", "target", "words"),
    [
        ("tests::absent", "a::B", "no op is named"),
        (len, "a::B", "torch.library op"),
        (scaled, "B", "domain::OpType"),
    ],
)
def test_bad_declarations(op, target, words):
    with pytest.raises(ValueError, match=words):
        onnxpass.custom_op(op, target)


@pytest.mark.parametrize("marks", [True, False])
def test_a_symbolic_function_may_work_in_place(marks):
    class Bump(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            if marks:
                ctx.mark_dirty(x)
            return x.add_(1)

        @staticmethod
        def symbolic(g, x):
            return g.op("Add", x, torch.tensor(1.0))

    def body(_, x):
        y = x * 2
        return Bump.apply(y) * 3, y

    x = randn(2)
    assert_agrees(export(Net(body), x), Net(body), x)


def test_an_op_that_edits_its_argument_is_refused():
    @torch.library.custom_op("onnxpass_test::accumulate", mutates_args=("total",))
    def accumulate(x: torch.Tensor, total: torch.Tensor) -> torch.Tensor:
        return total.add_(x).clone()

    with pytest.raises(onnxpass.InputError, match="edits an argument"):
        onnxpass.custom_op(accumulate, "example::Accumulate")


def test_a_plugin_without_a_body_may_edit_a_cache():
    class Paged(nn.Module):
        def forward(self, q, cache):
            cache[: len(q)] = q
            return q * 2 if q.sum() > 0 else q + 1

    module = Net(lambda s, q, cache: (s.core(q, cache).relu(), cache.sum()), core=Paged())
    proto = export(module, randn(2), randn(4), passes="as-plugin{select=Paged,keep_body=false}")
    (call,), (relu,), (total,) = (calls(proto.graph, name) for name in ("Paged", "Relu", "ReduceSum"))
    assert list(call.input) == ["args_0", "args_1"]
    assert list(call.output) == [relu.input[0], total.input[0]]
