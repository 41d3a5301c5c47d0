"""The version of onnxruntime that a model is written for, which need not be the installed one."""

import onnxruntime
import pytest

import onnxpass
from onnxpass import lazy, passes
from tests.passes.fuse.fusing import feeds_for, reasons
from tests.passes.fuse.test_consumers import SIZES, decoder
from tests.passes.optimizing import as_bytes, assert_same, ops, session
from tests.support import LLAMA, needs, results


@pytest.fixture
def pretend_to_be_older(monkeypatch):
    def pretend():
        monkeypatch.setattr(onnxruntime, "__version__", "1.27.0")
        lazy.is_older.cache_clear()

    yield pretend
    lazy.is_older.cache_clear()


@pytest.mark.parametrize(
    ("target", "count"),
    [("onnxruntime,version=1.27", 0), ("genai,version=v1.27.1", 0), ("ort,version=1.28", 1), ("openvino", 1)],
)
def test_attention_is_fused_only_for_a_version_that_gets_it_right(target, count):
    report = onnxpass.Pipeline(f"fuse,target{{{target}}}")(model := decoder()).report.steps[0].report
    assert ops(model)["Attention"] == count
    assert count or "needs onnxruntime 1.28" in reasons(report)


def test_attention_that_a_file_has_is_decomposed_for_an_older_version():
    model = decoder()
    feeds = feeds_for(session(as_bytes(model)), SIZES)
    expected = results(model, feeds)
    onnxpass.Pipeline("fuse,target{onnxruntime,version=1.28}")(model)
    assert ops(model)["Attention"]
    passes.Target("onnxruntime", version="1.23")(model)
    assert not ops(model)["Attention"]
    assert_same(results(model, feeds), expected, 1e-5)


@needs("onnxruntime", "1.32")
@pytest.mark.parametrize("text", ["fuse", "fuse,target{onnxruntime}"])
def test_the_installed_version_does_not_change_the_file(pretend_to_be_older, text):
    first = onnxpass.Pipeline(text)(decoder()).model
    pretend_to_be_older()
    assert as_bytes(onnxpass.Pipeline(text)(decoder()).model) == as_bytes(first)


def test_an_older_installed_version_does_not_judge_what_it_gets_wrong(command, pretend_to_be_older):
    pretend_to_be_older()
    fuse = ("run", LLAMA, "-o", "out.onnx", "--fuse", "--verify", "-p")
    refused = command(*fuse, "target{onnxruntime,version=1.32}")
    assert refused.status == 2
    assert "gets Attention wrong; upgrade it to 1.28" in " ".join(refused.out.split())
    assert command(*fuse, "target{onnxruntime,version=1.27}").status == 0


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("onnxruntime,version=latest", "a release from 1.23 on"),
        ("onnxruntime,version=1.3", "a release from 1.23 on"),
        ("tensorrt,version=10.1", "depends on its version"),
        ("onxruntime", "did you mean 'onnxruntime'"),
    ],
)
def test_a_bad_target_is_refused_before_any_work(text, complaint):
    with pytest.raises(onnxpass.InputError, match=complaint):
        onnxpass.Pipeline(f"target{{{text}}}")
