"""Real models in transformers.js, in headless Chromium on one thread of wasm.

It needs `.ci/browser`, espeak-ng for a recording, and scikit-image for a photo.
"""

import importlib.util
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

import huggingface_hub
import numpy as np
import onnxruntime
import PIL.Image
import torch
import transformers

import onnxpass
from benchmarks.common import Row, sample_text
from onnxpass.measure.inputs.raw import read_sound
from tests.web.serving import Web, web_page

_EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
_PEER = "Xenova/all-MiniLM-L6-v2"
_CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"
_DECODER_FORMS = {
    "float32": "",
    "int8": "quantize{int8},",
    "int8, dynamic activations": "quantize{int8,activations=dynamic},",
    "int8 in blocks": "quantize{int8,block=32},",
    "int4": "quantize{int4},",
}
# The seconds of each folder's pipeline, called in turns, and its result.
_EMBED = """async ({ transformers }, folders, texts, rounds) => {
    const pipes = [];
    for (const folder of folders) pipes.push(await transformers.pipeline('feature-extraction', folder));
    const runs = pipes.map(() => ({ times: [] }));
    for (let round = 0; round < rounds; round++) {
        for (const [index, pipe] of pipes.entries()) {
            const start = performance.now();
            const result = await pipe(texts, { pooling: 'mean', normalize: true });
            runs[index].times.push((performance.now() - start) / 1000);
            runs[index].result = result.tolist();
        }
    }
    for (const pipe of pipes) await pipe.dispose();
    return runs;
}"""
# For each folder, the seconds of each step of its generations, which take turns.
_STEPS = """async ({ transformers }, folders, text) => {
    const pipes = [];
    for (const folder of folders) pipes.push(await transformers.pipeline('text-generation', folder));
    const runs = pipes.map(() => []);
    for (let round = 0; round < 5; round++) {
        for (const [index, pipe] of pipes.entries()) {
            const marks = [];
            const streamer = { put: () => marks.push(performance.now() / 1000), end() {} };
            const inputs = pipe.tokenizer(text, { truncation: true, max_length: 64 });
            await pipe.model.generate({ ...inputs, max_new_tokens: 9, min_new_tokens: 9, streamer });
            runs[index].push(marks.slice(1).map((mark, step) => mark - marks[step]));
        }
    }
    for (const pipe of pipes) await pipe.dispose();
    return runs;
}"""


def rows() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as scratch, web_page() as web:
        for measure in (_embeddings, _decoders, _speech, _vision):
            yield from measure(web, Path(tempfile.mkdtemp(dir=scratch)))


def _export(name: str, folder: Path, lossy: str = "") -> Path:
    """Export the model, and return its largest graph's file."""
    passes = f"to-functions{{auto}},fuse,{lossy}target{{transformers.js}}"
    parts = onnxpass.export_pretrained(name, folder, passes=passes).parts
    return max(parts, key=lambda part: part.bytes_written).files[0]


def _size(model: Path) -> str:
    return f"{sum(file.stat().st_size for file in model.parent.iterdir()) / 1e6:.2f} MB"


def _embeddings(web: Web, scratch: Path) -> Iterator[Row]:
    models = {
        "onnxpass, float32": _export(_EMBEDDER, scratch / "fp32"),
        "onnxpass, int8": _export(_EMBEDDER, scratch / "q8", "quantize{int8},"),
    }
    models[_PEER] = shutil.copytree(scratch / "q8", scratch / "peer") / "onnx/model_quantized.onnx"
    shutil.copy(huggingface_hub.hf_hub_download(_PEER, "onnx/model_quantized.onnx"), models[_PEER])
    folders = [web.serve(model.parents[1]) for model in models.values()]
    lines = [line for line in sample_text().splitlines() if len(line) > 80]
    for task, texts, rounds in (("one line", lines[:1], 60), ("16 lines", lines[:16], 12)):
        runs = web.script(_EMBED, folders, texts, rounds)
        for (label, model), run in zip(models.items(), runs, strict=True):
            seconds = float(np.median(run["times"]))
            distance = 1 - np.sum(np.multiply(run["result"], runs[0]["result"]), 1).mean()
            remark = f"{seconds * 1e3:.1f} ms, cosine distance {abs(distance):.4f}, {_size(model)}"
            yield Row(f"MiniLM, {task}", label, seconds, remark=remark)


