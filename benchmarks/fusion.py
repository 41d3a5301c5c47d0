"""`--fuse` beside onnxscript's `optimize_for_ort` and onnxruntime.transformers: its time, and latency."""

import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir
import onnxruntime
from onnxscript.rewriter.ort_fusions import optimize_for_ort

import onnxpass
from benchmarks.common import Row

ENCODERS = ("sentence-transformers/all-MiniLM-L6-v2", "google-bert/bert-base-uncased")
LENGTHS, ROUNDS = (128, 512), 7
INPUTS = ["input_ids", "attention_mask", "token_type_ids"]


def rows(llamas: Sequence[Path]) -> list[Row]:
    found = [row for llama in llamas for row in time_to_fuse(llama)]
    for name in ENCODERS:
        with tempfile.TemporaryDirectory() as scratch:
            found += race(name.rpartition("/")[2], make_encoders(name, Path(scratch)))
    return found


def time_to_fuse(llama: Path) -> list[Row]:
    """Both start from the raw export in memory."""
    ours = onnxpass.Pipeline("to-functions{auto},fuse,target{onnxruntime}")
    tools = {
        "onnxpass, with to-functions": (onnxpass.load, ours),
        "optimize_for_ort": (ir.load, optimize_for_ort),
    }
    found = []
    for tool, (load, fuse) in tools.items():
        model, start = load(llama), time.process_time()
        fuse(model)
        found.append(Row(f"Fuse {llama.name}", tool, time.process_time() - start))
    return found


def make_encoders(name: str, folder: Path) -> dict[str, Path]:
    """Each tool gets the kind of export that it was written for."""
    import torch
    import transformers
    from onnxruntime.transformers.optimizer import optimize_model

    class Encoder(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = transformers.AutoModel.from_pretrained(name, attn_implementation="eager")

        def forward(self, input_ids, attention_mask, token_type_ids):
            given = dict(zip(INPUTS, (input_ids, attention_mask, token_type_ids), strict=True))
            return self.model(**given).last_hidden_state

    encoder, example = Encoder().eval(), tuple(map(torch.tensor, feeds(2, 9).values()))
    example[1][1, 5:] = 0
    axes = {port: {0: "batch", 1: "sequence"} for port in INPUTS}
    tools = ("unfused", "onnxpass", "optimize_for_ort", "onnxruntime.transformers")
    files = {tool: folder / f"{index}.onnx" for index, tool in enumerate(tools)}
    onnxpass.export(encoder, example, files["unfused"], input_names=INPUTS, dynamic_axes=axes)
    ours = onnxpass.Pipeline("to-functions{auto},fuse,target{onnxruntime}")
    onnxpass.save(ours(onnxpass.load(files["unfused"])).model, files["onnxpass"])
    shapes = [{0: torch.export.Dim("batch"), 1: torch.export.Dim("sequence", max=512)}] * len(INPUTS)
    program = torch.onnx.export(encoder, example, input_names=INPUTS, dynamic_shapes=shapes, verbose=False)
    ir.save(optimize_for_ort(program.model)[0], files["optimize_for_ort"])
    traced = folder / "traced.onnx"
    torch.onnx.export(encoder, example, traced, input_names=INPUTS, dynamic_axes=axes, dynamo=False)
    config = encoder.model.config
    fused = optimize_model(str(traced), "bert", config.num_attention_heads, config.hidden_size)
    fused.save_model_to_file(str(files["onnxruntime.transformers"]))
    return files


def feeds(batch: int, length: int) -> dict[str, np.ndarray]:
    tokens = np.random.default_rng(0).integers(1000, 20000, (batch, length))
    return dict(zip(INPUTS, (tokens, np.ones_like(tokens), np.zeros_like(tokens)), strict=True))


def race(name: str, files: Mapping[str, Path], rounds: int = ROUNDS) -> list[Row]:
    """The least CPU time of runs on one thread, in shuffled turns."""
    options, order, found = onnxruntime.SessionOptions(), np.random.default_rng(0), []
    options.intra_op_num_threads = 1
    sessions = {tool: onnxruntime.InferenceSession(file, options) for tool, file in files.items()}
    for length in LENGTHS:
        times, results = {tool: [] for tool in sessions}, {}
        for tool in (tool for _ in range(rounds) for tool in order.permutation(list(sessions))):
            start = time.process_time()
            results[tool] = sessions[tool].run(None, feeds(1, length))[0]
            times[tool].append(time.process_time() - start)
        for tool, seconds in zip(times, map(min, times.values()), strict=True):
            error = abs(results[tool] - results["unfused"]).max()
            found.append(
                Row(
                    f"{name}, {length} tokens",
                    tool,
                    seconds,
                    remark=f"{seconds * 1e3:.1f} ms, off by {error:.0e}",
                )
            )
    return found
