"""The variants of one capture, such as its float and its quantized model, which go into one folder."""

import functools
import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import onnx_ir as ir

from onnxpass.errors import InputError
from onnxpass.exporter.hf.verification import joined, labelled
from onnxpass.graph.weights import stored_tensors
from onnxpass.measure.report import Verification
from onnxpass.pipeline.runner import PassRun
from onnxpass.tensors import recipes


class Variant(NamedTuple):
    """What one pipeline made of the captured parts.

    Attributes:
        files: The models, by their path in the folder.
        steps: The passes that ran on each, likewise.
        notes: The target's.
    """

    files: Mapping[str, ir.Model]
    steps: Mapping[str, Sequence[PassRun]]
    notes: Sequence[str]
    verification: Verification | None


def files_of_all(variants: Mapping[str, Variant]) -> dict[str, ir.Model]:
    """Return all models by their paths. Raises `InputError` if two variants have the same."""
    owners: dict[str, str] = {}
    for name, variant in variants.items():
        for path in variant.files:
            if owners.setdefault(path, name) != name:
                raise InputError(f"this model's types {owners[path]} and {name} are both {path}; keep one")
    return {path: variants[name].files[path] for path, name in owners.items()}


def verification_of_all(variants: Mapping[str, Variant]) -> Verification | None:
    """Return the variants' verifications under the worst verdict, or None if they were not verified."""
    found = {name: each.verification for name, each in variants.items() if each.verification is not None}
    if len(found) < 2:
        return next(iter(found.values()), None)
    several = [labelled(name, verification) for name, verification in found.items()]
    return joined(several[0], several)


def digest_later(task: str, models: Iterable[ir.Model]) -> Callable[[], str]:
    """Return a function that hashes the task and the weights that the models have now, in any order."""
    stored = (tensor for model in models for _, tensor in stored_tensors(model))
    weights = [tensor for tensor in stored if tensor.dtype.is_floating_point() and len(tensor.shape) > 0]
    return functools.partial(_digest, task, weights)


def _digest(task: str, weights: Iterable[recipes.Tensor]) -> str:
    digests = {task.encode()}
    for weight in weights:
        digest = hashlib.sha256()
        for piece in recipes.pieces(weight):
            digest.update(piece.tobytes())
        digests.add(digest.digest())
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()[:32]