@torch.no_grad()
def _decoders(web: Web, scratch: Path) -> Iterator[Row]:
    text = sample_text()
    ids = transformers.AutoTokenizer.from_pretrained(_CHAT)(text, return_tensors="pt").input_ids[:, :512]
    model = transformers.AutoModelForCausalLM.from_pretrained(_CHAT, dtype=torch.float32)
    expected = model(ids).logits.log_softmax(-1)
    paths = {label: _export(_CHAT, scratch / label, lossy) for label, lossy in _DECODER_FORMS.items()}
    web.reload()
    runs = web.script(_STEPS, [web.serve(path.parents[1]) for path in paths.values()], text)
    web.reload()  # That frees the page's memory.
    for (label, path), steps in zip(paths.items(), np.array(runs), strict=True):
        divergence = (expected.exp() * (expected - _logits(path, ids).log_softmax(-1))).sum(-1).mean()
        remark = f"{np.median(steps[:, 1:]) * 1e3:.0f} ms a token, KL divergence {abs(divergence):.4f}"
        yield Row(
            "SmolLM2, a prompt of 64 tokens", label, np.median(steps[:, 0]), remark=f"{remark}, {_size(path)}"
        )


def _logits(path: Path, ids: torch.Tensor) -> torch.Tensor:
    """Run a decoder in the native onnxruntime, whose integer kernels compute the same."""
    session = onnxruntime.InferenceSession(path)
    feeds = {
        "input_ids": ids.numpy(),
        "attention_mask": np.ones_like(ids),
        "position_ids": np.arange(ids.shape[1])[None],
        "num_logits_to_keep": np.array(0),
    }
    past = (port for port in session.get_inputs() if port.name not in feeds)
    feeds |= {port.name: np.zeros((1, port.shape[1], 0, port.shape[3]), np.float32) for port in past}
    return torch.from_numpy(session.run(["logits"], feeds)[0])


def _answers(
    web: Web, name: str, task: str, folder: Path, script: str, given: object, wanted: str
) -> Iterator[Row]:
    """Export float32 and int8, and say whether the script's answer is the wanted one."""
    passes = "to-functions{auto},fuse,target{transformers.js}"
    onnxpass.export_pretrained(name, folder, passes=passes, types="fp32,q8")
    timed = f"""async (...given) => {{
        const start = performance.now();
        return [await ({script})(...given), (performance.now() - start) / 1000];
    }}"""
    for dtype in ("fp32", "q8"):
        answer, seconds = web.with_pipeline(task, folder, timed, given, dtype=dtype)
        verdict = "PyTorch's" if answer == wanted else f"not PyTorch's {wanted!r}"
        yield Row(name, dtype, seconds, remark=f"{answer!r}, {verdict}")


def _speech(web: Web, scratch: Path) -> Iterator[Row]:
    name = "openai/whisper-tiny"
    recording = scratch / "speech.wav"
    subprocess.run(
        ["espeak-ng", "-s", "140", "-w", recording, "The water is cold in the morning."], check=True
    )
    sound = read_sound(recording, 16_000)
    processor = transformers.AutoProcessor.from_pretrained(name)
    features = processor(sound, sampling_rate=16_000, return_tensors="pt")
    tokens = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(name).generate(**features, language="en")
    wanted = processor.batch_decode(tokens, skip_special_tokens=True)[0]
    script = "async (pipe, _, sound) => (await pipe(new Float32Array(sound), { language: 'en' })).text"
    yield from _answers(
        web, name, "automatic-speech-recognition", scratch / "out", script, sound.tolist(), wanted
    )


def _vision(web: Web, scratch: Path) -> Iterator[Row]:
    name = "google/vit-base-patch16-224"
    photos = Path(importlib.util.find_spec("skimage").origin).with_name("data")
    classify = transformers.pipeline("image-classification", name)
    wanted = classify(PIL.Image.open(photos / "chelsea.png"))[0]["label"]
    script = "async (pipe, _, photo) => (await pipe(photo))[0].label"
    url = f"/{web.serve(photos)}/chelsea.png"
    yield from _answers(web, name, "image-classification", scratch / "out", script, url, wanted)
