"""All that runs a model. It is the only package that imports onnxruntime.

Imports point only up this list, and from all of it to the files beside this one:

    run/         loading a model in onnxruntime, whole or in pieces
    inputs/      reading and generating inputs
    explain/     finding where two models differ
    verify/      deciding whether they agree
    calibrate/   showing activations to a pass
    profile/     timing each module
"""

from typing import TYPE_CHECKING

from onnxpass.lazy import lazy_names

if TYPE_CHECKING:
    from onnxpass.measure.report import Verification
    from onnxpass.measure.verify.baseline import Baseline

__all__ = ["Baseline", "Verification"]

if not TYPE_CHECKING:
    __getattr__, __dir__ = lazy_names(__name__, {"Baseline": "verify.baseline", "Verification": "report"})
