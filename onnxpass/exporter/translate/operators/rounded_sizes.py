"""Sizes that Python computes through floats, as in `math.floor(n * 0.29)`.

Python's floats are doubles and torch translates them as float32, which can round to another integer. While
the program is translated, the operand of such a rounding is a formula, which is then built in double.

    floor(mul(sym_float(n), 0.29))   ->   floor(["Mul", ["Identity", n], 0.29])
"""

import contextlib
import functools
import math
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from onnxpass.exporter.translate.operators.registry import op, translates

# A cast to an integer truncates.
_ROUNDINGS = {math.floor: "Floor", math.ceil: "Ceil", math.trunc: "Identity"}
_STEPS = {
    torch.sym_float: "Identity",
    operator.add: "Add",
    operator.sub: "Sub",
    operator.mul: "Mul",
    operator.truediv: "Div",
    operator.pow: "Pow",
    operator.neg: "Neg",
    torch.sym_min: "Min",
    torch.sym_max: "Max",
}


@contextlib.contextmanager
def sizes_in_double(module: torch.fx.GraphModule) -> Iterator[None]:
    """Inside the block, have the translation round inexact sizes in double.

    Exact ones, as in halving, stay.
    """
    nodes = (node for inner in module.modules() for node in inner.graph.nodes if node.target in _ROUNDINGS)
    inexact = {node: node.args for node in nodes if _is_inexact(_formula(node.args[0]), is_last=True)}
    try:
        for node in inexact:
            node.args = (_formula(node.args[0]),)
        yield
    finally:
        for node, args in inexact.items():
            node.args = args


def _formula(term: Any) -> Any:
    """Return the float arithmetic that produces a term, as nested lists of an op and its operands."""
    is_float = isinstance(term, torch.fx.Node) and isinstance(term.meta.get("val"), torch.SymFloat)
    return [_STEPS[term.target], *map(_formula, term.args)] if is_float and term.target in _STEPS else term


def _is_inexact(term: Any, *, is_last: bool = False) -> bool:
    """Whether float32 may round the formula. A last division of exact numbers cannot cross an integer."""
    if not isinstance(term, list):
        return isinstance(term, float) and float(np.float32(term)) != term
    rounds = term[0] == "Pow" or (term[0] == "Div" and not is_last and not _is_power_of_two(term[2]))
    return rounds or any(map(_is_inexact, term[1:]))


def _is_power_of_two(term: Any) -> bool:
    return isinstance(term, int | float) and abs(math.frexp(term)[0]) == 0.5


def _in_double(term: Any) -> Any:
    if isinstance(term, list):
        return getattr(op, term[0])(*map(_in_double, term[1:]))
    if isinstance(term, ir.Value):
        return op.Cast(term, to=ir.DataType.DOUBLE)
    return op.Constant(value=ir.tensor(term, ir.DataType.DOUBLE))


def _rounded(rounding: str, standard: Any, x: Any) -> Any:
    if not isinstance(x, list):
        return standard(x)
    return op.Cast(_in_double([rounding, x]), to=ir.DataType.INT64)


for _target, _rounding in _ROUNDINGS.items():
    translates(_target)(functools.partial(_rounded, _rounding))
