"""Comparing the exported model with the eager module, and finding the first module that differs."""

import collections
import dataclasses
import functools
import itertools
import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch

from onnxpass import storage
from onnxpass.errors import OnnxPassError, VerificationError, one_line
from onnxpass.exporter import finishing
from onnxpass.exporter.capture.flat_module import as_tensor
from onnxpass.exporter.capture.module_state import preserved
from onnxpass.exporter.capture.strategies import trace
from onnxpass.exporter.functions import selection
from onnxpass.exporter.functions.from_markers import recorded_at, recorded_calls
from onnxpass.exporter.functions.markers import RESULT
from onnxpass.exporter.inputs import trees
from onnxpass.exporter.inputs.example_sizes import Resizer, Sizes
from onnxpass.exporter.inputs.request import Request, TracedModel
from onnxpass.exporter.messages import module_label, warn
from onnxpass.exporter.verify.eager import as_array, run_eagerly
from onnxpass.framework.base import declared_goal
from onnxpass.measure.compare import Array, compare
from onnxpass.measure.judging import judge
from onnxpass.measure.report import Comparison
from onnxpass.measure.run.pieces import PiecewiseRuntime
from onnxpass.measure.run.runtime import RuntimeFailure
from onnxpass.measure.run.subject import Subject
from onnxpass.measure.settings import Settings
from onnxpass.measure.verify.reasons import runtime_too_old
from onnxpass.pipeline.runner import Pipeline
from onnxpass.pipeline.verifying import Verifier

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class _EagerRun:
    """One set of inputs, and PyTorch's outputs for it."""

    label: str
    values: dict[trees.Path, Any]
    expected: list[Array]


class PyTorchComparison:
    """Verifies an export in two steps: its last exact form against PyTorch, and the result against that form.

    Attributes:
        verifier: The hook that has to see the user's passes.
    """

    def __init__(self, traced: TracedModel, request: Request) -> None:
        self._traced = traced
        self._request = request
        self._is_program = isinstance(request.model, torch.export.ExportedProgram)
        self._resizer = Resizer(request.example, traced.fixed)
        # Only these inputs are known to be valid. The verifier makes others at the sizes that a pass fixes.
        example = _feeds(traced.model, traced, self._resizer.values(self._resizer.sizes))
        is_resized = bool(request.pipeline.declared_goal().sizes)
        self.verifier = Verifier(traced.model, Settings(inputs=None if is_resized else example))

    def verify(self, saved: ir.Model | Path) -> None:
        """Raise `VerificationError` unless the saved model gives PyTorch's results."""
        exact = self.verifier.exact
        if exact is self._traced.model and isinstance(saved, Path):
            exact = storage.load(saved)
        try:
            self._against_pytorch(exact)
        except RuntimeFailure as error:
            raise VerificationError(
                f"onnxruntime cannot load the model, so it is not verified: {error}; a custom op or a plugin "
                "without a body needs an implementation"
            ) from None
        if (verification := self.verifier.finish(saved)) is not None and not verification:
            raise VerificationError(f"after the passes, {verification.reason}")

    def _against_pytorch(self, model: ir.Model) -> None:
        traced, request = self._traced, self._request
        module, training = (
            (request.model.module(), None) if self._is_program else (request.model, request.training)
        )
        trials = _trials(module, request, self._resizer, training)
        names = [value.name or "" for value in model.graph.outputs]
        subject = Subject(model, 0)
        if subject.faulty_kernels:
            raise VerificationError(runtime_too_old(subject.faulty_kernels[0]))
        with subject.open(PiecewiseRuntime()) as session:
            for trial in trials:
                logger.info("verifying %s", trial.label)
                try:
                    results = session.run(_feeds(model, traced, trial.values))
                except RuntimeFailure as error:
                    raise VerificationError(
                        f"{trial.label}, PyTorch runs and the model fails: {error}"
                    ) from None
                if difference := _difference(names, trial.expected, [results[name] for name in names]):
                    culprit = None if self._is_program else _first_module_that_differs(request, trial)
                    place = f"; the first module whose output differs is {culprit}" if culprit else ""
                    raise VerificationError(
                        f"{trial.label}, the model differs from PyTorch in {difference}{place}"
                    )


