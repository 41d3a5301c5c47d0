"""Estimating how much each module's rounding adds to the error of the model's outputs.

The float model runs once for each of a few groups of modules, with noise as large as the group's rounding
errors on its results. All trials go through the model together, so each weight is read once. Within a group,
modules share the damage by their own relative errors.
"""

import dataclasses
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from onnxpass.graph.scopes import scope_of, without_indices
from onnxpass.graph.walking import all_nodes
from onnxpass.measure.calibrate.calibrating import Calibrating, vocabularies_of
from onnxpass.measure.judging import is_logits, relative_error
from onnxpass.measure.run.pieces import Arrays
from onnxpass.passes.quantize.calibration.layers import Layer
from onnxpass.passes.quantize.sites import Matrix
from onnxpass.tensors.tiles import Array

_MOST_TRIALS = 24
_SAMPLES = 2
# A selector of such a text means just that path.
_PLAIN_PATH = re.compile(r"[\w./-]+")


@dataclasses.dataclass(eq=False)
class RankedModule:
    """The layers that one selector names, with those that share their matrices.

    Attributes:
        loss: The squared relative error that they add to the outputs.
        pattern: The selector with `*` for layers' numbers, if that names only modules that were ranked.
    """

    selector: str
    layers: list[Layer] = dataclasses.field(default_factory=list)
    loss: float = 0.0
    pattern: str | None = None


def rank_modules(
    model: ir.Model, noise: Mapping[Layer, Array], calibrating: Calibrating
) -> list[RankedModule]:
    """Return the modules of the flattened float model that hold these layers, the most harmful first."""
    modules = _modules(noise)
    _set_patterns(modules, model)
    trials = _trials(modules)
    runner = _Trials(
        model, noise, [[layer for module in trial for layer in module.layers] for trial in trials]
    )
    runner.run(calibrating)
    for trial, loss in zip(trials, runner.losses, strict=True):
        shares = [sum(runner.own_errors[layer] for layer in module.layers) for module in trial]
        for module, share in zip(trial, shares, strict=True):
            module.loss = loss * share / (sum(shares) or 1)
    return sorted(modules, key=lambda module: -module.loss)


def shortened(selectors: Iterable[str], modules: Iterable[RankedModule]) -> list[str]:
    """Return the selectors, with `*` for the layers' numbers where that names no other module."""
    chosen = set(selectors)
    alike = defaultdict(set)
    for module in modules:
        alike[module.pattern or module.selector].add(module.selector)
    for pattern, members in alike.items():
        if len(members) > 1 and members <= chosen:
            chosen = chosen - members | {pattern}
    return sorted(chosen)


def _set_patterns(modules: Sequence[RankedModule], model: ir.Model) -> None:
    """Give the modules their patterns. A node's name gets none, since `*` matches only paths."""
    paths = {frame.path for node in all_nodes(model) for frame in scope_of(node)}
    too_wide = {without_indices(path) for path in paths - {module.selector for module in modules}}
    for module in modules:
        if module.selector in paths and without_indices(module.selector) not in too_wide:
            module.pattern = without_indices(module.selector)


def _modules(layers: Collection[Layer]) -> list[RankedModule]:
    """Group the layers by the outermost module that has a layer of its own, or else by their node's name."""
    scopes = {layer: [frame.path for frame in scope_of(layer.node)[1:]] for layer in layers}
    owners = {paths[-1] for paths in scopes.values() if paths and _PLAIN_PATH.fullmatch(paths[-1])}
    by_selector: dict[str, RankedModule] = {}
    by_matrix: dict[Matrix, RankedModule] = {}
    for layer in layers:
        selector = next((path for path in scopes[layer] if path in owners), layer.site.name)
        module = by_matrix.get(layer.matrix) or by_selector.setdefault(selector, RankedModule(selector))
        module.layers.append(layer)
        by_matrix[layer.matrix] = module
    return list(by_selector.values())


