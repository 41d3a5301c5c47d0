import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest

import onnxpass
from onnxpass import Pipeline
from onnxpass.graph.builder import as_tensor
from tests.passes.lossy import build, floats, in_reference, stack, types_of
from tests.support import LLAMA

FEEDS = {"h0": floats(4, 64, scale=40)}


@pytest.fixture
def overflowing(command):
    """Its weights fit float16, and the middle block's activations do not."""
    np.savez("given.npz", **FEEDS)
    return stack(gains=(1, 4e3, 1))


def test_a_limit_for_logits_alone_passes_no_other_output_unsaid():
    def two(y, logits="z"):
        return build(
            f"(float[N,8] x) => (float[N,8] y, float[N,8] {logits})", f"y = {y}(x) {logits} = Neg(x)"
        )

    blind = onnxpass.verify(two("Abs"), two("Neg"), max_kl=0.1)
    assert blind.verdict == "could not verify"
    assert blind.reason == "--max-kl judges only logits; give --max-error for 'y'"
    partial = onnxpass.verify(two("Abs", "logits"), two("Neg", "logits"), max_kl=0.1)
    assert partial
    assert blind.reason in partial.notes


def test_a_lossy_model_that_is_judged_by_elements_gets_a_hint():
    Pipeline("quantize{int8}")(quantized := stack())
    assert any("give --max-error" in note for note in onnxpass.verify(stack(), quantized).notes)
    assert not onnxpass.verify(stack(), quantized, max_error=0.1).notes


@pytest.mark.parametrize("flags", [("--quantize", "INT4"), ("--precision", "float16", "--quantize", "int8")])
def test_a_lossy_pass_brings_its_limits_and_a_flag_overrides_them(command, flags):
    found = json.loads(command("run", LLAMA, *flags, "--verify", "--dry-run", "--json").out)["verification"]
    (logits,) = found["outputs"]
    assert found["verdict"] == "equal"
    assert 0 < logits["kl_divergence"] < found["max_kl"]
    strict = command(
        "run", LLAMA, *flags, "--verify", "--max-error", logits["relative_error"] / 2, "-o", "o.onnx"
    )
    assert (strict.status, "over --max-error" in strict.out, "error added" in strict.out) == (1, True, True)
    assert not Path("o.onnx").exists()


def test_a_cache_in_half_precision_is_verified(command):
    onnxpass.save(stack(), "in.onnx")
    assert command("run", "in.onnx", "-p", "convert-precision{float16,io=*}", "--verify").status == 0
    assert onnxpass.load("in.out.onnx").graph.inputs[0].dtype.name == "FLOAT16"


def test_an_overflow_fails_although_the_result_is_right():
    body = '["blocks.0"] a = MatMul(x, w) ["blocks.1"] y = Tanh(a)'
    model = build("(float[N,64] x) => (float[N,64] y)", body, w=np.full((64, 64), 1e3, np.float32))
    Pipeline("convert-precision{float16}")(half := model.clone())
    found = onnxpass.verify(model, half, inputs={"x": np.full((1, 64), 2)}, max_error=1)
    assert (found.verdict, found.first_difference.module) == ("different", "blocks.0")
    assert found.outputs[0].relative_error == 0


def test_nan_is_traced_to_its_module():
    model = stack()
    (broken := model.clone()).graph.initializers["d1"].const_value = as_tensor(
        np.full((64, 64), np.nan, np.float32)
    )
    assert onnxpass.verify(model, broken, max_error=1).first_difference.module == "blocks.1"


@pytest.mark.parametrize("flags", [(), ("--to-functions", "Block"), ("--quantize", "int8")])
def test_calibration_keeps_what_overflows_and_prints_how(command, overflowing, flags):
    onnxpass.save(overflowing, "in.onnx")
    given = ("run", "in.onnx", *flags, "--inputs", "given.npz")
    refused = command(*given, "-p", "convert-precision{float16,ranges=assume}", "--verify")
    assert (refused.status, "blocks.1.fc overflows float16" in refused.out) == (1, True)
    (note,) = json.loads(command(*given, "--precision", "float16", "-o", "a.onnx", "--json").out)["notes"]
    assert "keep=[blocks.1.fc,blocks.1:Relu,blocks.1:MatMul]" in note
    assert command("run", "in.onnx", *shlex.split(note.partition("runtime: ")[2]), "-o", "b.onnx").status == 0
    assert Path("a.onnx").read_bytes() == Path("b.onnx").read_bytes()
    model = onnxpass.load("a.onnx")
    (old,), (new,) = (in_reference(each, FEEDS) for each in (overflowing, model))
    assert np.linalg.norm(new - old) < 0.03 * np.linalg.norm(old)
    assert {name[1] for name, kind in types_of(model).items() if kind == "float"} == {"1"}


