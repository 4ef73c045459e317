"""The C library's functions of c128, built from those of f64, for a machine that has no C library.

They follow C99's Annex G on each side of a branch cut, and at zeros, infinities and NaN, which
`tests/primitives/test_special_values.py` checks. The inverse sine and cosine use Kahan's formulas, from the square
roots of 1 - z and 1 + z. Throughout, z = a + bi.
"""

import math
from collections.abc import Callable, Mapping

import numpy as np

from tensorglass.primitives.maths.approximations import with_sign_of
from tensorglass.primitives.maths.complex_numbers import is_infinite, magnitude, make, parts
from tensorglass.primitives.scalar import Scalar, select

_Unary = Callable[[Scalar], Scalar]


def _times(factor: Scalar, small: Scalar) -> Scalar:
    """A product that stays zero where the first factor has overflowed."""
    return select(small.equals(0), small * with_sign_of(small.like(1), factor), factor * small)


def _has_no_angle(b: Scalar) -> Scalar:
    """Whether an imaginary part is infinite or NaN, so that its sine and cosine are NaN."""
    return ~(abs(b) < np.inf)


def _exp(z: Scalar) -> Scalar:
    """exp(a) * (cos b + i sin b)."""
    a, b = parts(z)
    root = (a / 2).apply("exponential")  # the whole may overflow where its parts do not
    real, imaginary = (_times(root, _times(root, b.apply(op))) for op in ("cosine", "sine"))
    limit = select(a < 0, make(a.like(0), with_sign_of(a.like(0), b)), make(a, a.like(np.nan)))
    return select(abs(a).equals(np.inf) & _has_no_angle(b), limit, make(real, imaginary))


def _log(z: Scalar) -> Scalar:
    """log|z| + i atan2(b, a). Near the unit circle, log1p(|z|**2 - 1) / 2 keeps the digits that |z| would lose."""
    a, b = parts(z)
    large = abs(a).apply("maximum", abs(b))
    small = abs(a).apply("minimum", abs(b))
    near = ((large - 1) * (large + 1) + small * small).apply("log-plus-one") / 2
    # Scaling keeps the magnitude from overflowing or becoming subnormal.
    scale = select(large > 2, a.like(0.5), select(large < 2.0**-1000, a.like(2.0**64), 1))
    far = magnitude(make(a * scale, b * scale)).apply("log") - scale.apply("log")
    real = select((large > 0.7) & (large < 1.4), near, far)
    return make(real, b.apply("atan2", a))


def _sqrt(z: Scalar) -> Scalar:
    """The principal root. Its larger part is sqrt((|a| + |z|) / 2), and the other is |b| over twice that."""
    a, b = parts(z)
    is_large = abs(a).apply("maximum", abs(b)) > 1
    # Scaling avoids overflow and subnormals. In both cases, scale * back**2 is the formula's 1/2.
    scale = select(is_large, a.like(2.0**-3), 2.0**107)
    back = select(is_large, a.like(2), 2.0**-54)
    larger = (abs(a) * scale + magnitude(make(a * scale, b * scale))).apply("sqrt") * back
    smaller = select(larger.equals(0), 0, abs(b) / (larger * 2))
    root = make(select(a < 0, smaller, larger), with_sign_of(select(a < 0, larger, smaller), b))
    return select(abs(b).equals(np.inf), make(abs(b), b), root)


def _hyperbolic(real: str, imaginary: str) -> _Unary:
    """The function real(a) cos b + i imaginary(a) sin b, which is sinh or cosh for the right pair of ops."""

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
    """(sinh a cosh a + i sin b cos b) / (sinh(a)**2 + cos(b)**2), or its asymptote where |a| is large."""
    a, b = parts(z)
    sine, cosine = b.apply("sine"), b.apply("cosine")
    sinh = a.apply("sinh")
    divisor = sinh * sinh + cosine * cosine
    near = make(sinh * a.apply("cosh") / divisor, sine * cosine / divisor)
    far = make(with_sign_of(a.like(1), a), sine * cosine * 4 * (abs(a) * -2).apply("exponential"))
    real, imaginary = parts(select((abs(a) > 30) & ~_has_no_angle(b), far, near))
    general = make(select(a.equals(0), a, real), select(b.equals(0), b, imaginary))
    limit = make(with_sign_of(a.like(1), a), with_sign_of(a.like(0), b))
    return select(abs(a).equals(np.inf) & _has_no_angle(b), limit, general)


def _roots(z: Scalar) -> tuple[Scalar, ...]:
    """The parts p, q, r and s of sqrt(1 - z) = p + qi and sqrt(1 + z) = r + si."""
    a, b = parts(z)
    return *parts(_sqrt(make(1 - a, -b))), *parts(_sqrt(make(a + 1, b)))


def _asin(z: Scalar) -> Scalar:
    a, b = parts(z)
    p, q, r, s = _roots(z)
    adjacent = select(is_infinite(z), abs(b), p * r - q * s)
    real = select(a.equals(0), a, a.apply("atan2", adjacent))
    imaginary = select(is_infinite(z), with_sign_of(a.like(np.inf), b), (p * s - q * r).apply("asinh"))
    return make(real, imaginary)


def _acos(z: Scalar) -> Scalar:
    a, b = parts(z)
    p, q, r, s = _roots(z)
    real = select(a.equals(0), math.pi / 2, p.apply("atan2", r) * 2)
    imaginary = (r * q - s * p).apply("asinh")
    limit = make(abs(b).apply("atan2", a), -with_sign_of(a.like(np.inf), b))
    return select(is_infinite(z), limit, make(real, imaginary))


def _acosh(z: Scalar) -> Scalar:
    """i acos(z) or -i acos(z), whichever has a real part that is not negative."""
    a, b = parts(_acos(z))
    return make(abs(b), with_sign_of(a, parts(z)[1]))


def _atanh(z: Scalar) -> Scalar:
    """log((1 + z) / (1 - z)) / 2, computed in the first quadrant and then given the signs of z."""
    a, b = parts(z)
    size = abs(a)
    distance = magnitude(make(1 - size, b))  # from the pole at 1
    at_pole = (math.log(2) - distance.apply("log")) / 2
    elsewhere = (size / distance * 4 / distance).apply("log-plus-one") / 4
    real = select(distance < 2.0**-500, at_pole, elsewhere)
    real = select(is_infinite(z) | a.equals(0), 0, real)

    is_far = magnitude(z) > 2.0**500  # the squares would overflow
    angle = abs(b * 2).apply("atan2", (1 - size) * (size + 1) - b * b) / 2
    imaginary = select(is_far & ~b.is_nan(), math.pi / 2, angle)
    return make(with_sign_of(real, a), with_sign_of(imaginary, b))


def _turned(function: _Unary, back: bool = True) -> _Unary:
    """The function -i f(iz), or f(iz) if not turned `back`. This relates circular functions to hyperbolic ones."""

    def turned(z: Scalar) -> Scalar:
        a, b = parts(z)
        value = function(make(-b, a))
        if not back:
            return value
        c, d = parts(value)
        return make(d, -c)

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