def _trials(module: Any, request: Request, resizer: Resizer, training: bool | None) -> list[_EagerRun]:
    """Run the module on the example, at a larger size and at size 1. Warns of sizes that it rejects."""

    def run(sizes: Sizes) -> _EagerRun:
        values = resizer.values(sizes)
        where = ", ".join(f"{name}={size}" for name, size in sizes.items())
        expected = run_eagerly(module, request.example, resizer.values(sizes), training)
        return _EagerRun("on the example" if sizes == resizer.sizes else f"at {where}", values, expected)

    def accepted(tries: list[Sizes]) -> Iterator[_EagerRun]:
        for sizes in tries:
            try:
                yield run(sizes)
            except Exception as error:  # The module may reject a size in any way.
                logger.info("the module rejects %s: %s", sizes, one_line(error))

    try:
        trials = [run(resizer.sizes)]
    except Exception as error:
        raise VerificationError(
            f"PyTorch cannot run the example, so nothing is verified: {one_line(error)}"
        ) from error
    larger, ones = resizer.larger(), resizer.ones()
    at_larger = list(itertools.islice(accepted(larger), 1))
    at_one = list(accepted(ones[:1])) or list(accepted(ones[1:]))
    for what, tries, found in (("a larger size", larger, at_larger), ("size 1", ones, at_one)):
        if tries and not found:
            warn(f"the model is not verified at {what}, which the module itself rejects")
    return [*trials, *at_larger, *at_one]


def _feeds(model: ir.Model, traced: TracedModel, values: Mapping[trees.Path, Any]) -> dict[str, Array]:
    pairs = zip(model.graph.inputs, traced.inputs, strict=False)
    return {value.name or "": as_array(as_tensor(values.get(leaf.path, leaf.value))) for value, leaf in pairs}


def _difference(names: Sequence[str], expected: Sequence[Array], actual: Sequence[Array]) -> str | None:
    """Describe the first output that differs, or return None if all agree."""
    if len(expected) != len(actual):
        return f"the number of outputs: {len(actual)} for {len(expected)}"
    for name, old, new in zip(names, expected, actual, strict=True):
        if not (comparison := judge(name, [old], [new], Settings())).close:
            return f"output {name!r} ({_describe(comparison)})"
    return None


def _describe(comparison: Comparison) -> str:
    if comparison.nan_mismatches:
        return f"{comparison.nan_mismatches} elements are NaN or infinite on one side only"
    return comparison.mismatch or f"by up to {comparison.max_abs_error:.3g}"


def _first_module_that_differs(request: Request, trial: _EagerRun) -> str | None:
    """Name the first module whose output differs, by exporting again with all modules' results."""
    modules = {path: selected.module for path, selected in selection.select(request.model, True).items()}
    eager: list[tuple[str, list[Array]]] = []

    def note(path: str, module: torch.nn.Module, args: Any, result: Any) -> None:
        eager.append((path, [as_array(leaf.value) for leaf in trees.tensors(result) if not leaf.is_state]))

    if not modules:
        return None
    with preserved(request.model, training=None):
        for path, module in modules.items():
            module.register_forward_hook(functools.partial(note, path), prepend=True)
        run_eagerly(request.model, request.example, trial.values, request.training)
    try:
        with warnings.catch_warnings(action="ignore"):
            traced = trace(request, modules)
            finishing.apply_names(traced, request)
            watched = _watch(traced.model)
            folded = finishing.finish(traced, request)
            exact = itertools.takewhile(lambda step: declared_goal(step).is_exact, request.pipeline.passes)
            finishing.run_passes(traced.model, dataclasses.replace(request, pipeline=Pipeline(exact)), folded)
        (results,) = PiecewiseRuntime().run(traced.model, [_feeds(traced.model, traced, trial.values)])
    except OnnxPassError as error:
        logger.info("could not find the module that differs: %s", error)
        return None
    outputs = [results[value.name or ""] for value in traced.model.graph.outputs]
    for path, expected in eager:
        places = watched[path].popleft() if watched[path] else None
        if places is not None and not compare(expected, [outputs[place] for place in places]).close:
            return module_label(path, type(modules[path]).__name__)
    return module_label("", type(request.model).__name__)


def _watch(model: ir.Model) -> dict[str, collections.deque[range]]:
    """Add each call's results to the outputs, and return their places there."""
    graph = model.graph
    watched: dict[str, collections.deque[range]] = collections.defaultdict(collections.deque)
    for call in recorded_calls(graph):
        if call.graph is graph:
            start = len(graph.outputs)
            for _, _, value in recorded_at(call.closing, RESULT):
                copy = ir.Value(
                    name=f"onnxpass.watched.{len(graph.outputs)}", type=value.type, shape=value.shape
                )
                graph.append(ir.Node("", "Identity", [value], outputs=[copy]))
                graph.outputs.append(copy)
            watched[call.path].append(range(start, len(graph.outputs)))
    return watched
