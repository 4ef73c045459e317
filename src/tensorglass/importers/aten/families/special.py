"""Special functions that have no primitive. They are computed in f64, from their asymptotic series."""

import math
from collections.abc import Callable, Sequence

from tensorglass.importers.aten.registry import op
from tensorglass.ir import dtypes
from tensorglass.tracing.tracer import Traced, select

_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)
"""The Bernoulli numbers B2, B4 and so on."""
_SHIFT = 9
"""The argument from which the series with those numbers are as accurate as f64."""
_ERFC_TAIL = 2.5
_ERFC_FRACTION_DEPTH = 40

Unary = Callable[[Traced], Traced]


def _in_f64(*names: str) -> Callable[[Unary], Unary]:
    def define(function: Unary) -> Unary:
        op(*names)(lambda x: function(x.to(dtypes.f64)))
        return function

    return define


def _polynomial(x: Traced, coefficients: Sequence[float]) -> Traced:
    """A polynomial by Horner's rule. The constant term is first."""
    total = x.like(0)
    for coefficient in reversed(coefficients):
        total = total * x + coefficient
    return total


@_in_f64("erfc")
def _erfc(x: Traced) -> Traced:
    """1 - erf(x). In the tail, where that cancels, Laplace's continued fraction converges fast."""
    fraction = x
    for k in range(_ERFC_FRACTION_DEPTH, 0, -1):
        fraction = x + k / 2 / fraction
    tail = (-x * x).apply("exponential") / (fraction * math.sqrt(math.pi))
    return select(x < _ERFC_TAIL, 1 - x.apply("erf"), tail)


@_in_f64("erfinv")
def _inverse_erf(x: Traced) -> Traced:
    """The inverse of erf, by Halley's method from Winitzki's approximation."""
    size = abs(x)
    a = 0.147  # Winitzki's constant
    logarithm = (-size).apply("log-plus-one") + size.apply("log-plus-one")
    middle = 2 / (math.pi * a) + logarithm / 2
    square = (middle * middle - logarithm / a).apply("sqrt") - middle
    root = square.maximum(0).apply("sqrt")
    for _ in range(3):
        residual = select(size < 0.5, root.apply("erf") - size, 1 - size - _erfc(root))
        slope = 2 / math.sqrt(math.pi) * (-root * root).apply("exponential")
        root -= residual / (slope + root * residual)
    return select(size.equals(1), math.inf, root) * x.apply("sign")


def _angle(x: Traced) -> Traced:
    """pi x, less the nearest multiple of pi."""
    return (x - x.apply("round-nearest-even")) * math.pi


@_in_f64("lgamma")
def _log_gamma(x: Traced) -> Traced:
    """log |gamma(x)|: Stirling's series further out, the recurrence to come back, and reflection below 0."""
    z = select(x < 0, 1 - x, x)
    far = z + _SHIFT
    series = _polynomial(1 / (far * far), [b / (2 * k * (2 * k - 1)) for k, b in enumerate(_BERNOULLI, 1)]) / far
    value = (far - 0.5) * far.apply("log") - far + math.log(2 * math.pi) / 2 + series
    for k in range(_SHIFT):
        value -= (z + k).apply("log")
    reflected = (math.pi / abs(_angle(x).apply("sine"))).apply("log") - value
    value = select(x.equals(1) | x.equals(2), 0, select(x < 0, reflected, value))
    return select(abs(x).equals(math.inf), math.inf, value)


@_in_f64("digamma")
def _digamma(x: Traced) -> Traced:
    """The derivative of log gamma(x), by the same three steps."""
    z = select(x < 0, 1 - x, x)
    far = z + _SHIFT
    series = _polynomial(1 / (far * far), [0, *(b / (2 * k) for k, b in enumerate(_BERNOULLI, 1))])
    value = far.apply("log") - 0.5 / far - series
    for k in range(_SHIFT):
        value -= 1 / (z + k)
    reflected = select(_angle(x).equals(0), math.nan, value - math.pi / _angle(x).apply("tan"))
    return select(x < 0, reflected, select(x.equals(0), -1 / x, value))
