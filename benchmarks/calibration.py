"""Quantizing with data, beside onnxruntime's quantizer. It needs scikit-image, for its photos."""

import importlib.util
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import PIL.Image
import tokenizers
from onnxruntime import quantization

import onnxpass
from benchmarks.common import Row, sample_text
from benchmarks.large_model import ONNXPASS, usage_of
from onnxpass.measure.judging import judge
from onnxpass.measure.settings import Settings

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# No photo is in both.
CALIBRATION_PHOTOS = "motorcycle_left.png chelsea.png ihc.png camera.png brick.png clock_motion.png".split()
UNSEEN_PHOTOS = "astronaut.png hubble_deep_field.jpg coffee.png grass.png rocket.jpg coins.png".split()
PEER_WEIGHTS = {
    "int8 weights": {},
    "7-bit weights": {"reduce_range": True},
    "uint8 weights": {"weight_type": quantization.QuantType.QUInt8},
}
PERCENTILE = {
    "calibrate_method": quantization.CalibrationMethod.Percentile,
    "extra_options": {"CalibPercentile": 99.99},
}
FOR_ONNXRUNTIME = "target{onnxruntime}"


def rows() -> list[Row]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        found = [*memory(folder), *resnet(_exported("microsoft/resnet-50", folder / "resnet"), folder)]
        found += minilm(_exported("sentence-transformers/all-MiniLM-L6-v2", folder / "minilm"), folder)
        flags = "--to-functions", "auto", "--quantize", "int4", "--calibrate"
        usage = usage_of([*ONNXPASS, "export", SMOL, "-o", folder / "int4", *flags])
        found.append(Row("SmolLM2, export", "--quantize int4 --calibrate", usage.cpu_seconds, usage.peak_mib))
        return [*found, *smollm(_exported(SMOL, folder / "smol"), folder / "int4" / "model.onnx", folder)]


def resnet(source: Path, scratch: Path) -> Iterator[Row]:
    """16 crops calibrate, and 18 of other photos judge. Each side's logits are centred."""
    samples, unseen = _crops(CALIBRATION_PHOTOS, 16), _crops(UNSEEN_PHOTOS, 18)
    flat = _rewritten(source, scratch / "flat.onnx", "inline-functions,optimize")
    step = onnxpass.passes.Quantize("int8", activations="int8", data=samples)
    paths = {"float32": flat, "onnxpass": _rewritten(source, scratch / "ours.onnx", step, FOR_ONNXRUNTIME)}
    for label, options in (PEER_WEIGHTS | {"int8 weights, percentiles": PERCENTILE}).items():
        paths[f"quantize_static, {label}"] = path = scratch / f"{label}.onnx"
        unsigned = quantization.QuantType.QUInt8
        quantization.quantize_static(
            flat, path, _Reader(samples), per_channel=True, activation_type=unsigned, **options
        )

    def logits(session: onnxruntime.InferenceSession) -> np.ndarray:
        found = np.concatenate([session.run(None, feeds)[0] for feeds in unseen])
        return found - found.mean(1, keepdims=True)

    return _side_by_side("ResNet-50, one image", paths, logits, unseen[0])


def minilm(source: Path, scratch: Path) -> Iterator[Row]:
    """The embeddings of 48 lines judge. Both tools get the fused model."""
    tokenizer = tokenizers.Tokenizer.from_file(str(source.with_name("tokenizer.json")))
    tokenizer.no_padding()

    def feeds_of(text: str) -> dict:
        ids = np.array([tokenizer.encode(text).ids[:128]])
        return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}

    lines = [feeds_of(line) for line in sample_text().splitlines() if len(line) > 60][:48]
    samples = [feeds_of(paragraph) for paragraph in _legal_text().split("\n\n")[:24]]
    flat = _rewritten(source, scratch / "flat.onnx", "fuse", FOR_ONNXRUNTIME, "inline-functions")
    paths = {"float32": flat}
    for label, kind, data in (
        ("dynamic", "dynamic", None),
        ("dynamic, data", "dynamic", samples),
        ("int8", "int8", samples),
    ):
        step = onnxpass.passes.Quantize("int8", activations=kind, data=data)
        paths[f"onnxpass, {label}"] = _rewritten(
            source, scratch / f"{label}.onnx", "fuse", step, FOR_ONNXRUNTIME
        )
    for label, options in PEER_WEIGHTS.items():
        paths[f"quantize_dynamic, {label}"] = path = scratch / f"{label}.onnx"
        chosen = {"op_types_to_quantize": ["MatMul", "Gather"], "extra_options": {"DefaultTensorType": 1}}
        quantization.quantize_dynamic(flat, path, per_channel=True, **chosen, **options)

    def embeddings(session: onnxruntime.InferenceSession) -> np.ndarray:
        return np.concatenate([session.run(["sentence_embedding"], feeds)[0] for feeds in lines])

    return _side_by_side("MiniLM, 128 tokens", paths, embeddings, feeds_of(sample_text()))


