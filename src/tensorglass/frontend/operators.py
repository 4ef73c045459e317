"""Python's operators and NumPy's methods, for the values that users compute with."""

from collections.abc import Callable
from functools import wraps
from typing import Any, Self

import numpy as np

from tensorglass.frontend import functions
from tensorglass.frontend.operands import Operand, apply, has_axes, is_number, mistake, to_key_entry
from tensorglass.primitives.python_operators import PythonOperators, binary, reflected

_TENSOR_LIKE = (Operand, np.ndarray, np.generic, list, tuple)


def _can_be_operand(value: Any) -> bool:
    return isinstance(value, _TENSOR_LIKE) or is_number(value)


def _as_numpy_calls_it(reduce: Callable[..., Any]) -> Callable[..., Any]:
    """Make a reduction a method that accepts the keywords which NumPy passes, as in `np.sum(tensor)`."""

    @wraps(reduce)
    def method(
        self: Any, axis: Any = None, keepdims: bool = False, *, dtype: Any = None, out: None = None, ddof: int = 0
    ) -> Any:
        if out is not None or ddof:
            raise mistake("a reduction takes neither out nor ddof")
        return reduce(self if dtype is None else self.astype(dtype), axis, keepdims)

    return method


def _one_or_several(arguments: tuple[Any, ...]) -> Any:
    """Unwrap a single argument, since NumPy's methods take both `reshape(2, 3)` and `reshape((2, 3))`."""
    return arguments[0] if len(arguments) == 1 else arguments


class Operators(Operand, PythonOperators):
    """The operators and NumPy's methods that `Tensor`, `Value` and `Term` share. Each makes a surface op."""

    __array_priority__ = 1000  # so that `array + tensor` is ours to answer
    __hash__ = object.__hash__

    def _operate(self, name: str, /, *operands: Any) -> Any:
        if not all(map(_can_be_operand, operands)):
            return NotImplemented
        return apply(name, *operands)

    __eq__ = binary("equal")  # type: ignore[assignment]
    __ne__ = binary("not_equal")  # type: ignore[assignment]

    __floordiv__ = binary("floor_divide")
    __mod__ = binary("remainder")
    __pow__ = binary("power")
    __matmul__ = binary("matmul")

    __rfloordiv__ = reflected("floor_divide")
    __rmod__ = reflected("remainder")
    __rpow__ = reflected("power")
    __rmatmul__ = reflected("matmul")

    sum, prod, mean, var = map(_as_numpy_calls_it, (functions.sum, functions.prod, functions.mean, functions.var))
    max, min, any, all = map(_as_numpy_calls_it, (functions.max, functions.min, functions.any, functions.all))
    argmax, argmin = functions.argmax, functions.argmin
    astype, clip, take = functions.astype, functions.clip, functions.take
    broadcast_to, squeeze, flip, pad = functions.broadcast_to, functions.squeeze, functions.flip, functions.pad

    def __pos__(self) -> Self:
        return self

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, Operand | list) or has_axes(key):
            return functions.take(self, key, 0)
        return apply("index", self, key=tuple(map(to_key_entry, key if isinstance(key, tuple) else [key])))

    def reshape(self, *shape: Any) -> Any:
        return functions.reshape(self, _one_or_several(shape))

    def transpose(self, *axes: Any) -> Any:
        return functions.transpose(self, _one_or_several(axes) if axes else None)

    @property
    def T(self) -> Any:
        return functions.transpose(self)
