"""The tool of the calculator recipes."""

import ast
import operator
from collections.abc import Callable
from typing import Any

_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Mod: operator.mod,
    ast.USub: operator.neg,
}


def calculator(expression: str) -> str:
    """Works out arithmetic.

    Args:
        expression: Such as 2 * (3 + 4).
    """
    return str(_value_of(ast.parse(expression.strip(), mode="eval").body))


def _value_of(node: ast.expr) -> Any:
    """A model's text never reaches eval()."""
    match node:
        case ast.Constant(int() | float() as number):
            return number
        case ast.UnaryOp(sign, operand) if type(sign) in _OPERATORS:
            return _OPERATORS[type(sign)](_value_of(operand))
        case ast.BinOp(left, sign, right) if type(sign) in _OPERATORS:
            return _OPERATORS[type(sign)](_value_of(left), _value_of(right))
    raise ValueError("only numbers, brackets and + - * / % are allowed")
