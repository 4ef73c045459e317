"""Parsing size expressions without `eval`.

PyTorch writes them with SymPy's `srepr`, as in `Mul(Integer(2), Symbol('s0', positive=True, integer=True))`.
SymPy evaluates any string that it is given as Python, so its functions get only expressions that we have built.
"""

import ast
import re
from typing import Any

import sympy
from sympy.functions.elementary.piecewise import ExprCondPair
from torch.utils._sympy import functions as torch_functions
from torch.utils._sympy.numbers import int_oo

from tensorglass.ir.errors import Error

_SYMPY_FUNCTIONS = (
    *("Add", "Mul", "Pow", "Rational", "Abs", "floor", "ceiling", "Piecewise", "And", "Or", "Not", "ITE"),
    *("Equality", "Unequality", "LessThan", "StrictLessThan", "GreaterThan", "StrictGreaterThan"),
)
_FUNCTIONS: dict[str, Any] = {
    "ExprCondPair": ExprCondPair,
    **{name: getattr(sympy, name) for name in _SYMPY_FUNCTIONS},
    **{
        name: function
        for name, function in vars(torch_functions).items()
        if isinstance(function, type) and issubclass(function, sympy.Basic) and function.__module__.startswith("torch.")
    },
}
_CONSTANTS = {"true": sympy.true, "false": sympy.false, "oo": sympy.oo, "nan": sympy.nan, "int_oo": int_oo}
_SYMBOL = re.compile(r"[a-z]{1,8}[0-9]{1,6}")
_DECIMAL = re.compile(r"-?[0-9]{1,40}\.[0-9]{0,40}(e[-+]?[0-9]{1,3})?")
_EXACT_POWERS = ("Pow", "PowByNatural", "LShift", "RShift")
_LARGEST_EXPONENT = 64
_LARGEST_INTEGER = 1 << 256
"""SymPy computes with integers of any length, so that a short tower of powers would never finish."""


def parse_expression(text: str) -> Any:
    """The SymPy expression that `text` spells."""
    try:
        return _build(ast.parse(text, mode="eval").body)
    except (SyntaxError, ValueError, TypeError, ArithmeticError, AssertionError, RecursionError, MemoryError):
        raise Error(f"{text[:80]!r} is not a size expression") from None


def _build(tree: ast.expr) -> Any:
    match tree:
        case ast.Constant(int(number)) if number <= _LARGEST_INTEGER:
            return sympy.Integer(number)
        case ast.Name(name) if name in _CONSTANTS:
            return _CONSTANTS[name]
        case ast.UnaryOp(ast.USub(), operand):
            return -_build(operand)
        case ast.Call(ast.Name("Integer"), [operand], []):
            return sympy.Integer(_build(operand))
        case ast.Call(ast.Name("Float"), [ast.Constant(str(digits))]) if _DECIMAL.fullmatch(digits):
            return sympy.Float(digits, precision=53)
        case ast.Call(ast.Name("Symbol"), [ast.Constant(str(name))], assumptions) if _SYMBOL.fullmatch(name):
            return sympy.Symbol(name, **dict(map(_assumption, assumptions)))
        case ast.Call(ast.Name(name), operands, []) if name in _FUNCTIONS:
            return _apply(name, [_build(operand) for operand in operands])
    raise ValueError("unknown syntax")


def _assumption(keyword: ast.keyword) -> tuple[str, bool]:
    match keyword:
        case ast.keyword(str(name), ast.Constant(bool(holds))):
            return name, holds
    raise ValueError("not an assumption")


def _apply(name: str, operands: list[Any]) -> Any:
    if name in _EXACT_POWERS and any(x.is_Number and abs(x) > _LARGEST_EXPONENT for x in operands[1:]):
        raise ValueError("the exponent is too large")
    result = _FUNCTIONS[name](*operands)
    if result.is_Rational and max(abs(result.p), result.q) > _LARGEST_INTEGER:
        raise ValueError("the number is too large")
    return result
