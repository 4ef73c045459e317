"""Complex arithmetic in terms of real arithmetic. Native code holds a complex number as its bits."""

from collections.abc import Callable
from math import inf, nan

from tensorglass.ir import dtypes
from tensorglass.primitives.maths.approximations import with_sign_of
from tensorglass.primitives.scalar import Scalar, instruction, select

Recipe = Callable[..., Scalar]


def parts(z: Scalar) -> tuple[Scalar, Scalar]:
    real = dtypes.real_part(z.dtype)
    return instruction("real", z, to=real), instruction("imag", z, to=real)


def make(real: Scalar, imaginary: Scalar) -> Scalar:
    return instruction("complex", real, imaginary, to=dtypes.complex_of(real.dtype))


def on_both_parts(op: str) -> Recipe:
    return lambda *operands: make(*(first.apply(op, *rest) for first, *rest in zip(*map(parts, operands), strict=True)))


def in_double_precision(recipe: Recipe) -> Recipe:
    return lambda *operands: recipe(*(z.to(dtypes.c128) for z in operands)).to(operands[0].dtype)


def library(name: str) -> Recipe:
    """Only C's functions on doubles are called in the same way on every machine."""
    return in_double_precision(lambda *operands: instruction(f"libm.{name}", *operands))


def multiply(z: Scalar, w: Scalar) -> Scalar:
    (a, b), (c, d) = parts(z), parts(w)
    return make(a * c - b * d, a * d + b * c)


def is_finite(z: Scalar) -> Scalar:
    a, b = parts(z)
    return (abs(a) < inf) & (abs(b) < inf)


def is_infinite(z: Scalar) -> Scalar:
    """As in C, one infinite part makes it so, even if the other is NaN."""
    a, b = parts(z)
    return abs(a).equals(inf) | abs(b).equals(inf)


@in_double_precision
def divide(z: Scalar, w: Scalar) -> Scalar:
    """Smith's method, which scales by the larger part of the divisor so that nothing overflows early."""
    (a, b), (c, d) = parts(z), parts(w)
    is_flat = abs(c) >= abs(d)
    larger, smaller = select(is_flat, c, d), select(is_flat, d, c)
    ratio = smaller / larger
    scale = larger + smaller * ratio
    real = select(is_flat, a + b * ratio, b + a * ratio) / scale
    imaginary = select(is_flat, b - a * ratio, b * ratio - a) / scale
    return select(real.is_nan() & imaginary.is_nan(), _limit_of_quotient(z, w), make(real, imaginary))


def _limit_of_quotient(z: Scalar, w: Scalar) -> Scalar:
    """The infinity or zero that C99's Annex G gives for an infinite operand or a zero divisor, or else NaN."""

    def direction(x: Scalar) -> Scalar:
        units = (with_sign_of(abs(part).equals(inf).to(part.dtype), part) for part in parts(x))
        return select(is_infinite(x), make(*units), x)

    (a, b), (c, d) = parts(direction(z)), parts(direction(w))
    size = select(is_infinite(z), select(is_finite(w), inf, a.like(nan)), select(is_infinite(w), 0, a.like(nan)))
    limit = make(size * (a * c + b * d), size * (b * c - a * d))
    by_zero = make(*(with_sign_of(c.like(inf), c) * part for part in parts(z)))
    return select(w.equals(0), by_zero, limit)


def magnitude(z: Scalar) -> Scalar:
    return instruction("libm.hypot", *parts(z))


def sign(z: Scalar) -> Scalar:
    (a, b), size = parts(z), magnitude(z)
    return select(size.equals(0), z, make(a / size, b / size))


@in_double_precision
def expm1(z: Scalar) -> Scalar:
    a, b = parts(z)
    half = (b / 2).apply("sine")
    real = a.apply("exponential-minus-one") * b.apply("cosine") - half * half * 2
    grown, imaginary = parts(z.apply("exponential"))
    return make(select((abs(a) < 1) & is_finite(z), real, grown - 1), imaginary)


@in_double_precision
def log1p(z: Scalar) -> Scalar:
    a, b = parts(z)
    near = (a * (a + 2) + b * b).apply("log-plus-one") / 2
    real = select(magnitude(z) < 0.5, near, magnitude(make(a + 1, b)).apply("log"))
    return make(real, b.apply("atan2", a + 1))


@in_double_precision
def atan2(y: Scalar, x: Scalar) -> Scalar:
    """-i log((x + iy) / sqrt(x**2 + y**2))."""
    c, d = parts(y)
    a, b = parts(((x + make(-d, c)) / (x * x + y * y).apply("sqrt")).apply("log"))
    return make(b, -a)


@in_double_precision
def power(z: Scalar, w: Scalar) -> Scalar:
    """exp(w log z), in which a part that is zero cancels an infinite one. So real operands have their real limits."""

    def times(x: Scalar, y: Scalar) -> Scalar:
        cancels = (x.equals(0) & abs(y).equals(inf)) | (y.equals(0) & abs(x).equals(inf))
        return select(cancels, 0, x * y)

    (a, b), (c, d) = parts(z.apply("log")), parts(w)
    general = make(times(a, c) - times(b, d), times(a, d) + times(b, c)).apply("exponential")
    return select(w.equals(0) | z.equals(1), 1, select(z.equals(0) & (c > 0), 0, general))


def precedes(z: Scalar, w: Scalar, direction: str) -> Scalar:
    """By the real parts, and where those are equal by the imaginary ones."""
    (a, b), (c, d) = parts(z), parts(w)
    if direction in ("EQ", "NE"):
        return a.equals(c) & b.equals(d) if direction == "EQ" else a.compare("NE", c) | b.compare("NE", d)
    return select(a.equals(c), b.compare(direction, d), a.compare(direction, c))
