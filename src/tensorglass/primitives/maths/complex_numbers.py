"""Complex arithmetic in terms of real arithmetic. Native code holds a complex number as its bits.

Throughout, z = a + bi and w = c + di. `elementwise/complex_references.py` has the interpreter's counterparts.
"""

from collections.abc import Callable
from math import inf, nan

from tensorglass.ir import dtypes
from tensorglass.primitives.maths.approximations import with_sign_of
from tensorglass.primitives.scalar import Scalar, instruction, select

Recipe = Callable[..., Scalar]


def parts(z: Scalar) -> tuple[Scalar, Scalar]:
    """The real and the imaginary part."""
    real = dtypes.real_part(z.dtype)
    return instruction("real", z, to=real), instruction("imag", z, to=real)


def make(real: Scalar, imaginary: Scalar) -> Scalar:
    """The complex number with these parts."""
    return instruction("complex", real, imaginary, to=dtypes.complex_of(real.dtype))


def on_both_parts(op: str) -> Recipe:
    """A recipe that applies a real op to the real parts and to the imaginary parts, as addition does."""

    def recipe(*operands: Scalar) -> Scalar:
        reals, imaginaries = zip(*map(parts, operands), strict=True)
        return make(reals[0].apply(op, *reals[1:]), imaginaries[0].apply(op, *imaginaries[1:]))

    return recipe


def in_double_precision(recipe: Recipe) -> Recipe:
    """A recipe that runs `recipe` in c128, and rounds the result to the dtype of the operands."""

    def widened(*operands: Scalar) -> Scalar:
        result = recipe(*(z.to(dtypes.c128) for z in operands))
        return result.to(operands[0].dtype)

    return widened


def library(name: str) -> Recipe:
    """A recipe that calls the C library in c128. Only its functions on doubles are passed alike on every machine."""
    return in_double_precision(lambda *operands: instruction(f"libm.{name}", *operands))


def multiply(z: Scalar, w: Scalar) -> Scalar:
    """z * w by the schoolbook formula, with no recovery of infinities."""
    (a, b), (c, d) = parts(z), parts(w)
    return make(a * c - b * d, a * d + b * c)


def is_finite(z: Scalar) -> Scalar:
    """Whether both parts are finite."""
    a, b = parts(z)
    return (abs(a) < inf) & (abs(b) < inf)


def is_infinite(z: Scalar) -> Scalar:
    """Whether either part is infinite. As in C, the other may be NaN."""
    a, b = parts(z)
    return abs(a).equals(inf) | abs(b).equals(inf)


@in_double_precision
def divide(z: Scalar, w: Scalar) -> Scalar:
    """z / w by Smith's method, which scales by the larger part of the divisor so that nothing overflows early."""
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
    of_infinite = select(is_finite(w), inf, a.like(nan))
    of_finite = select(is_infinite(w), 0, a.like(nan))
    size = select(is_infinite(z), of_infinite, of_finite)
    limit = make(size * (a * c + b * d), size * (b * c - a * d))
    by_zero = make(*(with_sign_of(c.like(inf), c) * part for part in parts(z)))
    return select(w.equals(0), by_zero, limit)


def magnitude(z: Scalar) -> Scalar:
    """|z|, without overflow in the squares."""
    return instruction("libm.hypot", *parts(z))


def sign(z: Scalar) -> Scalar:
    """z / |z|, or z itself if that is zero."""
    a, b = parts(z)
    size = magnitude(z)
    return select(size.equals(0), z, make(a / size, b / size))


@in_double_precision
def expm1(z: Scalar) -> Scalar:
    """exp(z) - 1. For small a the real part is expm1(a) cos b - 2 sin(b/2)**2, which avoids subtracting 1."""
    a, b = parts(z)
    half = (b / 2).apply("sine")
    real = a.apply("exponential-minus-one") * b.apply("cosine") - half * half * 2
    grown, imaginary = parts(z.apply("exponential"))
    return make(select((abs(a) < 1) & is_finite(z), real, grown - 1), imaginary)


@in_double_precision
def log1p(z: Scalar) -> Scalar:
    """log(1 + z). Near 0 the real part is log1p(|1 + z|**2 - 1) / 2, which avoids rounding 1 + a."""
    a, b = parts(z)
    near = (a * (a + 2) + b * b).apply("log-plus-one") / 2
    far = magnitude(make(a + 1, b)).apply("log")
    real = select(magnitude(z) < 0.5, near, far)
    return make(real, b.apply("atan2", a + 1))


@in_double_precision
def atan2(y: Scalar, x: Scalar) -> Scalar:
    """-i log((x + iy) / sqrt(x**2 + y**2))."""
    c, d = parts(y)
    direction = (x + make(-d, c)) / (x * x + y * y).apply("sqrt")
    a, b = parts(direction.apply("log"))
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


def compare(z: Scalar, w: Scalar, direction: str) -> Scalar:
    """A lexicographic comparison: by the real parts, and where those are equal by the imaginary ones."""
    (a, b), (c, d) = parts(z), parts(w)
    if direction == "EQ":
        return a.equals(c) & b.equals(d)
    if direction == "NE":
        return a.compare("NE", c) | b.compare("NE", d)
    return select(a.equals(c), b.compare(direction, d), a.compare(direction, c))
