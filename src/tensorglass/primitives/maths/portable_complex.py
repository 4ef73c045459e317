"""The C library's functions of c128 from those of f64. The inverse functions use Kahan's forms, by two roots.

They follow C99's Annex G: on the sides of cuts, and at zeros, infinities and NaN.
"""

import math
from collections.abc import Callable, Mapping

import numpy as np

from tensorglass.primitives.maths.approximations import with_sign_of
from tensorglass.primitives.maths.complex_numbers import is_infinite, magnitude, make, parts
from tensorglass.primitives.scalar import Scalar, select

Function = Callable[[Scalar], Scalar]


def _times(factor: Scalar, small: Scalar) -> Scalar:
    """A product that stays zero where the first factor has overflowed."""
    return select(small.equals(0), small * with_sign_of(small.like(1), factor), factor * small)


def _has_no_angle(b: Scalar) -> Scalar:
    """Whether its sine and cosine are NaN."""
    return ~(abs(b) < np.inf)


def _exp(z: Scalar) -> Scalar:
    a, b = parts(z)
    root = (a / 2).apply("exponential")  # the whole may overflow where its parts do not
    real, imaginary = (_times(root, _times(root, b.apply(op))) for op in ("cosine", "sine"))
    limit = select(a < 0, make(a.like(0), with_sign_of(a.like(0), b)), make(a, a.like(np.nan)))
    return select(abs(a).equals(np.inf) & _has_no_angle(b), limit, make(real, imaginary))


def _log(z: Scalar) -> Scalar:
    a, b = parts(z)
    large, small = abs(a).apply("maximum", abs(b)), abs(a).apply("minimum", abs(b))
    near = ((large - 1) * (large + 1) + small * small).apply("log-plus-one") / 2
    scale = select(large > 2, a.like(0.5), select(large < 2.0**-1000, a.like(2.0**64), 1))
    far = magnitude(make(a * scale, b * scale)).apply("log") - scale.apply("log")
    return make(select((large > 0.7) & (large < 1.4), near, far), b.apply("atan2", a))


def _sqrt(z: Scalar) -> Scalar:
    a, b = parts(z)
    is_large = abs(a).apply("maximum", abs(b)) > 1
    scale, back = select(is_large, a.like(2.0**-3), 2.0**107), select(is_large, a.like(2), 2.0**-54)
    larger = (abs(a) * scale + magnitude(make(a * scale, b * scale))).apply("sqrt") * back
    smaller = select(larger.equals(0), 0, abs(b) / (larger * 2))
    root = make(select(a < 0, smaller, larger), with_sign_of(select(a < 0, larger, smaller), b))
    return select(abs(b).equals(np.inf), make(abs(b), b), root)


def _hyperbolic(real: str, imaginary: str) -> Function:
    def function(z: Scalar) -> Scalar:
        a, b = parts(z)
        first, second = a.apply(real), a.apply(imaginary)
        general = make(_times(first, b.apply("cosine")), _times(second, b.apply("sine")))
        # With no angle, a factor of zero still gives zero, and an infinite one an infinite number.
        real_limit = select(first.equals(0), first, select(abs(a).equals(np.inf), np.inf, a.like(np.nan)))
        limit = make(real_limit, select(second.equals(0), 0, a.like(np.nan)))
        return select(_has_no_angle(b), limit, general)

    return function


def _tanh(z: Scalar) -> Scalar:
    a, b = parts(z)
    sine, cosine, grown = b.apply("sine"), b.apply("cosine"), a.apply("sinh")
    divisor = grown * grown + cosine * cosine
    near = make(grown * a.apply("cosh") / divisor, sine * cosine / divisor)
    far = make(with_sign_of(a.like(1), a), sine * cosine * 4 * (abs(a) * -2).apply("exponential"))
    real, imaginary = parts(select((abs(a) > 30) & ~_has_no_angle(b), far, near))
    general = make(select(a.equals(0), a, real), select(b.equals(0), b, imaginary))
    limit = make(with_sign_of(a.like(1), a), with_sign_of(a.like(0), b))
    return select(abs(a).equals(np.inf) & _has_no_angle(b), limit, general)


def _roots(z: Scalar) -> tuple[Scalar, ...]:
    """The parts of sqrt(1 - z) and of sqrt(1 + z)."""
    a, b = parts(z)
    return *parts(_sqrt(make(1 - a, -b))), *parts(_sqrt(make(a + 1, b)))


def _asin(z: Scalar) -> Scalar:
    (a, b), (p, q, r, s) = parts(z), _roots(z)
    real = select(a.equals(0), a, a.apply("atan2", select(is_infinite(z), abs(b), p * r - q * s)))
    return make(real, select(is_infinite(z), with_sign_of(a.like(np.inf), b), (p * s - q * r).apply("asinh")))


def _acos(z: Scalar) -> Scalar:
    (a, b), (p, q, r, s) = parts(z), _roots(z)
    general = make(select(a.equals(0), math.pi / 2, p.apply("atan2", r) * 2), (r * q - s * p).apply("asinh"))
    limit = make(abs(b).apply("atan2", a), -with_sign_of(a.like(np.inf), b))
    return select(is_infinite(z), limit, general)


def _acosh(z: Scalar) -> Scalar:
    a, b = parts(_acos(z))
    return make(abs(b), with_sign_of(a, parts(z)[1]))


def _atanh(z: Scalar) -> Scalar:
    a, b = parts(z)
    size, far = abs(a), magnitude(z) > 2.0**500
    distance = magnitude(make(1 - size, b))
    real = select(
        distance < 2.0**-500,
        (math.log(2) - distance.apply("log")) / 2,
        (size / distance * 4 / distance).apply("log-plus-one") / 4,
    )
    real = select(is_infinite(z) | a.equals(0), 0, real)
    imaginary = select(far & ~b.is_nan(), math.pi / 2, abs(b * 2).apply("atan2", (1 - size) * (size + 1) - b * b) / 2)
    return make(with_sign_of(real, a), with_sign_of(imaginary, b))


def _turned(function: Function, back: bool = True) -> Function:
    """-i f(iz), or f(iz)."""

    def turned(z: Scalar) -> Scalar:
        a, b = parts(z)
        c, d = parts(value := function(make(-b, a)))
        return make(d, -c) if back else value

    return turned


_sinh, _cosh = _hyperbolic("sinh", "cosh"), _hyperbolic("cosh", "sinh")
FUNCTIONS: Mapping[str, Callable[..., Scalar]] = {
    "cexp": _exp,
    "clog": _log,
    "csqrt": _sqrt,
    "csinh": _sinh,
    "ccosh": _cosh,
    "ctanh": _tanh,
    "csin": _turned(_sinh),
    "ccos": _turned(_cosh, back=False),
    "ctan": _turned(_tanh),
    "casin": _asin,
    "cacos": _acos,
    "casinh": _turned(_asin),
    "cacosh": _acosh,
    "catanh": _atanh,
}
