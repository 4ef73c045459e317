"""Python's operators, defined once for every class that stands for a value of a program."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any, Self, TypeVar

from tensorglass.ir.dtypes import DType, Kind

Overloaded = TypeVar("Overloaded", bound="PythonOperators")

COMPARISON_DIRECTIONS = {
    "equal": "EQ",
    "not_equal": "NE",
    "less": "LT",
    "less_equal": "LE",
    "greater": "GT",
    "greater_equal": "GE",
}
"""For NumPy's name of each comparison, the `direction` of the primitive `compare`."""

_PRIMITIVES = {
    "add": "add",
    "subtract": "subtract",
    "multiply": "multiply",
    "divide": "divide",
    "negative": "negate",
    "abs": "abs",
    "invert": "not",
    "bitwise_and": "and",
    "bitwise_or": "or",
    "bitwise_xor": "xor",
    "left_shift": "shift-left",
}


def primitive_for(name: str, dtype: DType) -> str:
    """The primitive for an operator that is no comparison, given NumPy's name for it."""
    if name == "right_shift":
        return "shift-right-arithmetic" if dtype.kind is Kind.SIGNED else "shift-right-logical"
    return _PRIMITIVES[name]


def unary(name: str) -> Callable[[Overloaded], Overloaded]:
    """A method such as `__neg__`."""
    return lambda self: self._operate(name, self)


def binary(name: str) -> Callable[[Overloaded, Any], Overloaded]:
    """A method such as `__sub__`."""
    return lambda self, other: self._operate(name, self, other)


def reflected(name: str) -> Callable[[Overloaded, Any], Overloaded]:
    """A method such as `__rsub__`."""
    return lambda self, other: self._operate(name, other, self)


class PythonOperators:
    """A mixin that turns each of Python's operators into a call of `_operate`.

    `==` and hashing are left to each class, since only users' values compare element by element.
    It is no `ABC`, because that would slow down `isinstance` in the lowering's hot loops.
    """

    __slots__ = ()

    @abstractmethod
    def _operate(self, name: str, /, *operands: Any) -> Self:
        """Apply the operator that NumPy calls `name`. The operands are in the order written, and include `self`."""

    __neg__ = unary("negative")
    __abs__ = unary("abs")
    __invert__ = unary("invert")

    __add__ = binary("add")
    __sub__ = binary("subtract")
    __mul__ = binary("multiply")
    __truediv__ = binary("divide")
    __and__ = binary("bitwise_and")
    __or__ = binary("bitwise_or")
    __xor__ = binary("bitwise_xor")
    __lshift__ = binary("left_shift")
    __rshift__ = binary("right_shift")

    __radd__ = reflected("add")
    __rsub__ = reflected("subtract")
    __rmul__ = reflected("multiply")
    __rtruediv__ = reflected("divide")
    __rand__ = reflected("bitwise_and")
    __ror__ = reflected("bitwise_or")
    __rxor__ = reflected("bitwise_xor")
    __rlshift__ = reflected("left_shift")
    __rrshift__ = reflected("right_shift")

    __lt__ = binary("less")
    __le__ = binary("less_equal")
    __gt__ = binary("greater")
    __ge__ = binary("greater_equal")
