import copy
import inspect
import io
import subprocess
import sys
import warnings

import onnx
import onnx_ir as ir
import pytest
import torch
from torch import nn, randn
from torch.export import Dim

import onnxpass
from onnxpass.exporter import check_torch
from tests.exporter.support import (
    Net,
    assert_agrees,
    assert_gives,
    calls,
    export,
    function_names,
    producers,
    run,
    shapes,
)
from tests.support import needs

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

ROWS = ({0: "rows"},)


def linear():
    return nn.Sequential(nn.Linear(3, 3), nn.Tanh())


class Branch(nn.Module):
    def forward(self, x, unused, y):
        if x.sum() > 0:
            return y.reshape(y.shape[0], -1) + x
        return x


def branching():
    return Net(
        lambda s, x: s.branch(x.exp(), x.cos(), y=s.linear(x)), branch=Branch(), linear=nn.Linear(3, 3)
    )


def test_every_argument_of_torch_is_accepted():
    assert set(inspect.signature(torch.onnx.export).parameters) <= set(
        inspect.signature(onnxpass.export).parameters
    )


def test_the_program_runs_and_saves_its_functions(tmp_path):
    module, x = Net(lambda s, *, b, a: s.inner(a) - b, inner=linear()), randn(2, 3)
    program = onnxpass.export(module, kwargs={"a": x, "b": x}, export_modules_as_functions={nn.Linear})
    assert isinstance(program, torch.onnx.ONNXProgram) and program.capture == "non-strict"
    torch.testing.assert_close(program(b=x + 1, a=x)[0], module(a=x, b=x + 1))
    program.save(tmp_path / "m.onnx")
    saved = onnx.load(tmp_path / "m.onnx")
    assert function_names(saved) == ["Linear"]
    assert {weight.name for weight in saved.graph.initializer} == {"inner.0.weight", "inner.0.bias"}
    assert b"onnxpass_root" not in (tmp_path / "m.onnx").read_bytes()
    assert [child.path for child in onnxpass.module_tree(program.model).children] == ["inner"]


def test_files_and_buffers(tmp_path):
    module, buffer = nn.Linear(64, 64), io.BytesIO()
    onnxpass.export(module, randn(1, 64), buffer)
    assert_agrees(onnx.load_from_string(buffer.getvalue()), module, randn(1, 64))
    onnxpass.export(module, randn(1, 64), tmp_path / "m.onnx", external_data=True)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["m.onnx", "m.onnx.data"]


def test_weights_as_inputs(tmp_path):
    module, x = nn.Linear(3, 2), randn(2, 2, 3)
    onnxpass.export(module, (x,), tmp_path / "bare.onnx", export_params=False, verify=True)
    bare = onnx.load(tmp_path / "bare.onnx")
    assert not bare.graph.initializer
    assert_gives(bare, module(x), x, module.weight.detach(), module.bias.detach())
    kept = export(module, x, keep_initializers_as_inputs=True)
    assert shapes(kept.graph.input) == {"input": [2, 2, 3], "weight": [2, 3], "bias": [2]}


def test_folding_and_optimizing_can_be_turned_off():
    module, x = Net(lambda s, x: (x * s.scale.exp()).clone(), scale=nn.Parameter(randn(3))), randn(3)

    def ops(**options):
        return [node.op_type for node in export(module, x, **options).graph.node]

    assert ops() == ["Mul"]
    assert ops(do_constant_folding=False) == ["Exp", "Mul"]
    assert ops(optimize=False) == ["Exp", "Mul", "Identity"]


def test_a_failing_optimizer_leaves_the_unoptimized_model(monkeypatch):
    def fail(self, model):
        model.graph.outputs.clear()
        raise RuntimeError("out of luck")

    monkeypatch.setattr(onnxpass.passes.Optimize, "call", fail)
    module = linear()
    with pytest.warns(UserWarning, match="not optimized.*out of luck"):
        proto = export(module, randn(2, 3))
    assert_agrees(proto, module, randn(2, 3))


def test_training_modes():
    module, x = nn.Dropout(0.5), torch.ones(200)
    assert run(export(module, x), x)[0].all() and module.training
    assert not run(export(module.eval(), x, training=torch.onnx.TrainingMode.TRAINING), x)[0].all()
    assert not module.training


@pytest.mark.parametrize("fails", [False, True])
def test_the_module_is_left_as_it_was(fails):
    def body(s, x):
        s.calls += 1
        s.norm.running_mean.add_(1)
        s.seen.append(x.ndim)
        return s.norm(x) * (x.tolist()[5] if fails else 1)

    module = Net(body, norm=nn.BatchNorm1d(3), calls=0, seen=[])
    before, members = copy.deepcopy(module.state_dict()), [set(vars(inner)) for inner in module.modules()]
    try:
        export(module, randn(2, 3), export_modules_as_functions=True, verify=True)
    except onnxpass.ExportError:
        assert fails
    else:
        assert not fails
    torch.testing.assert_close(module.state_dict(), before)
    assert (module.calls, module.seen, module.training, module.norm.training) == (0, [], True, True)
    assert members == [set(vars(inner)) for inner in module.modules()]
    assert not any(inner._forward_hooks or inner._forward_pre_hooks for inner in module.modules())


