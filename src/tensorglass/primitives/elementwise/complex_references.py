"""The interpreter's complex functions, where NumPy has none, or loses an infinity, a zero's sign or accuracy."""

import numpy as np

from tensorglass.ir.dtypes import Array


def make(real: Array, imaginary: Array) -> Array:
    """The c128 with these parts. Computing `real + 1j * imaginary` would turn an infinity into NaN."""
    result = np.empty(np.broadcast_shapes(real.shape, imaginary.shape), np.complex128)
    result.real, result.imag = real, imaginary
    return result


def divide(z: Array, w: Array) -> Array:
    """z / w, with the infinities and zeros that C99's Annex G asks for where the usual formula gives only NaN."""
    quotient = np.asarray(z / w)

    # An infinite operand makes the quotient infinite or zero, in the direction that the operands give.
    size = np.select([np.isinf(z) & np.isfinite(w), np.isfinite(z) & np.isinf(w)], [np.inf, 0], np.nan)
    direction = _direction(z) * _direction(w).conj()
    is_lost = np.isnan(quotient.real) & np.isnan(quotient.imag)
    quotient = np.where(is_lost, make(size * direction.real, size * direction.imag), quotient)

    infinity = np.copysign(np.inf, w.real)
    return np.where(w == 0, make(infinity * z.real, infinity * z.imag), quotient)


def _direction(z: Array) -> Array:
    """An infinite number with 1 for each infinite part and 0 for any other, or a finite one as it is."""
    units = (np.copysign(np.isinf(part), part) for part in (z.real, z.imag))
    return np.where(np.isinf(z), make(*units), z)


def reciprocal(z: Array) -> Array:
    """1 / z, with the limits of `divide`."""
    return divide(np.ones_like(z), z)


def power(z: Array, w: Array) -> Array:
    """exp(w log z), in which a part that is zero cancels an infinite one."""

    def times(x: Array, y: Array) -> Array:
        return np.where(((x == 0) & np.isinf(y)) | ((y == 0) & np.isinf(x)), 0, x * y)

    logarithm = np.log(z)
    a, b = logarithm.real, logarithm.imag
    c, d = w.real, w.imag
    general = np.exp(make(times(a, c) - times(b, d), times(a, d) + times(b, c)))
    return np.select([(w == 0) | (z == 1), (z == 0) & (c > 0)], [1, 0], general)


def expm1(z: Array) -> Array:
    """exp(z) - 1. NumPy's is used only near the imaginary axis, where the subtraction would cancel."""
    grown = np.exp(z)
    is_near = (np.abs(z.real) < 1) & np.isfinite(z)
    return make(np.where(is_near, np.expm1(z).real, grown.real - 1), grown.imag)


def log1p(z: Array) -> Array:
    """log(1 + z), accurate near 0, where NumPy's is not. There the real part is log1p(|1 + z|**2 - 1) / 2."""
    near = np.log1p(z.real * (z.real + 2) + z.imag**2) / 2
    return make(np.where(np.abs(z) < 0.5, near, np.log1p(z).real), np.arctan2(z.imag, z.real + 1))


def atan2(y: Array, x: Array) -> Array:
    """-i log((x + iy) / sqrt(x**2 + y**2))."""
    logarithm = np.log(divide(x + make(-y.imag, y.real), np.sqrt(x * x + y * y)))
    return make(logarithm.imag, -logarithm.real)
