"""The torch ops that stand for the functions of `ops/recurrences.py` during capture.

Each takes the function's operands in order. Its Python loop runs only outside of capture.
"""

from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from onnxpass.exporter import torch_private
from onnxpass.graph.walking import PINNED, all_nodes
from onnxpass.ops import recurrences
from onnxpass.opsets import conversion as opsets
from onnxpass.rewrite.functions.onnxscript_import import import_domains


def _run_rule(
    query: Tensor, key: Tensor, value: Tensor, state: Tensor, log_decay: Tensor, beta: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    heads, key_size = state.shape[1:3]
    repeats = heads * key_size // key.shape[2]
    query, key = (x.unflatten(2, (-1, key_size)).repeat_interleave(repeats, 2) for x in (query, key))
    value, decay = (x.unflatten(2, (heads, -1)) for x in (value, log_decay.exp()))
    results = []
    for token in range(value.shape[1]):
        state = state * decay[:, token, :, :, None]
        written = value[:, token, :, None]
        if beta is not None:
            written = (written - key[:, token, :, None] @ state) * beta[:, token, :, None, None]
        state = state + key[:, token, :, :, None] * written
        results.append((query[:, token, :, None] @ state).flatten(1))
    return torch.stack(results, 1), state


def _run_scan(
    query: Tensor, key: Tensor, value: Tensor, state: Tensor, step: Tensor, rate: Tensor
) -> tuple[Tensor, Tensor]:
    results = []
    for token in range(value.shape[1]):
        written = key[:, token, None] * value[:, token, :, None]
        state = state * (step[:, token, :, None] * rate).exp() + step[:, token, :, None] * written
        results.append((state @ query[:, token, :, None]).flatten(1))
    return torch.stack(results, 1), state


def _empty_results(query: Tensor, key: Tensor, value: Tensor, state: Tensor, *_: Tensor) -> Sequence[Tensor]:
    return value.new_empty(value.shape), state.new_empty(state.shape)


def _translate(function: str, *operands: ir.Value) -> Sequence[ir.Value]:
    return torch_private.emit(ir.Node(recurrences.DOMAIN, function, operands, num_outputs=2, version=1))


_library = torch.library.Library("onnxpass", "FRAGMENT")
TRANSLATIONS: dict[Any, Callable[..., Any]] = {}


def _define(function: str, more_operands: str, run: Callable[..., Any]) -> Any:
    """Define the torch op that becomes a call of this function."""
    operands = ", ".join(f"Tensor {name}" for name in f"query key value state {more_operands}".split())
    _library.define(f"{function}({operands}) -> (Tensor, Tensor)")
    _library.impl(function, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"onnxpass::{function}", _empty_results, lib=_library)
    op = getattr(torch.ops.onnxpass, function).default
    TRANSLATIONS[op] = lambda *values: _translate(function, *values)
    return op


linear_rule = _define(recurrences.LINEAR_RULE, "log_decay", _run_rule)
delta_rule = _define(recurrences.DELTA_RULE, "log_decay beta", _run_rule)
selective_scan = _define(recurrences.SELECTIVE_SCAN, "step rate", _run_scan)


def add_bodies(model: ir.Model) -> None:
    """Add the functions that the exported model calls. They are pinned, so that fusion finds them again."""
    called = sorted({node.op_type for node in all_nodes(model) if node.domain == recurrences.DOMAIN})
    for function in map(recurrences.function_for, called):
        function.metadata_props[PINNED] = "true"
        model.functions[function.identifier()] = function
        import_domains(model, function)
    if called:
        opsets.align(model)
