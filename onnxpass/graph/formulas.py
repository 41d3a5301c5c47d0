"""Evaluating axis names that are formulas, such as `past + 2*seq`."""

import ast
import operator
import re
from collections.abc import Mapping

_LONGEST_FORMULA = 200
# Names, integers and operators. Python's parser prints warnings for some other text, such as `2in`.
_TOKENS = re.compile(r"(?:[^\W\d]\w*+|\d++(?!\w)|[ +\-*/()])+")
_OPERATORS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
}


def names_in(formula: str) -> list[str]:
    """Return the distinct axis names in a formula, sorted."""
    return sorted(set(re.findall(r"\b[^\W\d]\w*", formula)))


def evaluate_formula(formula: str, sizes: Mapping[str, int]) -> int | None:
    """Compute a formula of integers, axis names, `+`, `-`, `*` and `//`.

    Returns None if a name is not in `sizes`, or the text is no such formula: an axis's name is free text.
    """

    def evaluate(term: ast.expr) -> int:
        match term:
            case ast.Constant(value=int(number)):
                return number
            case ast.Name(id=name):
                return sizes[name]
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                return -evaluate(operand)
            case ast.BinOp(left=left, op=op, right=right):
                return int(_OPERATORS[type(op)](evaluate(left), evaluate(right)))
        raise ValueError(formula)

    if len(formula) > _LONGEST_FORMULA or not _TOKENS.fullmatch(formula):
        return None
    try:
        return evaluate(ast.parse(formula.strip(), mode="eval").body)
    except (SyntaxError, ValueError, KeyError, ZeroDivisionError):
        return None
