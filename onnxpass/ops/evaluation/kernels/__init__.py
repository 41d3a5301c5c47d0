"""The ops that fold, in numpy. Each is declared with the versions, types and attributes that it allows.

The declarations also drive `tests/ops/test_kernels.py`, which compares each kernel with onnxruntime and
fails if anything that is allowed was not tried. To add an op, declare it and give it a sample there.
"""

from onnxpass.ops.evaluation.kernels import (
    casts,
    elementwise,
    indexing,
    movement,
    products_and_norms,
    reductions,
    resizing,
    windows,
)

KERNELS = {
    op_type: kernel
    for family in (casts, elementwise, indexing, products_and_norms, movement, reductions, resizing, windows)
    for op_type, kernel in family.KERNELS.items()
}