def smollm(source: Path, calibrated: Path, scratch: Path) -> Iterator[Row]:
    """The KL divergence from float32 on the first 1,024 tokens of each text."""
    tokenizer = tokenizers.Tokenizer.from_file(str(source.with_name("tokenizer.json")))
    texts = [np.array([tokenizer.encode(text).ids[:1024]]) for text in (sample_text(), _legal_text())]
    expected = _logits(source, texts)
    plain = _rewritten(source, scratch / "plain.onnx", "quantize{int4}")
    for label, path in (("to nearest", plain), ("--calibrate", calibrated)):
        pairs = zip(expected, _logits(path, texts), strict=True)
        found = [judge("", [old], [new], Settings(max_kl=1), is_logits=True) for old, new in pairs]
        figures = ", ".join(
            f"KL {each.kl_divergence:.3f} (top-1 {each.top1_agreement:.0%})" for each in found
        )
        yield Row("SmolLM2, technical and legal text", label, 0, remark=f"{_size(path)}, {figures}")


def memory(scratch: Path) -> Iterator[Row]:
    """Residual blocks of one matrix of 4 MiB, on samples of 128 rows."""
    rng = np.random.default_rng(0)
    for layers, count in ((4, 16), (40, 16), (4, 160)):
        data = scratch / f"data{count}"
        data.mkdir(exist_ok=True)
        for index in range(count):
            np.savez(data / f"{index}.npz", h0=rng.standard_normal((128, 1024), np.float32))
        steps = " ".join(f"a{i} = MatMul(h{i}, w{i}) h{i + 1} = Add(a{i}, h{i})" for i in range(layers))
        signature = f"(float[N,1024] h0) => (float[N,1024] h{layers})"
        model = onnx.parser.parse_model(
            f'<ir_version: 10, opset_import: ["": 21]> g {signature} {{ {steps} }}'
        )
        weights = (rng.standard_normal((1024, 1024), np.float32) / 200 for _ in range(layers))
        model.graph.initializer.extend(
            onnx.numpy_helper.from_array(w, f"w{i}") for i, w in enumerate(weights)
        )
        path = scratch / f"chain{layers}x{count}.onnx"
        onnx.save(model, path, save_as_external_data=True, location=f"{path.name}.data")
        usage = usage_of([*ONNXPASS, "run", path, "--quantize", "int4", "--calibration-data", data])
        yield Row(f"{layers} layers, {count} samples", "--quantize int4", usage.cpu_seconds, usage.peak_mib)


class _Reader(quantization.CalibrationDataReader):
    def __init__(self, samples: list[dict]) -> None:
        self._samples = iter(samples)

    def get_next(self) -> dict | None:
        return next(self._samples, None)


def _side_by_side(task: str, paths: dict[str, Path], results, timed: dict) -> Iterator[Row]:
    """Yield each model's least CPU time in interleaved runs, and its mean cosine distance from float32."""
    sessions = {label: _session(path) for label, path in paths.items()}
    times = dict.fromkeys(sessions, np.inf)
    for _ in range(15):
        for label, session in sessions.items():
            start = time.process_time()
            session.run(None, timed)
            times[label] = min(times[label], time.process_time() - start)
    found = {label: results(session) for label, session in sessions.items()}
    directions = {label: rows / np.linalg.norm(rows, axis=1, keepdims=True) for label, rows in found.items()}
    for label, own in directions.items():
        distance = 1 - (own * directions["float32"]).sum(1).mean()
        remark = f"{times[label] * 1e3:.1f} ms, cosine distance {distance:.4f}, {_size(paths[label])}"
        yield Row(task, label, times[label], remark=remark)


def _crops(names: list[str], count: int) -> list[dict]:
    folder = Path(importlib.util.find_spec("skimage").origin).with_name("data")
    rng = np.random.default_rng(0)
    samples = []
    for index in range(count):
        photo = PIL.Image.open(folder / names[index % len(names)]).convert("RGB")
        side = int(min(photo.size) * rng.uniform(0.5, 1))
        left, top = (rng.integers(size - side + 1) for size in photo.size)
        pixels = np.asarray(photo.resize((224, 224), box=(left, top, left + side, top + side))) / 255
        pixels = (pixels - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
        samples.append({"pixel_values": pixels.transpose(2, 0, 1)[None].astype(np.float32, order="C")})
    return samples


def _legal_text() -> str:
    paragraphs = (Path(__file__).parent.parent / "LICENSE").read_text(encoding="utf-8").split("\n\n")
    return "\n\n".join(" ".join(paragraph.split()) for paragraph in paragraphs)


def _logits(path: Path, texts: list[np.ndarray]) -> list[np.ndarray]:
    session = _session(path)
    pasts = (port for port in session.get_inputs() if port.name.startswith("past"))
    empty = {port.name: np.zeros((1, port.shape[1], 0, port.shape[3]), np.float32) for port in pasts}
    feeds = (
        {"input_ids": ids, "attention_mask": np.ones_like(ids), "position_ids": np.arange(ids.size)[None]}
        for ids in texts
    )
    return [session.run(["logits"], empty | one)[0] for one in feeds]


def _exported(name: str, folder: Path) -> Path:
    command = [*ONNXPASS, "export", name, "-o", folder, "--to-functions", "auto"]
    subprocess.run(command, check=True, capture_output=True)
    return folder / "model.onnx"


def _rewritten(source: Path, path: Path, *steps: object) -> Path:
    model = onnxpass.load(source)
    onnxpass.Pipeline(*steps)(model)
    onnxpass.save(model, path)
    return path


def _session(path: Path) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(path, options)


def _size(path: Path) -> str:
    return f"{sum(file.stat().st_size for file in path.parent.glob(path.name + '*')) / 1e6:.0f} MB"
