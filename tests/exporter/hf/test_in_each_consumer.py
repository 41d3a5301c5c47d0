"""What `onnxpass export` writes, with the README's flags, in each program that is to load it."""

import numpy as np
import onnx
import pytest

import onnxpass
from benchmarks import consumers
from benchmarks.architectures import build
from onnxpass.cli import main
from onnxpass.exporter.hf.capture.plans import plan_for
from onnxpass.exporter.hf.loading.source import load
from tests.passes.optimizing import ops
from tests.support import needs

pytestmark = needs("onnxruntime", "1.28")

# Heads of 16 are the narrowest that TensorRT and genai have a fused attention for.
MODELS = {
    "bert": {"hidden_size": 64},
    "resnet": {},
    "llama": {"hidden_size": 64, "head_dim": 16},
    "t5": {"d_kv": 16, "num_layers": 2, "num_decoder_layers": 2},
}
FUSED = ("--to-functions", "auto", "--fuse")
TENSORRT = (*FUSED, "--precision", "float16", "--target", "tensorrt")
SIZES = {"height": 32, "width": 32}


def export(model, folder, *flags):
    model.save_pretrained(folder / "checkpoint")
    assert main(["export", str(folder / "checkpoint"), "-o", str(folder / "out"), *flags]) == 0
    return sorted((folder / "out").glob("*.onnx"))


@pytest.fixture(scope="module", params=MODELS)
def exported(request, tmp_path_factory):
    model = build(request.param, **MODELS[request.param])
    return model, export(model, tmp_path_factory.mktemp(request.param))


def require_an_engine(path):
    from tests.targets.tensorrt.network import Network

    model = onnxpass.load(path)
    assert model.functions and not ops(model).keys() & {"BatchNormalization", "Softmax"}
    network = Network(onnx.load(path))
    assert not network.error

    def size(dim):
        return dim if isinstance(dim, int) else sum(SIZES.get(term, 2) for term in dim.value.split(" + "))

    assert network.builds(
        {value.name: np.empty(list(map(size, value.shape))) for value in model.graph.inputs}
    )


def test_onnxruntime(exported, command):
    for path in exported[1]:
        flags = (*FUSED, "--quantize", "int8", "--target", "onnxruntime", "--verify")
        outcome = command("run", path, *flags, "-o", "out.onnx")
        assert outcome.status == 0, outcome


def test_tensorrt(exported, command):
    for path in exported[1]:
        outcome = command("run", path, *TENSORRT, "-o", "out.onnx")
        assert outcome.status == 0 and "TensorRT rejects" not in outcome.out, outcome
        require_an_engine("out.onnx")


def test_openvino(exported, command, tmp_path):
    model, paths = exported
    for path in paths:
        assert command("run", path, *FUSED, "--target", "openvino", "-o", path.name).status == 0
    parts = {path.stem: tmp_path / path.name for path in paths}
    assert consumers.error_in_openvino(plan_for(load(model)), parts) < 1e-4


def test_tensorrt_straight_from_the_export(tmp_path):
    (path,) = export(build("bert", **MODELS["bert"]), tmp_path, *TENSORRT)
    require_an_engine(path)


def test_genai(tmp_path):
    genai = pytest.importorskip("onnxruntime_genai")
    export(build("llama", **MODELS["llama"]), tmp_path, *FUSED, "--quantize", "int4", "--target", "genai")
    options = genai.GeneratorParams(model := genai.Model(str(tmp_path / "out")))
    options.set_search_options(max_length=6, min_length=6)
    generator = genai.Generator(model, options)
    generator.append_tokens(np.int32([[3, 17, 40]]))
    while not generator.is_done():
        generator.generate_next_token()
    assert len(generator.get_sequence(0)) == 6