def test_calibration_reaches_a_branch_of_a_file_without_modules(command):
    body = """y = If(c) <then_branch = t () => (float[N,64] p) { a = MatMul(x, w) p = Tanh(a) },
        else_branch = e () => (float[N,64] q) { q = MatMul(x, v) }>"""
    model = build("(float[N,64] x, bool c) => (float[N,64] y)", body, w=floats(64, 64, scale=8e3), v=(64, 64))
    onnxpass.save(model, "in.onnx")
    assert command("run", "in.onnx", "--precision", "float16", "--calibrate", "--verify").status == 0
    assert types_of(onnxpass.load("in.out.onnx")) == {"w": "float", "v": "float16"}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--calibrate",), "without --precision"),
        (("--precision", "float16", "--calibrate", "--max-kl", "1"), "without --verify"),
        (("--precision", "float16", "--verify", "--max-error", "1", "--rtol", "1"), "give one kind"),
    ],
)
def test_flags_that_do_not_go_together_are_refused(command, flags, message):
    outcome = command("run", LLAMA, *flags, "--dry-run")
    assert (outcome.status, message in outcome.err) == (2, True)


def test_outputs_names_what_is_compared(command):
    for name, op in (("a", "Relu"), ("b", "Abs")):
        onnxpass.save(
            build("(float[2,4] x) => (float[2,4] y, float[2,4] z)", f"y = Neg(x) z = {op}(x)"), f"{name}.onnx"
        )
    statuses = [
        command("verify", "a.onnx", "b.onnx", "--outputs", names).status for names in ("y", "y,z", "w")
    ]
    assert statuses == [0, 1, 2]


def test_ok_beside_a_large_error_says_why(command, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    for name, tiny in (("a", 1e-9), ("b", 2e-9)):
        model = build("(float[2] x) => (float[2] y)", "y = Mul(x, w)", w=np.float32([1, tiny]))
        onnxpass.save(model, f"{name}.onnx")
    assert re.search(r"1\.00e\+00.*ok: what exceeds rtol", command("verify", "a.onnx", "b.onnx").out)


def test_made_inputs_hold_the_special_tokens_that_overflow(command):
    table = floats(5000, 64)
    table[1] *= 1e4
    body = '["blocks.0"] e = Gather(table, ids) ["blocks.1"] h = MatMul(e, w) ["blocks.2"] y = Tanh(h)'
    onnxpass.save(
        build("(int64[B,N] ids) => (float[B,N,64] y)", body, table=table, w=floats(64, 64)), "in.onnx"
    )
    unmeasured = ("-p", "convert-precision{float16,ranges=assume}")
    assert "blocks.1 overflows" in command("run", "in.onnx", *unmeasured, "--verify").out
    assert command("run", "in.onnx", "--precision", "float16", "--verify").status == 0


def test_a_sum_that_overflows_in_several_layers_is_kept_in_all(command):
    body = " ".join(
        f'["blocks.{i}.fc"] a{i} = Tanh(h{i}) ["blocks.{i}.fc"] b{i} = MatMul(a{i}, w) '
        f'["blocks.{i}"] h{i + 1} = Add(h{i}, b{i})'
        for i in range(5)
    )
    weights = {"v": (64, 64), "w": np.eye(64, dtype=np.float32) * 20000.5}
    model = build("(float[N,64] x) => (float[N,64] h5)", "h0 = MatMul(x, v) " + body, **weights)
    onnxpass.save(model, "in.onnx")
    flags = ("--to-functions", "Block", "--precision", "float16", "--calibrate", "--json")
    report = json.loads(command("run", "in.onnx", *flags).out)["passes"][1]["report"]
    assert "blocks.*:Add" in report["kept"]
