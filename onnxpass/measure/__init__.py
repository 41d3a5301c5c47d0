"""All that runs a model: verifying, explaining and calibrating. The only importer of onnxruntime."""

from typing import TYPE_CHECKING

from onnxpass.lazy import lazy_names

if TYPE_CHECKING:
    from onnxpass.measure.report import Verification
    from onnxpass.measure.verify.baseline import Baseline

__all__ = ["Baseline", "Verification"]

if not TYPE_CHECKING:
    __getattr__, __dir__ = lazy_names(__name__, {"Baseline": "verify.baseline", "Verification": "report"})
