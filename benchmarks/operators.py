"""Export the sample calls of PyTorch's operator database, and compare onnxruntime with PyTorch.

python -m benchmarks.operators                       every operator, in float32
python -m benchmarks.operators --dtype int64 pool    the operators with "pool" in their names, on integers

Each model also runs with its floats scaled up, scaled down and rounded, which gives large values, tiny ones,
zeros and ties. The database imports `expecttest`.
"""

import argparse
import collections
import functools
import logging
import multiprocessing
import random
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map_only

import onnxpass
from onnxpass.errors import one_line

# Random, uninitialized, or with more than one right answer.
_NOT_COMPARABLE = (
    "alpha_dropout bernoulli cauchy dropout eig empty exponential fractional geometric jiterator log_normal "
    "lowrank multi_head_attention multinomial normal qr rand resize rrelu svd uniform"
).split()
_FEEDS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "given": torch.clone,
    "large": lambda x: x * 30,
    "tiny": lambda x: x * 1e-6,
    "rounded": lambda x: (x / 4).round(),
}
# These may order equal elements in any way.
_UNSTABLE = ("sort", "kthvalue", "median", "topk")
_VERDICTS = ("wrong", "invalid", "crashed", "refused", "right", "no kernel", "skipped")


class Calls(torch.nn.Module):
    """One call of the operator for each sample. The samples' tensors are the inputs."""

    def __init__(self, op: Any, samples: Sequence[Any]) -> None:
        super().__init__()
        calls = [(sample.input, sample.args, sample.kwargs) for sample in samples]
        self.example = lambda: [
            x.detach().clone(memory_format=torch.contiguous_format) for x in _tensors(calls)
        ]
        self.calls, self.op = lambda: calls, op

    def forward(self, *inputs: torch.Tensor) -> list[torch.Tensor]:
        fresh = iter(inputs)
        calls = tree_map_only(torch.Tensor, lambda _: next(fresh), self.calls())
        return _tensors([self.op(first, *args, **kwargs) for first, args, kwargs in calls])


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _is_comparable(op: Any, sample: Any) -> bool:
    module = Calls(op, [sample])
    try:
        inputs = module.example()
        results = module(*inputs)
    except Exception:
        return False
    is_plain = all(x.layout == torch.strided and not x.is_complex() for x in inputs + results)
    is_random = sample.kwargs.get("dropout_p")
    return bool(inputs and results) and is_plain and not is_random and all(x.numel() for x in inputs)


def _judge(module: Calls, options: argparse.Namespace) -> tuple[str, str]:
    example = module.example()
    names = [f"x{index}" for index in range(len(example))]
    shapes = tuple([torch.export.Dim.AUTO] * x.ndim for x in example) if options.dynamic else None
    try:
        program = onnxpass.export(
            module,
            tuple(example),
            input_names=names,
            dynamic_shapes=shapes,
            opset_version=options.opset,
            dynamo=not options.torchscript,
        )
    except onnxpass.OnnxPassError as error:
        return "refused", str(error).partition(": ")[2][:200]
    except Exception as error:
        return "crashed", one_line(error, 200)
    try:
        onnx.checker.check_model(program.model_proto, full_check=True)
        session = onnxruntime.InferenceSession(program.model_proto.SerializeToString(), _session_options())
        for label, change in _FEEDS.items():
            if label == "rounded" and any(word in module.op.name for word in _UNSTABLE):
                continue
            inputs = [change(x) if x.is_floating_point() else x.clone() for x in example]
            if difference := _difference(module, session, dict(zip(names, inputs, strict=True))):
                return "wrong", f"on {label} inputs, {difference}"
    except onnxruntime.capi.onnxruntime_pybind11_state.NotImplemented:
        return "no kernel", ""
    except Exception as error:
        return "invalid", one_line(error, 300)
    return "right", ""


def _difference(module: Calls, session: Any, inputs: dict[str, torch.Tensor]) -> str | None:
    try:
        expected = [result.detach().numpy() for result in module(*map(torch.clone, inputs.values()))]
    except Exception:  # Outside the operator's domain.
        return None
    actual = session.run(None, {value.name: inputs[value.name].numpy() for value in session.get_inputs()})
    for old, new in zip(expected, actual, strict=True):
        if (old.shape, old.dtype) != (new.shape, new.dtype):
            return f"{new.dtype}{list(new.shape)} for {old.dtype}{list(old.shape)}"
        rtol = {"float16": 2e-2, "float32": 1e-3, "float64": 1e-6}.get(old.dtype.name, 0)
        typical = np.abs(old[np.isfinite(old)].astype(float)).mean() if np.isfinite(old).any() else 0
        is_off = ~np.isclose(new, old, rtol=rtol, atol=rtol * max(typical, 0.01), equal_nan=True)
        if is_off.any():
            return f"{new[is_off][0]} for {old[is_off][0]} ({is_off.sum()} of {old.size})"
    return None


def _session_options() -> Any:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return options


def _sweep(options: argparse.Namespace, index: int) -> tuple[str, str]:
    """The verdict on an operator. A failure is narrowed down to one sample by halving."""
    op = op_db[index]
    samples = list(op.sample_inputs("cpu", getattr(torch, options.dtype)))
    random.Random(options.seed).shuffle(samples)
    samples = [sample for sample in samples[:200] if _is_comparable(op, sample)][: options.samples]
    if not samples:
        return "skipped", ""
    verdict, detail = _judge(Calls(op, samples), options)
    while verdict in ("wrong", "invalid", "crashed") and len(samples) > 1:
        half = len(samples) // 2
        fails = _judge(Calls(op, samples[:half]), options)[0] == verdict
        samples = samples[:half] if fails else samples[half:]
    call = tree_map_only(torch.Tensor, lambda x: x.shape, Calls(op, samples).calls()[0])
    return verdict, f"{detail}; {str(call).replace('torch.Size', '')[:200]}" if len(samples) == 1 else detail


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--dynamic", action="store_true", help="make every axis dynamic")
    parser.add_argument("--opset", type=int)
    parser.add_argument("--samples", type=int, default=24, help="the most for one operator")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--torchscript", action="store_true", help="export with dynamo=False")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable()
    torch.set_num_threads(1)
    chosen = [
        index
        for index, op in enumerate(op_db)
        if getattr(torch, options.dtype) in op.supported_dtypes("cpu")
        and not any(word in op.full_name for word in _NOT_COMPARABLE)
        and any(word in op.full_name for word in options.words or [""])
    ]
    counts = collections.Counter[str]()
    with multiprocessing.get_context("fork").Pool(2, maxtasksperchild=30) as pool:
        verdicts = pool.imap(functools.partial(_sweep, options), chosen)
        for index, (verdict, detail) in zip(chosen, verdicts, strict=True):
            counts[verdict] += 1
            print(f"{op_db[index].full_name}: {verdict} {detail}", flush=True)
    print(", ".join(f"{counts[verdict]} {verdict}" for verdict in _VERDICTS))


if __name__ == "__main__":
    main()
