"""The NumPy-like functions. Each makes the surface op of its name."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

import numpy as np

from tensorglass.frontend.operands import Operand, apply, to_dtype, to_size, to_sizes

Axes = int | Sequence[int]
Shape = int | str | Sequence[int | str]
F = TypeVar("F", bound=Callable[..., Any])


class _Reduction(Protocol):
    def __call__(self, x: Any, axis: Axes | None = None, keepdims: bool = False) -> Any: ...


def _named(function: F, name: str, doc: str) -> F:
    function.__name__ = function.__qualname__ = name
    function.__doc__ = doc
    return function


def _unary(name: str, doc: str) -> Callable[[Any], Any]:
    return _named(lambda x: apply(name, x), name, doc)


def _binary(name: str, doc: str) -> Callable[[Any, Any], Any]:
    return _named(lambda a, b: apply(name, a, b), name, doc)


def _reduction(name: str, doc: str) -> _Reduction:
    def reduce(x: Any, axis: Axes | None = None, keepdims: bool = False) -> Any:
        return apply(name, x, axis=to_sizes(axis), keepdims=bool(keepdims) or None)

    return _named(reduce, name, doc)


abs = _unary("abs", "The magnitude.")
sign = _unary("sign", "-1, 0 or 1.")
negative = _unary("negative", "The negative.")
invert = _unary("invert", "Every bit flipped; on pred, not.")
square = _unary("square", "x * x.")
floor = _unary("floor", "The next whole number below.")
ceil = _unary("ceil", "The next whole number above.")
round = _unary("round", "The nearest whole number; ties go to even.")
sqrt = _unary("sqrt", "The square root.")
rsqrt = _unary("rsqrt", "1 / sqrt(x).")
cbrt = _unary("cbrt", "The cube root.")
exp = _unary("exp", "e to the power of x.")
expm1 = _unary("expm1", "exp(x) - 1, accurate near 0.")
log = _unary("log", "The natural logarithm.")
log1p = _unary("log1p", "log(1 + x), accurate near 0.")
sin = _unary("sin", "The sine.")
cos = _unary("cos", "The cosine.")
tan = _unary("tan", "The tangent.")
tanh = _unary("tanh", "The hyperbolic tangent.")
erf = _unary("erf", "The error function.")
sigmoid = _unary("sigmoid", "1 / (1 + exp(-x)).")
relu = _unary("relu", "maximum(x, 0).")
gelu = _unary("gelu", "x times the normal distribution function of x.")
isnan = _unary("isnan", "Whether it is NaN.")
isfinite = _unary("isfinite", "Whether it is neither infinite nor NaN.")

add = _binary("add", "a + b.")
subtract = _binary("subtract", "a - b.")
multiply = _binary("multiply", "a * b.")
divide = _binary("divide", "a / b.")
floor_divide = _binary("floor_divide", "a // b, which rounds down.")
remainder = _binary("remainder", "a % b, which has the sign of b.")
power = _binary("power", "a ** b.")
maximum = _binary("maximum", "The greater, or NaN if either is.")
minimum = _binary("minimum", "The lesser, or NaN if either is.")
arctan2 = _binary("arctan2", "The angle of the point (b, a).")
bitwise_and = _binary("bitwise_and", "a & b.")
bitwise_or = _binary("bitwise_or", "a | b.")
bitwise_xor = _binary("bitwise_xor", "a ^ b.")
left_shift = _binary("left_shift", "a << b.")
right_shift = _binary("right_shift", "a >> b.")
equal = _binary("equal", "a == b.")
not_equal = _binary("not_equal", "a != b.")
less = _binary("less", "a < b.")
less_equal = _binary("less_equal", "a <= b.")
greater = _binary("greater", "a > b.")
greater_equal = _binary("greater_equal", "a >= b.")
matmul = _binary("matmul", "a @ b, with NumPy's rules for vectors and for leading axes.")

sum = _reduction("sum", "The sum. Of pred, it is a count in s32.")
prod = _reduction("prod", "The product.")
max = _reduction("max", "The greatest element.")
min = _reduction("min", "The least element.")
mean = _reduction("mean", "The mean.")
var = _reduction("var", "The mean squared distance from the mean.")
any = _reduction("any", "Whether any element is not zero.")
all = _reduction("all", "Whether no element is zero.")
argmax = _reduction("argmax", "The position of the first greatest element, as s32.")
argmin = _reduction("argmin", "The position of the first least element, as s32.")


def where(condition: Any, a: Any, b: Any) -> Any:
    """a where the condition holds, and otherwise b."""
    return apply("where", condition, a, b)


def clip(x: Any, low: Any, high: Any) -> Any:
    """minimum(maximum(x, low), high). Either bound may be None."""
    if low is None:
        return x if high is None else minimum(x, high)
    if high is None:
        return maximum(x, low)
    return apply("clip", x, low, high)


def astype(x: Any, dtype: Any) -> Any:
    """The nearest values of another dtype."""
    return apply("astype", x, dtype=to_dtype(dtype).name)


def full_like(x: Any, value: Any) -> Any:
    """A value in the place of each element of x."""
    return apply("full_like", x, value)


def softmax(x: Any, axis: Axes = -1) -> Any:
    """exp(x) divided by its sum along an axis, without overflow."""
    return apply("softmax", x, axis=to_sizes(axis))


def log_softmax(x: Any, axis: Axes = -1) -> Any:
    """log(softmax(x)), without underflow."""
    return apply("log_softmax", x, axis=to_sizes(axis))


def conv(x: Any, weights: Any, stride: Axes = 1, padding: Axes = 0, dilation: Axes = 1, groups: int = 1) -> Any:
    """Slide weights [outputs, inputs / groups, ...] over x [batch, inputs, ...], without flipping them."""
    window = {"stride": to_sizes(stride), "padding": to_sizes(padding), "dilation": to_sizes(dilation)}
    return apply("conv", x, weights, **window, groups=to_size(groups))


def max_pool(x: Any, size: Axes, stride: Axes | None = None, padding: Axes = 0) -> Any:
    """The greatest in each window over x [batch, channels, ...]. By default the stride is the size."""
    return apply("max_pool", x, size=to_sizes(size), stride=to_sizes(stride), padding=to_sizes(padding))


def avg_pool(x: Any, size: Axes, stride: Axes | None = None, padding: Axes = 0) -> Any:
    """The mean of each window, in which padding counts as zeros."""
    return apply("avg_pool", x, size=to_sizes(size), stride=to_sizes(stride), padding=to_sizes(padding))


def reshape(x: Any, shape: Shape) -> Any:
    """The same elements in another shape, in which one size may be -1."""
    return apply("reshape", x, shape=to_sizes(shape))


def broadcast_to(x: Any, shape: Shape) -> Any:
    """Repeat along new leading axes, and along those of size 1."""
    return apply("broadcast_to", x, shape=to_sizes(shape))


def transpose(x: Any, axes: Axes | None = None) -> Any:
    """The axes in another order, by default the reverse."""
    return apply("transpose", x, axes=to_sizes(axes))


def expand_dims(x: Any, axis: Axes) -> Any:
    """With new axes of size 1."""
    return apply("expand_dims", x, axis=to_sizes(axis))


def squeeze(x: Any, axis: Axes | None = None) -> Any:
    """Without axes of size 1."""
    return apply("squeeze", x, axis=to_sizes(axis))


def flip(x: Any, axis: Axes | None = None) -> Any:
    """With some axes turned around, by default all."""
    return apply("flip", x, axis=to_sizes(axis))


def pad(x: Any, pad_width: Any, constant_values: Any = 0) -> Any:
    """With a value before and after each axis. The width is a number, a pair, or a pair for each axis."""
    is_table = isinstance(pad_width, tuple | list | np.ndarray) and np.ndim(pad_width[:1]) == 2
    rows = (to_sizes(row) or () for row in (pad_width if is_table else [pad_width]))
    return apply("pad", x, constant_values, widths=tuple(row * 2 if len(row) == 1 else row for row in rows))


def concatenate(parts: Sequence[Any], axis: int = 0) -> Any:
    """Join along an axis."""
    return apply("concatenate", *parts, axis=to_size(axis))


def stack(parts: Sequence[Any], axis: int = 0) -> Any:
    """Join along a new axis."""
    return apply("stack", *parts, axis=to_size(axis))


def take(x: Any, indices: Any, axis: int | None = None) -> Any:
    """The elements at some positions of an axis, or of the flattened x. One out of range takes the nearest."""
    if axis is None:
        x = reshape(x, -1) if isinstance(x, Operand) else np.reshape(x, -1)
    return apply("take", x, indices, axis=to_size(axis or 0))
