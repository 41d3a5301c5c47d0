"""What each PyTorch operator becomes in ONNX.

onnxscript's translations are right for the usual arguments, and silently wrong for some others. So a call
takes the first of these ways that is open to it:

1. the user's translation;
2. a correction whose condition holds, which rewrites the call into other PyTorch operators;
3. onnxscript's translation, if the operator is in `allowed.py`;
4. PyTorch's own decomposition;
5. a refusal.

    avg_pool2d(x, 2)                       AveragePool(x)
    avg_pool2d(x, 2, divisor_override=1)   avg_pool2d(x, 2) * 4, and then Mul(AveragePool(x), 4)

`benchmarks/operators.py` compares the outcome with PyTorch, over its database of sample calls.
"""

from onnxpass.exporter.translate.operators import (
    arguments,  # noqa: F401
    attention,  # noqa: F401
    complex_numbers,  # noqa: F401
    determinants,  # noqa: F401
    elementwise,  # noqa: F401
    factories,  # noqa: F401
    indexing,  # noqa: F401
    neural,  # noqa: F401
    pooling,  # noqa: F401
    reductions,  # noqa: F401
    resampling,  # noqa: F401
    rounded_sizes,  # noqa: F401
)
from onnxpass.exporter.translate.operators.registry import Operators

__all__ = ["Operators"]
