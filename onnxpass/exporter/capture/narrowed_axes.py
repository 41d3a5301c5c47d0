"""Warning of dynamic axes that capture specialized or guarded. Each guard is evaluated at a few likely sizes.

if x.shape[1] > 512: ...   ->   "captured assuming length <= 512 (model.py:9), which is false at size 513"
"""

import contextlib
import functools
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from onnxpass.exporter.blocks.unrolling import unroll_program
from onnxpass.exporter.capture.flat_module import flat_inputs
from onnxpass.exporter.capture.torch_export import Captured
from onnxpass.exporter.errors import ExportWarning, is_library_file, warn
from onnxpass.exporter.inputs.request import Request
from onnxpass.exporter.inputs.resizing import Resizer, Sizes
from onnxpass.exporter.verify.eager import as_array, run_eagerly
from onnxpass.verifier.compare import compare

# A bound above this is an artefact, such as the end of an open slice.
_HUGE = 2**30


class NarrowedAxis(ExportWarning):
    def __init__(self, axis: str, reason: str) -> None:
        super().__init__(axis, reason)
        self.axis, self.reason = axis, reason

    def __str__(self) -> str:
        return f"axis {self.axis!r} was asked to be dynamic, but {self.reason}"


def warn_of_narrowed_axes(request: Request, captured: Captured, decomposed: Any) -> None:
    resizer = Resizer(request.example)
    required = {name for name, axis in resizer.axes.items() if axis.required}
    for name, size in captured.fixed.items():
        if name in required:
            cause = f"{captured.static[name]} it, which " if name in captured.static else ""
            warn(NarrowedAxis(name, f"the model {cause}fixes it at {size}"))

    # Of the axes that share a symbol, one stands for all.
    names: dict[Any, str] = {}
    for name in sorted(captured.symbols, key=lambda name: name not in required):
        names.setdefault(captured.symbols[name], name)
    is_harmless = functools.cache(functools.partial(_agrees_at_size_one, request, captured, decomposed))

    def matters(name: str, size: int, condition: Any, *, from_model: bool) -> bool:
        if size == 1:  # Models and kernels branch on it all the time, mostly to take a shortcut.
            return from_model and not is_harmless(name)
        return from_model or _is_size_limit(condition)

    for name in sorted(required & {name for _, axes in captured.squeezed_axes() for name in axes}):
        warn(NarrowedAxis(name, "the model squeezes it, and the ONNX model keeps it also at size 1"))

    for symbol, name in names.items():
        for condition, file, line in captured.assumptions if name in required else ():
            if symbol not in condition.free_symbols or not condition.free_symbols <= names.keys():
                continue
            from_model = bool(file) and not is_library_file(file)
            sizes = _excluded_sizes(condition, name, names, captured.sizes, resizer)
            if bad := next((s for s in sizes if matters(name, s, condition, from_model=from_model)), None):
                text = condition.xreplace({s: type(s)(n) for s, n in names.items()})
                place = f" ({file}:{line})" if from_model else ""
                warn(
                    NarrowedAxis(
                        name, f"the model was captured assuming {text}{place}, which is false at size {bad}"
                    )
                )
                break


def _agrees_at_size_one(request: Request, captured: Captured, decomposed: Any, axis: str) -> bool:
    """Whether the captured program and the eager module give the same results when the axis has size 1."""
    resizer = Resizer(request.example)
    sizes = resizer.changed({axis: 1})
    inputs = flat_inputs(captured.inputs, resizer.values(sizes))
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            expected = run_eagerly(request.model, request.example, resizer.values(sizes), request.training)
            return compare(
                expected, [as_array(tensor) for tensor in _run(unroll_program(decomposed), inputs)]
            ).close
    except Exception:  # Whichever side failed, nothing shows that the branch is harmless.
        return False


def _run(program: Any, inputs: Sequence[Any]) -> list[Any]:
    """The user's outputs of a decomposed program, without its checks of the inputs' sizes."""
    signature, weights, given = program.graph_signature, program.state_dict | program.constants, iter(inputs)
    values = [next(given) if spec.target is None else weights[spec.target] for spec in signature.input_specs]
    results = zip(signature.output_specs, program.graph_module(*values), strict=True)
    return [result for spec, result in results if spec.kind.name == "USER_OUTPUT"]


def _is_size_limit(condition: Any) -> bool:
    """PyTorch's own kernels also compare sizes with each other to pick a layout, which limits nothing."""
    return len(condition.free_symbols) == 1 and getattr(condition, "rel_op", "!=") != "!="


def _excluded_sizes(
    condition: Any, name: str, names: dict[Any, str], example: Sizes, resizer: Resizer
) -> Iterator[int]:
    """Of a few likely sizes within the axis's declared range, those at which the condition fails."""
    axis = resizer.axes[name]
    near = [abs(int(atom)) for atom in condition.atoms() if atom.is_Integer] + list(example.values())
    likely = {1, 2, 2 * max(near), *(size + step * axis.step for size in near for step in (-1, 0, 1))}
    for size in sorted(likely):
        if max(axis.least, 1) <= size <= (axis.most or _HUGE) and (size - example[name]) % axis.step == 0:
            sizes = example | {name: size}
            sizes = resizer.changed(sizes) if len(condition.free_symbols) > 1 else sizes
            with contextlib.suppress(ZeroDivisionError, TypeError, AssertionError):  # sympy's, on no value.
                if not condition.subs({symbol: sizes[other] for symbol, other in names.items()}):
                    yield size
