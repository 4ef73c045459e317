"""Fourier transforms."""

from collections.abc import Sequence

from tensorglass.importers.aten.registry import op
from tensorglass.ir import dtypes, sizes
from tensorglass.ir.sizes import Shape, Size
from tensorglass.primitives.context import pick
from tensorglass.tracing.tracer import Traced

_UNSCALED, _BY_LENGTH = 0, 2
"""PyTorch's modes of normalisation. The one between them divides by the root of the length."""


def _along(x: Traced, axis: int, kind: str, length: Size | None = None) -> Traced:
    length = x.tracer.assume.exact(x.shape[axis] if length is None else length)
    return x.move(axis, -1).primitive("fft", fft_type=kind, fft_length=(length,)).move(-1, axis)


def _normalised(x: Traced, lengths: Shape, mode: int, is_inverse: bool) -> Traced:
    """A transform scaled as its mode says. The inverse primitive has divided by the length already."""
    exponent = int(is_inverse) - mode / 2
    if not exponent:
        return x
    length = x.tracer.assume.exact(sizes.product(lengths))
    factor: float = length**exponent
    return x * factor


@op("_fft_c2c")
def _complex_to_complex(x: Traced, axes: Sequence[int], mode: int, is_forward: bool) -> Traced:
    for axis in axes:
        x = _along(x, axis, "FFT" if is_forward else "IFFT")
    return _normalised(x, pick(x.shape, axes), mode, not is_forward)


@op("_fft_r2c")
def _real_to_complex(x: Traced, axes: Sequence[int], mode: int, is_one_sided: bool) -> Traced:
    if not is_one_sided:
        dtype = dtypes.c128 if x.dtype is dtypes.f64 else dtypes.c64
        return _complex_to_complex(x.to(dtype), axes, mode, is_forward=True)
    spectrum = _complex_to_complex(_along(x, axes[-1], "RFFT"), axes[:-1], _UNSCALED, is_forward=True)
    return _normalised(spectrum, pick(x.shape, axes), mode, is_inverse=False)


@op("_fft_c2r")
def _complex_to_real(x: Traced, axes: Sequence[int], mode: int, length: Size) -> Traced:
    half = _complex_to_complex(x, axes[:-1], _BY_LENGTH, is_forward=False).slice(axes[-1], 0, length // 2 + 1)
    signal = _along(half, axes[-1], "IRFFT", length)
    return _normalised(signal, pick(signal.shape, axes), mode, is_inverse=True)


op("prims::fft_c2c")(lambda x, dim, forward: _complex_to_complex(x, dim, _UNSCALED, forward))
op("prims::fft_r2c")(lambda x, dim, onesided: _real_to_complex(x, dim, _UNSCALED, onesided))
op("prims::fft_c2r")(lambda x, dim, last_dim_size: _complex_to_real(x, dim, _UNSCALED, last_dim_size))
