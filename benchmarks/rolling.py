"""Compiling and running a rolled model beside the flat file. Times are CPU seconds on one thread."""

import functools
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import onnxruntime

import onnxpass
from benchmarks.common import Row, best_seconds
from benchmarks.large_model import measure, write_large_model

RUN_SIZES = {"a prompt of 128 tokens": (128, 0), "one token after 128": (1, 128)}


def rows(llamas: list[Path]) -> list[Row]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        return [
            *(row for llama in llamas for row in compiling(llama, folder)),
            *running(folder),
            memory(folder),
        ]


def compiling(llama: Path, folder: Path) -> Iterator[Row]:
    for consumer, compile_ in {"tensorrt": _tensorrt, "openvino": _openvino, "onnxruntime": _session}.items():
        forms = {"flat": "optimize", "rolled": "to-functions{auto},optimize,roll"}
        paths = {
            form: _rewritten(llama, f"{text},target{{{consumer}}}", folder / form)
            for form, text in forms.items()
        }
        times = _interleaved({form: functools.partial(compile_, path) for form, path in paths.items()}, 3)
        for form, seconds in times.items():
            gain = f"{times['flat'] / seconds:.1f} times as fast" * (form != "flat")
            yield Row(f"Compile {llama.name} in {consumer}", form, seconds, remark=gain)


def running(folder: Path) -> Iterator[Row]:
    import transformers

    sizes = {"hidden_size": 512, "intermediate_size": 1408, "num_hidden_layers": 16, "num_attention_heads": 8}
    config = transformers.LlamaConfig(**sizes, num_key_value_heads=2, vocab_size=512)
    onnxpass.export_pretrained(transformers.LlamaForCausalLM(config), folder, passes="to-functions{auto}")
    forms = {"flat": "inline-functions", "rolled": "roll", "rolled, stacked state": "roll{stack_state=true}"}
    paths = {form: _rewritten(folder / "model.onnx", text, folder / form) for form, text in forms.items()}
    loads = _interleaved({form: functools.partial(_session, path) for form, path in paths.items()}, 3)
    sessions = {form: _session(path) for form, path in paths.items()}
    for label, (tokens, past) in RUN_SIZES.items():
        runs = {form: functools.partial(s.run, None, _feeds(s, tokens, past)) for form, s in sessions.items()}
        times = _interleaved(runs, 15)
        for form, seconds in times.items():
            remark = f"{seconds * 1e3:.1f} ms; loads in {loads[form] * 1e3:.0f} ms"
            if (slower := seconds - times["flat"]) > 0:
                break_even = (loads["flat"] - loads[form]) / slower
                remark += f"; {seconds / times['flat']:.2f} of flat; breaks even after {break_even:.0f} runs"
            yield Row(f"Run a Llama of width 512 on {label}", form, seconds, remark=remark)


def memory(folder: Path, size: str = "8GiB") -> Row:
    source = write_large_model(folder / "large.onnx", size)
    cost = measure([sys.executable, "-m", "onnxpass", "run", source, "--roll", "-o", folder / "rolled.onnx"])
    return Row(f"Roll a model of {size}", "onnxpass", cost.seconds, cost.peak_mib)


def _interleaved(works: dict[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    times = [
        {
            form: best_seconds(lambda work: work(), lambda w=work: w, 1, time.process_time)
            for form, work in works.items()
        }
        for _ in range(rounds)
    ]
    return {form: min(each[form] for each in times) for form in works}


def _rewritten(source: Path, text: str, stem: Path) -> Path:
    onnxpass.Pipeline(text)(model := onnxpass.load(source))
    onnxpass.save(model, path := stem.with_suffix(".onnx"), external_data=True)
    return path


def _feeds(session: onnxruntime.InferenceSession, tokens: int, past: int) -> dict[str, np.ndarray]:
    feeds = {}
    for port in session.get_inputs():
        if port.type == "tensor(float)":
            shape = [size if isinstance(size, int) else 1 for size in port.shape]
            feeds[port.name] = np.zeros([*shape[:-2], past, shape[-1]], np.float32)
        else:
            feeds[port.name] = np.ones((1, tokens + past * ("mask" in port.name)), np.int64)
    return feeds


def _session(path: Path) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(path, options)


def _openvino(path: Path) -> None:
    sys.modules.setdefault("openvino_telemetry", None)
    import openvino

    openvino.compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1})


@functools.cache
def _tensorrt_builder():
    import tensorrt_rtx as trt

    log = trt.Logger(trt.Logger.INTERNAL_ERROR)
    return trt, log, trt.Builder(log)


def _tensorrt(path: Path) -> None:
    """Parse the model and build an engine for 7 tokens after 8."""
    trt, log, builder = _tensorrt_builder()
    network, config, profile = (
        builder.create_network(0),
        builder.create_builder_config(),
        builder.create_optimization_profile(),
    )
    assert (parser := trt.OnnxParser(network, log)).parse_from_file(str(path)), parser.get_error(0)
    config.num_compute_capabilities = 1
    config.set_compute_capability(trt.ComputeCapability.SM89, 0)
    for value in map(network.get_input, range(network.num_inputs)):
        length = 8 if len(value.shape) > 2 else 15 if "mask" in value.name else 7
        profile.set_shape(
            value.name, *[[2, *(length if size < 0 else size for size in list(value.shape)[1:])]] * 3
        )
    config.add_optimization_profile(profile)
    assert builder.build_serialized_network(network, config) is not None
