"""A user's condition written as text, such as `op1 % 10 + op2 % 10 >= 10`. Nothing is `eval`ed."""

import ast
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from jaxinterp.errors import InputError

Condition = Callable[[np.ndarray, np.ndarray, np.ndarray], Any]

_NAMES = ("op1", "op2", "result")
_MAX_LENGTH = 300
_FUNCTIONS: dict[type, Any] = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.FloorDiv: np.floor_divide,
    ast.Mod: np.mod,
    ast.And: np.logical_and,
    ast.Or: np.logical_or,
    ast.Eq: np.equal,
    ast.NotEq: np.not_equal,
    ast.Lt: np.less,
    ast.LtE: np.less_equal,
    ast.Gt: np.greater,
    ast.GtE: np.greater_equal,
}


def parse(text: str) -> tuple[Condition, bool]:
    """The condition as a function of op1, op2 and result, and whether it reads the result."""
    refusal = InputError(
        f"Cannot read the condition {text[:80]!r}. In at most {_MAX_LENGTH} characters, use op1, "
        "op2, result, whole numbers, + - * // %, abs(), comparisons, and, or, not."
    )

    def value(node: ast.expr, names: dict[str, np.ndarray]) -> Any:
        match node:
            case ast.Name(id=name) if name in names:
                return names[name]
            case ast.Constant(value=int(number)) if number < 2**31:
                return number
            case ast.Call(func=ast.Name(id="abs"), args=[inner], keywords=[]):
                return np.abs(value(inner, names))
            case ast.UnaryOp(op=ast.Not(), operand=inner):
                return np.logical_not(value(inner, names))
            case ast.UnaryOp(op=ast.USub(), operand=inner):
                return -1 * value(inner, names)
            case ast.BinOp(left=left, op=op, right=right) if type(op) in _FUNCTIONS:
                # Times 1, so that truth values add up as they do in Python.
                return _FUNCTIONS[type(op)](1 * value(left, names), 1 * value(right, names))
            case ast.BoolOp(op=op, values=parts):
                return reduce(_FUNCTIONS[type(op)], [value(part, names) for part in parts])
            case ast.Compare(ops=ops) if all(type(op) in _FUNCTIONS for op in ops):
                sides = [value(side, names) for side in (node.left, *node.comparators)]
                links = zip(ops, sides, sides[1:], strict=False)
                return reduce(np.logical_and, [_FUNCTIONS[type(op)](a, b) for op, a, b in links])
        raise refusal

    def condition(*numbers: np.ndarray) -> Any:
        # `op1 % op2 == 0` must be usable on a grid that holds 0: numpy makes x % 0 and x // 0 zero.
        with np.errstate(divide="ignore"):
            return value(tree, dict(zip(_NAMES, numbers, strict=True)))

    if len(text) > _MAX_LENGTH:
        raise refusal
    try:
        tree = ast.parse(text.strip(), mode="eval").body
    except (SyntaxError, ValueError, RecursionError):
        raise refusal from None
    condition(*np.ones((3, 1), int))
    return condition, any(isinstance(n, ast.Name) and n.id == "result" for n in ast.walk(tree))
