"""Elementwise arithmetic, comparisons and conversions."""

import math
from collections.abc import Callable
from functools import partial

from tensorglass.importers.aten.promotion import Value, as_tensor, common_dtype, converted, for_arithmetic, promoting
from tensorglass.importers.aten.registry import op
from tensorglass.importers.context import Context
from tensorglass.ir import dtypes
from tensorglass.ir.dtypes import Kind
from tensorglass.ir.types import TensorType
from tensorglass.tracing.library import maths
from tensorglass.tracing.tracer import Traced, broadcast_together, select

_PRIMITIVES = {
    **{name: name for name in ("acos", "acosh", "asin", "asinh", "atan2", "atanh", "cosh", "sinh", "tan", "tanh")},
    **{name: name for name in ("erf", "log", "sqrt", "rsqrt", "maximum", "minimum")},
    **{f"bitwise_{name}": name for name in ("and", "or", "xor", "not")},
    "mul": "multiply",
    "neg": "negate",
    "sin": "sine",
    "cos": "cosine",
    "exp": "exponential",
    "expm1": "exponential-minus-one",
    "log1p": "log-plus-one",
}


def _with_prims(name: str) -> tuple[str, str]:
    """The names of an ATen op and of its namesake among PyTorch's `prims`."""
    return name, f"prims::{name}"


def _applying(primitive: str) -> Callable[..., Traced]:
    return lambda x, *others: x.apply(primitive, *others)


for _name, _primitive in _PRIMITIVES.items():
    promoting(*_with_prims(_name))(_applying(_primitive))
promoting("sigmoid")(_applying("logistic"))
promoting("prims::cbrt")(_applying("cbrt"))
promoting("prims::div")(_applying("divide"))
promoting("bitwise_left_shift", "__lshift__")(lambda a, b: a << b)
promoting("bitwise_right_shift", "__rshift__")(lambda a, b: a >> b)
promoting(*_with_prims("reciprocal"))(lambda x: 1 / x)
promoting(*_with_prims("atan"))(lambda x: x.apply("atan2", 1))
promoting(*_with_prims("exp2"))(lambda x: x.like(2).apply("power", x))
promoting(*_with_prims("log2"))(lambda x: _logarithm(x, 2))
promoting(*_with_prims("log10"))(lambda x: _logarithm(x, 10))
promoting(*_with_prims("pow"))(maths.power)
promoting(*_with_prims("fmax"))(lambda a, b: select(a.differs(a) | (b > a), b, a))
promoting(*_with_prims("fmin"))(lambda a, b: select(a.differs(a) | (b < a), b, a))
promoting("floor", "prims::floor")(partial(maths.round_with, "floor"))
promoting("ceil", "prims::ceil")(partial(maths.round_with, "ceil"))
promoting("round.default", "prims::round")(partial(maths.round_with, "round-nearest-even"))
promoting("prims::fma")(lambda a, b, c: a * b + c)
promoting("clamp_min")(Traced.maximum)
promoting("clamp_max")(Traced.minimum)
op(*_with_prims("abs"))(lambda x: abs(x))
op("isnan")(lambda x: x.differs(x))
op("prims::isfinite")(lambda x: (x - x).equals(0))
op("logical_not")(lambda x: x.equals(0))
op("prims::real")(lambda x: x.apply("real"))
op("prims::imag")(lambda x: x.apply("imag"))
op("complex")(lambda real, imaginary: real.apply("complex", imaginary))
op("polar")(lambda length, angle: (length * angle.apply("cosine")).apply("complex", length * angle.apply("sine")))
op("_to_copy", "prims::convert_element_type")(lambda x, *_, result: converted(x, result.dtype))


@op("pow.Tensor_Scalar")
def _power_by_number(x: Traced, exponent: Value, *, result: TensorType) -> Traced:
    """A power whose exponent is a number. PyTorch refuses a negative one for integers, though not in a tensor."""
    base, power = (for_arithmetic(x.tracer, value, result.dtype) for value in (x, exponent))
    if result.dtype.kind in Kind.INTEGER:
        is_natural = as_tensor(x.tracer, exponent, dtypes.s64) >= 0
        base = x.tracer.require(base, is_natural, "an integer cannot be raised to a negative power")
    return maths.power(base, power)


def _logarithm(x: Traced, base: int) -> Traced:
    """The logarithm in f64, so that it is whole for a whole power once it is rounded."""
    wide = x.to(dtypes.f64) if x.dtype.is_float else x
    return wide.apply("log") / math.log(base)


