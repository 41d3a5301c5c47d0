"""Which weights a half-precision export keeps in float32, and which float16 cannot hold."""

import re
from collections.abc import Container
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from onnxpass.errors import InputError
from onnxpass.exporter.hf import transformers_private
from onnxpass.exporter.weights.stored import Stored
from onnxpass.tensors import recipes
from onnxpass.tensors.tiles import Array

_FIRST_TO_OVERFLOW = 65520
# The least bfloat16 that overflows is 65,536. Positive floats are ordered as their bits are.
_BFLOAT16_OVERFLOW, _BFLOAT16_SIZE = 0x4780, 0x7FFF


def dtype_for(model: Any, weight_name: str, dtype: torch.dtype) -> torch.dtype:
    """Return the dtype that transformers' loading gives a float weight when it is asked for `dtype`."""
    patterns = transformers_private.float32_patterns(model, dtype)
    is_kept = any(re.search(pattern.replace("*", ".*"), weight_name) for pattern in patterns)
    return torch.float32 if is_kept else dtype


def check_no_overflow(model: Any, missing: Container[str] = ()) -> None:
    """Refuse a model whose weights became infinite in float16. This reads each converted weight once."""
    weights = model.state_dict(keep_vars=True)
    seen = {id(weight) for name, weight in weights.items() if name in missing}
    for name, weight in weights.items():
        if weight.dtype == torch.float16 and id(weight) not in seen and _overflows(weight):
            raise InputError(
                f"{name} has numbers beyond float16's 65,504; pass --dtype bfloat16, or --precision float16 "
                "in place of --dtype, which keeps such weights in float32"
            )
        seen.add(id(weight))


def _overflows(weight: torch.Tensor) -> bool:
    """Whether converting this float16 weight made a finite number infinite."""
    if not isinstance(weight, Stored):
        # What it was before is unknown. A buffer may be a mask, which is meant to hold infinities.
        return isinstance(weight, torch.nn.Parameter) and bool(weight.isinf().any())
    if {leaf.dtype for leaf in recipes.leaves(weight.tensor)} == {ir.DataType.FLOAT16}:
        return False
    return any(map(_has_overflow, recipes.pieces(recipes.uncast(weight.tensor))))


def _has_overflow(array: Array) -> bool:
    if array.dtype == np.float16:  # Converted before it was joined or moved, so the infinities are there.
        return bool(np.isinf(array).any())
    # numpy is slow on bfloat16, so the usual answer comes from the bits.
    is_bfloat16 = array.dtype.name == "bfloat16"
    if is_bfloat16 and (array.view(np.uint16) & _BFLOAT16_SIZE).max(initial=0) < _BFLOAT16_OVERFLOW:
        return False
    sizes = np.abs(array.astype(np.float32, copy=False))
    return bool(((sizes >= _FIRST_TO_OVERFLOW) & (sizes < np.inf)).any())
