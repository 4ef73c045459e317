"""Special functions that have no primitive. They are computed in f64, from their asymptotic series."""

import math
from collections.abc import Callable, Sequence
from functools import reduce

from tensorglass.importers.aten.registry import op
from tensorglass.ir import dtypes
from tensorglass.tracing.tracer import Traced, select

_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)
"""B2, B4 and so on."""
_SHIFT = 9
"""From here on, the series with those numbers are as accurate as f64."""
_TAIL, _FRACTIONS = 2.5, 40

Function = Callable[[Traced], Traced]


def _in_f64(*names: str) -> Callable[[Function], Function]:
    def define(function: Function) -> Function:
        op(*names)(lambda x: function(x.to(dtypes.f64)))
        return function

    return define


def _polynomial(x: Traced, coefficients: Sequence[float]) -> Traced:
    return reduce(lambda total, coefficient: total * x + coefficient, reversed(coefficients), x.like(0))


@_in_f64("erfc")
def _erfc(x: Traced) -> Traced:
    """1 - erf cancels in the tail, where Laplace's continued fraction converges fast."""
    fraction = reduce(lambda rest, k: x + k / 2 / rest, range(_FRACTIONS, 0, -1), x)
    return select(x < _TAIL, 1 - x.apply("erf"), (-x * x).apply("exponential") / (fraction * math.sqrt(math.pi)))


@_in_f64("erfinv")
def _inverse_erf(x: Traced) -> Traced:
    """Halley's method, from Winitzki's approximation."""
    size, shape = abs(x), 0.147
    logarithm = (-size).apply("log-plus-one") + size.apply("log-plus-one")
    middle = 2 / (math.pi * shape) + logarithm / 2
    root = ((middle * middle - logarithm / shape).apply("sqrt") - middle).maximum(0).apply("sqrt")
    for _ in range(3):
        miss = select(size < 0.5, root.apply("erf") - size, 1 - size - _erfc(root))
        root -= miss / (2 / math.sqrt(math.pi) * (-root * root).apply("exponential") + root * miss)
    return select(size.equals(1), math.inf, root) * x.apply("sign")


def _angle(x: Traced) -> Traced:
    """pi x, less the nearest multiple of pi."""
    return (x - x.apply("round-nearest-even")) * math.pi


@_in_f64("lgamma")
def _log_gamma(x: Traced) -> Traced:
    z = select(x < 0, 1 - x, x)
    far = z + _SHIFT
    series = _polynomial(1 / (far * far), [b / (2 * k * (2 * k - 1)) for k, b in enumerate(_BERNOULLI, 1)]) / far
    stirling = (far - 0.5) * far.apply("log") - far + math.log(2 * math.pi) / 2 + series
    value = reduce(lambda total, k: total - (z + k).apply("log"), range(_SHIFT), stirling)
    reflected = (math.pi / abs(_angle(x).apply("sine"))).apply("log") - value
    value = select(x.equals(1) | x.equals(2), 0, select(x < 0, reflected, value))
    return select(abs(x).equals(math.inf), math.inf, value)


@_in_f64("digamma")
def _digamma(x: Traced) -> Traced:
    z = select(x < 0, 1 - x, x)
    far = z + _SHIFT
    series = _polynomial(1 / (far * far), [0, *(b / (2 * k) for k, b in enumerate(_BERNOULLI, 1))])
    value = reduce(lambda total, k: total - 1 / (z + k), range(_SHIFT), far.apply("log") - 0.5 / far - series)
    reflected = select(_angle(x).equals(0), math.nan, value - math.pi / _angle(x).apply("tan"))
    return select(x < 0, reflected, select(x.equals(0), -1 / x, value))
