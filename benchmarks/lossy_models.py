"""What half precision and quantized weights cost in accuracy, on three pretrained models."""

import contextlib
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnxruntime
import transformers

import onnxpass
from benchmarks.common import Row, sample_text
from benchmarks.large_model import ONNXPASS
from onnxpass.measure.judging import judge
from onnxpass.measure.run.runtime import Runtime
from onnxpass.measure.run.subject import Subject
from onnxpass.measure.settings import Settings

TEXT = sample_text()
PROMPTS = (
    "Translate to German: The weather is cold today, so we will stay at home and read.",
    "Answer the question. Why do leaves change their colour in autumn?",
    "Write a short story about a lighthouse keeper.",
    f"Summarize: {TEXT[:1200]}",
)
FOR_ONNXRUNTIME = ",target{onnxruntime}"


def rows() -> list[Row]:
    found = []
    for name, measure in (
        ("HuggingFaceTB/SmolLM2-135M-Instruct", divergences),
        ("sentence-transformers/all-MiniLM-L6-v2", cosines),
        ("google/flan-t5-small", tokens),
    ):
        with tempfile.TemporaryDirectory() as folder:
            export = [*ONNXPASS, "export", name, "-o", folder, "--to-functions", "auto"]
            subprocess.run(export, check=True, capture_output=True)
            found += (row._replace(task=name.partition("/")[2]) for row in measure(Path(folder)))
    return found


def divergences(folder: Path) -> Iterator[Row]:
    """On 1,024 tokens, with onnxruntime's own optimizations on."""
    ids = transformers.AutoTokenizer.from_pretrained(folder)(TEXT, return_tensors="np").input_ids[:, :1024]
    feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "position_ids": np.arange(1024)[None]}
    expected = _first_output(folder / "model.onnx", feeds)
    for text in ("quantize{int8}", "quantize{int4}", "quantize{int4,int8=lm_head}"):
        for target in ("", FOR_ONNXRUNTIME):
            row, path = _rewritten(folder / "model.onnx", text + target)
            found = judge("", [expected], [_first_output(path, feeds)], Settings(max_kl=1), is_logits=True)
            yield row._replace(
                remark=f"{row.remark}, KL {found.kl_divergence:.4f}, top-1 {found.top1_agreement:.1%}"
            )


def cosines(folder: Path) -> Iterator[Row]:
    """Of the mean-pooled embeddings of 32 lines."""
    lines = [line for line in TEXT.splitlines() if len(line) > 60][:32]
    feeds = dict(transformers.AutoTokenizer.from_pretrained(folder)(lines, padding=True, return_tensors="np"))

    def embed(path: Path) -> np.ndarray:
        sums = (_first_output(path, feeds) * feeds["attention_mask"][..., None]).sum(1)
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)

    expected = embed(folder / "model.onnx")
    for target in ("", FOR_ONNXRUNTIME):
        row, path = _rewritten(folder / "model.onnx", "quantize{int8}" + target)
        yield row._replace(remark=f"{row.remark}, least cosine {(embed(path) * expected).sum(1).min():.5f}")


def tokens(folder: Path) -> Iterator[Row]:
    """Greedy decoding after calibration on made inputs, with each float16 op's result rounded to float16."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    prompts = [dict(tokenizer(prompt, return_tensors="np")) for prompt in PROMPTS]
    parts = [folder / f"{name}_model.onnx" for name in ("encoder", "decoder", "decoder_with_past")]
    made, paths = zip(*(_rewritten(part, "convert-precision{float16}") for part in parts), strict=True)
    expected, actual = _generate(parts, prompts), _generate(paths, prompts)
    same = [len(old) for old, new in zip(expected, actual, strict=True) if old == new]
    remark = f"float32's tokens for {len(same)} of {len(prompts)} prompts ({sum(same)} tokens)"
    yield made[0]._replace(seconds=sum(row.seconds for row in made), remark=remark)


def _generate(parts, prompts) -> list[list[int]]:
    subjects, results = [Subject(part, seed=0) for part in parts], []
    with contextlib.ExitStack() as stack:
        sessions = [stack.enter_context(subject.open(Runtime())) for subject in subjects]

        def step(part: int, feeds: dict) -> dict:
            return sessions[part].run(
                {port.name: feeds[port.name] for port in subjects[part].interface.inputs}
            )

        for prompt in prompts:
            states, ids = step(0, prompt)["last_hidden_state"], [0]
            feeds = {"encoder_hidden_states": states, "encoder_attention_mask": prompt["attention_mask"]}
            while len(ids) <= 40 and ids[-1] != 1:
                outputs = step(min(len(ids), 2), feeds | {"input_ids": np.array([ids[-1:]])})
                feeds |= {
                    name.replace("present", "past_key_values"): array for name, array in outputs.items()
                }
                ids.append(int(outputs["logits"][0, -1].argmax()))
            results.append(ids[1:])
    return results


def _rewritten(source: Path, text: str) -> tuple[Row, Path]:
    start, path = time.process_time(), source.with_suffix(".lossy.onnx")
    onnxpass.Pipeline(text)(model := onnxpass.load(source))
    size = onnxpass.save(model, path).bytes_written
    return Row("", text, time.process_time() - start, remark=f"{size / 1e6:.1f} MB"), path


def _first_output(path: Path, feeds: dict) -> np.ndarray:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    empty = {
        port.name: np.zeros((1, port.shape[1], 0, port.shape[3]), np.float32)
        for port in session.get_inputs()
        if port.name.startswith("past")
    }
    given = {port.name: (empty | feeds)[port.name] for port in session.get_inputs()}
    return session.run([session.get_outputs()[0].name], given)[0]