def test_arguments_without_effect_warn():
    kind = torch.onnx.OperatorExportTypes.ONNX_FALLTHROUGH
    with pytest.warns(UserWarning) as caught:
        export(
            linear(), randn(2, 3), operator_export_type=kind, autograd_inlining=False, custom_opsets={"a": 1}
        )
    assert sorted(str(w.message).split()[0] for w in caught) == [
        "autograd_inlining",
        "custom_opsets",
        "operator_export_type",
    ]
    assert {w.filename.rpartition("/")[2] for w in caught} == {"support.py"}


def test_diagnostics(tmp_path, capsys):
    flags = dict.fromkeys(("verbose", "report", "profile", "dump_exported_program"), True)
    export(linear(), randn(2, 3), artifacts_dir=tmp_path, export_modules_as_functions=True, **flags)
    assert "optimizing" in capsys.readouterr().err
    assert "succeeded" in (tmp_path / "onnx_export_report.md").read_text()
    assert (tmp_path / "onnx_export.prof").stat().st_size and (tmp_path / "onnx_export.pt2").stat().st_size


def test_an_exported_program():
    module = nn.Sequential(nn.Linear(3, 3), nn.ReLU(), nn.Linear(3, 3))
    given = torch.export.export(module, (randn(2, 3),), dynamic_shapes=({0: Dim("n", max=50)},))
    with pytest.warns(UserWarning, match="does not record"):
        program = onnxpass.export(
            given,
            input_names=["x"],
            dynamic_axes={"x": {0: "rows"}},
            export_modules_as_functions=True,
            verify=True,
        )
    assert program.capture == "exported-program"
    assert shapes(program.model_proto.graph.input) == {"x": ["rows", 3]}
    assert "Linear" in function_names(program.model_proto)
    assert_agrees(program.model_proto, module, randn(7, 3))


@needs("torch", "2.13")
def test_strict_capture_is_second_and_records_signatures():
    class Shifted(nn.Module):
        def forward(self, unused, x):
            return torch.from_numpy(x.numpy() + 1)

    module = Net(lambda s, x: s.inner(x.sin(), x=x.cos()), inner=Shifted())
    program = onnxpass.export(
        module, (randn(2, 3),), dynamic_shapes=ROWS, export_modules_as_functions={Shifted}
    )
    graph = program.model_proto.graph
    assert program.capture == "strict" and producers(graph, *calls(graph, "Shifted")) == ["Sin", "Cos"]
    assert_agrees(program.model_proto, module, randn(4, 3))


def test_a_failure_names_the_module_and_line_first(tmp_path):
    line = Branch.forward.__code__.co_firstlineno + 1
    with pytest.raises(
        onnxpass.ExportError, match=rf"^branch \(Branch\) at \S*test_api.py:{line} .*fallback=True"
    ):
        onnxpass.export(branching(), (randn(2, 3),), tmp_path / "m.onnx")
    assert not list(tmp_path.iterdir())


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_fallback_keeps_shapes_and_exact_functions():
    module = branching()
    with pytest.warns(UserWarning, match="exported with TorchScript"):
        program = onnxpass.export(
            module,
            (randn(2, 3),),
            input_names=["x"],
            dynamic_shapes=ROWS,
            export_modules_as_functions={Branch, nn.Linear},
            fallback=True,
            verify=True,
        )
    proto = program.model_proto
    onnx.checker.check_model(proto, full_check=True)
    assert program.capture == "torchscript" and shapes(proto.graph.input) == {"x": ["rows", 3]}
    assert producers(proto.graph, *calls(proto.graph, "Branch")) == ["Exp", "Cos", "Linear"]
    assert list(calls(proto.graph, "Linear")[0].input) == ["x", "linear.weight", "linear.bias"]
    assert_agrees(proto, module, randn(5, 3))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_scripted_module_needs_torchscript():
    scripted = torch.jit.script(linear())
    with pytest.raises(ValueError, match="fallback=True"):
        export(scripted, randn(2, 3))
    assert_agrees(export(scripted, randn(2, 3), dynamic_shapes=ROWS, fallback=True), scripted, randn(4, 3))


def test_verify_finds_a_branch_at_another_size():
    for size, condition in (7, lambda rows: rows < 5), (1, lambda rows: rows > 1):
        module = Net(lambda _, x, holds=condition: x + 1 if holds(x.shape[0]) else -x)
        with (
            pytest.warns(UserWarning, match="rows"),
            pytest.raises(onnxpass.VerificationError, match=rf"at rows={size}.* exported only for"),
        ):
            export(module, randn(3, 3), dynamic_shapes=ROWS, verify=True)