@op("isinf")
def _is_infinite(x: Traced) -> Traced:
    if x.dtype.is_float:
        return abs(x).equals(math.inf)
    parts = x.to(dtypes.c128)
    return _is_infinite(parts.apply("real")) | _is_infinite(parts.apply("imag"))


def times(x: Traced, factor: Value) -> Traced:
    """`x * factor`, with no multiplication if the factor is known to be 1."""
    factor = as_tensor(x.tracer, factor, x.dtype)
    known = factor.known()
    return x if known is not None and known == 1 else x * factor


promoting(*_with_prims("add"))(lambda a, b, alpha=1: a + times(b, alpha))
promoting(*_with_prims("sub"))(lambda a, b, alpha=1: a - times(b, alpha))


@promoting(*_with_prims("trunc"))
def _truncate(x: Traced) -> Traced:
    return select(x < 0, x.apply("ceil"), x.apply("floor")) if x.dtype.is_float else x


@promoting(*_with_prims("sign"))
def _sign(x: Traced) -> Traced:
    """The sign, which is 0 for NaN."""
    return x if x.dtype is dtypes.pred else (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


@op(*_with_prims("signbit"))
def _sign_bit(x: Traced) -> Traced:
    if not x.dtype.is_float:
        return x < 0
    signed = TensorType(dtypes.DTYPES[f"s{x.dtype.bits}"], x.shape)
    return x.primitive("bitcast-convert", type=signed) < 0


def _checked_divisor(b: Traced) -> Traced:
    if b.dtype.kind in Kind.INEXACT:
        return b
    return b.tracer.require(b, b.differs(0), "an integer is divided by zero")


promoting(*_with_prims("fmod"))(lambda a, b: a.apply("remainder", _checked_divisor(b)))
promoting(*_with_prims("remainder"))(lambda a, b: maths.remainder(a, _checked_divisor(b)))


@promoting("div", "true_divide")
def _divide(a: Traced, b: Traced, rounding_mode: str | None = None) -> Traced:
    a, b = broadcast_together(a, _checked_divisor(b))
    if rounding_mode == "floor":
        return maths.floor_divide(a, b)
    return _truncate(a / b) if rounding_mode else a / b


promoting("floor_divide")(partial(_divide, rounding_mode="floor"))


@promoting(*_with_prims("hypot"))
def _hypotenuse(a: Traced, b: Traced) -> Traced:
    return abs(a.apply("complex", b))


@promoting("clamp")
def _clamp(x: Traced, low: Traced | None, high: Traced | None) -> Traced:
    if low is not None:
        x = x.maximum(low)
    if high is not None:
        x = x.minimum(high)
    return x


@op("where.self", "prims::where")
def _where(condition: Traced, chosen: Value, otherwise: Value, *, result: TensorType) -> Traced:
    choices = (as_tensor(condition.tracer, x, result.dtype) for x in (chosen, otherwise))
    return select(converted(condition, dtypes.pred), *choices)


def _compare(direction: str, a: Value, b: Value, *, context: Context) -> Traced:
    dtype = common_dtype(a, b)
    left, right = as_tensor(context, a, dtype), as_tensor(context, b, dtype)
    return left.apply("compare", right, direction=direction)


def _logical(primitive: str, a: Traced, b: Traced) -> Traced:
    return converted(a, dtypes.pred).apply(primitive, converted(b, dtypes.pred))


for _name in "eq", "ne", "lt", "le", "gt", "ge":
    op(*_with_prims(_name))(partial(_compare, _name.upper()))
for _name in "and", "or", "xor":
    op(f"logical_{_name}")(partial(_logical, _name))


@op("_conj", "_conj_physical", "prims::conj", "prims::conj_physical")
def _conjugate(x: Traced) -> Traced:
    return x.apply("real").apply("complex", -x.apply("imag")) if x.dtype.kind is Kind.COMPLEX else x


op("_neg_view")(lambda x: -x)
op("_local_scalar_dense", "prims::item")(lambda x: x.reshape(()))


@op("angle")
def _angle(x: Traced, *, result: TensorType) -> Traced:
    if x.dtype.kind is Kind.COMPLEX:
        return x.apply("imag").apply("atan2", x.apply("real"))
    real = x.to(result.dtype) + 0.0  # which turns -0 into 0, whose angle is 0 and not pi
    return real.like(0).apply("atan2", real)
