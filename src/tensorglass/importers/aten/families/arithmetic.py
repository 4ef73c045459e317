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


def _both(name: str) -> tuple[str, str]:
    return name, f"prims::{name}"


def _applying(primitive: str) -> Callable[..., Traced]:
    return lambda x, *others: x.apply(primitive, *others)


for _name, _primitive in _PRIMITIVES.items():
    promoting(*_both(_name))(_applying(_primitive))
promoting("sigmoid")(_applying("logistic"))
promoting("prims::cbrt")(_applying("cbrt"))
promoting("prims::div")(_applying("divide"))
promoting("bitwise_left_shift", "__lshift__")(lambda a, b: a << b)
promoting("bitwise_right_shift", "__rshift__")(lambda a, b: a >> b)
promoting(*_both("reciprocal"))(lambda x: 1 / x)
promoting(*_both("atan"))(lambda x: x.apply("atan2", 1))
promoting(*_both("exp2"))(lambda x: x.like(2).apply("power", x))
promoting(*_both("log2"))(lambda x: x.to(_precise(x)).apply("log") / math.log(2))
promoting(*_both("log10"))(lambda x: x.to(_precise(x)).apply("log") / math.log(10))
promoting(*_both("pow"))(maths.power)
promoting(*_both("fmax"))(lambda a, b: select(a.differs(a) | (b > a), b, a))
promoting(*_both("fmin"))(lambda a, b: select(a.differs(a) | (b < a), b, a))
promoting("floor", "prims::floor")(partial(maths.round_with, "floor"))
promoting("ceil", "prims::ceil")(partial(maths.round_with, "ceil"))
promoting("round.default", "prims::round")(partial(maths.round_with, "round-nearest-even"))
promoting("prims::fma")(lambda a, b, c: a * b + c)
promoting("clamp_min")(Traced.maximum)
promoting("clamp_max")(Traced.minimum)
op(*_both("abs"))(lambda x: abs(x))
op("isnan")(lambda x: x.differs(x))
op("isinf")(lambda x: abs(x).equals(math.inf) if x.dtype.is_float else _is_infinite(x))
op("prims::isfinite")(lambda x: (x - x).equals(0))
op("logical_not")(lambda x: x.equals(0))
op("prims::real")(lambda x: x.apply("real"))
op("prims::imag")(lambda x: x.apply("imag"))
op("complex")(lambda real, imaginary: real.apply("complex", imaginary))
op("polar")(lambda length, angle: (length * angle.apply("cosine")).apply("complex", length * angle.apply("sine")))
op("_to_copy", "prims::convert_element_type")(lambda x, *_, result: converted(x, result.dtype))


@op("pow.Tensor_Scalar")
def _power_by_number(x: Traced, exponent: Value, *, result: TensorType) -> Traced:
    """PyTorch refuses a negative power of integers if it is a number, though not if it is a tensor."""
    base, power = (for_arithmetic(x.tracer, value, result.dtype) for value in (x, exponent))
    if result.dtype.kind in Kind.INTEGER:
        is_natural = as_tensor(x.tracer, exponent, dtypes.s64) >= 0
        base = x.tracer.require(base, is_natural, "an integer cannot be raised to a negative power")
    return maths.power(base, power)


def _precise(x: Traced) -> dtypes.DType:
    """So that the logarithm of a whole power is whole once it is rounded."""
    return dtypes.f64 if x.dtype.is_float else x.dtype


def _is_infinite(x: Traced) -> Traced:
    parts = x.to(dtypes.c128)
    return abs(parts.apply("real")).equals(math.inf) | abs(parts.apply("imag")).equals(math.inf)


def times(x: Traced, factor: Value) -> Traced:
    factor = as_tensor(x.tracer, factor, x.dtype)
    known = factor.known()
    return x if known is not None and known == 1 else x * factor


promoting(*_both("add"))(lambda a, b, alpha=1: a + times(b, alpha))
promoting(*_both("sub"))(lambda a, b, alpha=1: a - times(b, alpha))


@promoting(*_both("trunc"))
def _truncate(x: Traced) -> Traced:
    return select(x < 0, x.apply("ceil"), x.apply("floor")) if x.dtype.is_float else x


@promoting(*_both("sign"))
def _sign(x: Traced) -> Traced:
    """That of NaN is 0."""
    return x if x.dtype is dtypes.pred else (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


@op(*_both("signbit"))
def _sign_bit(x: Traced) -> Traced:
    if not x.dtype.is_float:
        return x < 0
    return x.primitive("bitcast-convert", type=TensorType(dtypes.DTYPES[f"s{x.dtype.bits}"], x.shape)) < 0


def _divisor(b: Traced) -> Traced:
    return b if b.dtype.kind in Kind.INEXACT else b.tracer.require(b, b.differs(0), "an integer is divided by zero")


promoting(*_both("fmod"))(lambda a, b: a.apply("remainder", _divisor(b)))
promoting(*_both("remainder"))(lambda a, b: maths.remainder(a, _divisor(b)))


@promoting("div", "true_divide")
def _divide(a: Traced, b: Traced, rounding_mode: str | None = None) -> Traced:
    a, b = broadcast_together(a, _divisor(b))
    if rounding_mode == "floor":
        return maths.floor_divide(a, b)
    return _truncate(a / b) if rounding_mode else a / b


promoting("floor_divide")(partial(_divide, rounding_mode="floor"))


@promoting(*_both("hypot"))
def _hypotenuse(a: Traced, b: Traced) -> Traced:
    return abs(a.apply("complex", b))


@promoting("clamp")
def _clamp(x: Traced, low: Traced | None, high: Traced | None) -> Traced:
    x = x if low is None else x.maximum(low)
    return x if high is None else x.minimum(high)


@op("where.self", "prims::where")
def _where(condition: Traced, chosen: Value, otherwise: Value, *, result: TensorType) -> Traced:
    choices = (as_tensor(condition.tracer, x, result.dtype) for x in (chosen, otherwise))
    return select(converted(condition, dtypes.pred), *choices)


def _compare(direction: str, a: Value, b: Value, *, context: Context) -> Traced:
    dtype = common_dtype(a, b)
    return as_tensor(context, a, dtype).apply("compare", as_tensor(context, b, dtype), direction=direction)


def _logical(primitive: str, a: Traced, b: Traced) -> Traced:
    return converted(a, dtypes.pred).apply(primitive, converted(b, dtypes.pred))


for _name in "eq", "ne", "lt", "le", "gt", "ge":
    op(*_both(_name))(partial(_compare, _name.upper()))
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
    return x.to(result.dtype).like(0).apply("atan2", x.to(result.dtype) + 0.0)