def _trials(modules: Sequence[RankedModule]) -> list[list[RankedModule]]:
    """Return groups of modules: each alone if there are few, and else by their role and then their depth."""
    roles = defaultdict(list)
    for module in modules:
        roles[without_indices(module.selector)].append(module)
    if len(modules) <= _MOST_TRIALS or len(roles) > _MOST_TRIALS:
        return _parts(modules, _MOST_TRIALS)
    return [part for members in roles.values() for part in _parts(members, _MOST_TRIALS // len(roles))]


def _parts(modules: Sequence[RankedModule], most: int) -> list[list[RankedModule]]:
    count = min(most, len(modules))
    return [
        list(modules[at * len(modules) // count : (at + 1) * len(modules) // count]) for at in range(count)
    ]


class _Trials:
    """Runs each sample clean, and then with noise on each group of layers.

    Attributes:
        losses: For each group, the squared relative error of the outputs.
        own_errors: For each layer, the squared relative error of its own results.
    """

    def __init__(
        self, model: ir.Model, noise: Mapping[Layer, Array], groups: Sequence[Sequence[Layer]]
    ) -> None:
        self.losses = [0.0] * len(groups)
        self.own_errors: dict[Layer, float] = defaultdict(float)
        self._model = model
        self._noise = noise
        self._trial_of = {layer: trial for trial, layers in enumerate(groups, 1) for layer in layers}
        self._rng = np.random.default_rng(0)
        vocabularies = vocabularies_of(model)
        logits = [v for v in model.graph.outputs if is_logits(v.name or "", _sizes(v), vocabularies)]
        self._are_logits = bool(logits)
        self._outputs = set(logits or model.graph.outputs)

    def run(self, calibrating: Calibrating) -> None:
        count = len(self.losses) + 1
        samples = [sample for sample in calibrating.split.calibrating[:_SAMPLES] for _ in range(count)]
        layers = {layer.node: layer for layer in self._noise}
        watched = self._outputs | {node.outputs[0] for node in layers}
        for nodes, runs in calibrating.walk("ranking modules", self._model, samples, watched, layers):
            outputs = [value for node in nodes for value in node.outputs if value in self._outputs]
            clean: Arrays = {}
            for index, arrays in runs:
                trial = index % count
                if nodes[-1] in layers:
                    self._disturb(layers[nodes[-1]], arrays, trial)
                if trial:
                    self.losses[trial - 1] += sum(self._loss(clean[v], arrays[v]) for v in outputs)
                else:
                    clean = {value: arrays[value] for value in outputs}

    def _disturb(self, layer: Layer, arrays: Arrays, trial: int) -> None:
        value, axis = layer.output
        result = arrays.get(value)
        if result is None or not result.size:
            return
        variances = self._noise[layer]
        if not trial:
            energy = float(np.square(result, dtype=np.float32).mean())
            self.own_errors[layer] += float(variances.mean()) / (energy or 1)
        elif trial == self._trial_of[layer]:
            spread = np.sqrt(variances, dtype=np.float32).reshape(-1, *[1] * (result.ndim - 2) * (axis == 1))
            noise = self._rng.standard_normal(result.shape, np.float32) * spread
            arrays[value] = (result + noise).astype(result.dtype)

    def _loss(self, clean: object, noisy: object) -> float:
        if not isinstance(clean, np.ndarray) or not isinstance(noisy, np.ndarray) or clean.dtype.hasobject:
            return 0.0
        if clean.shape != noisy.shape:
            return 1.0
        if self._are_logits and clean.ndim and clean.shape[-1] > 1:  # An offset changes no probability.
            clean, noisy = (logits - logits.mean(-1, keepdims=True) for logits in (clean, noisy))
        return min(relative_error(clean, noisy), 1e3) ** 2


def _sizes(value: ir.Value) -> list[int]:
    return [size if isinstance(size, int) else -1 for size in value.shape or ()]
