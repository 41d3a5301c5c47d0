"""Do two models agree, and where do they first differ? The only importer of onnxruntime."""

from typing import TYPE_CHECKING

from onnxpass.lazy import lazy_names

if TYPE_CHECKING:
    from onnxpass.verifier.baseline import Baseline, verify
    from onnxpass.verifier.report import Verification

__all__ = ["Baseline", "Verification", "verify"]

if not TYPE_CHECKING:
    __getattr__, __dir__ = lazy_names(
        __name__, {"Baseline": "baseline", "Verification": "report", "verify": "baseline"}
    )