def test_verify_names_the_module_that_a_pass_broke():
    class Break(ir.passes.InPlacePass):
        def call(self, model):
            for node in model.graph:
                node.op_type = node.op_type.replace("Tanh", "Sigmoid")
            return ir.passes.PassResult(model, True)

    with pytest.raises(onnxpass.VerificationError, match=r"on the example.*'y'.* 0\.1 \(Tanh\)$"):
        export(
            nn.Sequential(linear(), linear()), randn(2, 3), output_names=["y"], passes=Break(), verify=True
        )


def test_verify_says_which_sizes_the_module_rejects():
    with pytest.warns(UserWarning) as caught:
        export(nn.Conv1d(2, 2, 3), randn(1, 2, 6), dynamic_shapes=({2: "length"},), verify=True)
    assert any("not verified at size 1" in str(w.message) for w in caught)


def test_an_old_torch_is_refused(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.8.0+cpu")
    with pytest.raises(onnxpass.InputError, match=r"torch 2\.9 or later, and this is 2\.8\.0"):
        check_torch()


def test_without_torch_one_line_says_what_to_install():
    code = "import sys; sys.modules['torch'] = None; import onnxpass; onnxpass.export(None)"
    *_, last = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True
    ).stderr.splitlines()
    assert "InputError: exporting needs torch" in last and "[torch]" in last


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"f": 3}, "a path or a file"),
        ({"f": io.StringIO()}, "opened with 'wb'"),
        ({"f": "."}, "is a directory"),
        ({"f": io.BytesIO(), "external_data": True}, "needs a path"),
        ({"custom_opsets": 3}, "from domains to versions"),
        ({"custom_opsets": {"": 11}}, "use opset_version"),
    ],
)
def test_bad_arguments_are_refused_before_the_module_runs(options, words):
    with pytest.raises(onnxpass.InputError, match=words):
        onnxpass.export(Net(lambda *_: pytest.fail("it ran")), (randn(2),), **options)


def test_a_lazy_module_is_refused():
    with pytest.raises(onnxpass.InputError, match="weight is lazy"):
        export(nn.LazyLinear(2), randn(2))


def test_a_module_without_tensor_results_is_refused():
    with pytest.raises(onnxpass.ExportError, match="returns no tensor"):
        export(Net(lambda _, x: "done"), randn(2))


def test_a_programs_inputs_are_matched_by_key():
    a, b = randn(2, 3)
    program = torch.export.export(Net(lambda _, d, x: d["a"] - d["b"] * x), ({"a": a, "b": b}, a + 1))
    exported = onnxpass.export(program, ({"b": b, "a": a}, a + 1))
    torch.testing.assert_close(exported({"a": a, "b": b}, a)[0], a - b * a)


def test_torchscript_leaves_no_mark_in_an_outputs_name():
    proto = export(nn.Linear(2, 2), randn(2), dynamo=False, export_modules_as_functions=True)
    assert [value.name for value in proto.graph.output] == ["output_0"]


def test_the_program_refuses_another_value_for_a_constant():
    x = randn(2)
    program = onnxpass.export(Net(lambda _, x, k: x * k), (x, 2))
    torch.testing.assert_close(program(x, 2)[0], x * 2)
    with pytest.raises(onnxpass.InputError, match="fixed at 2"):
        program(x, 3)


def test_an_edit_of_an_idle_dropouts_result_reaches_its_input():
    class Edit(nn.Module):
        def forward(self, x):
            doubled = x * 2
            nn.functional.dropout(doubled, 0.5, training=False).add_(1)
            return doubled

    x = randn(2, 3)
    (result,) = onnxpass.export(Edit(), (x,))(x)
    torch.testing.assert_close(result, x * 2 + 1)


@pytest.mark.parametrize("passes", ["quantize{int8}", "convert-precision{float16}", "set-dims{rows=5}"])
def test_verify_allows_for_what_the_passes_change(passes, tmp_path):
    warnings.filterwarnings("ignore", ".*slower than float32")
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Tanh(), torch.nn.Linear(64, 64)).eval()
    options = {"input_names": ["x"], "dynamic_axes": {"x": {0: "rows"}}, "verify": True}
    onnxpass.export(model, (torch.randn(4, 64),), tmp_path / "m.onnx", passes=passes, **options)

    @onnxpass.passes.as_pass
    def spoil(model):
        next(node for node in model.graph if node.op_type == "Tanh").op_type = "Cos"

    with pytest.raises(onnxpass.VerificationError, match="after the passes"):
        onnxpass.export(model, (torch.randn(4, 64),), passes=[passes, spoil], **options)
