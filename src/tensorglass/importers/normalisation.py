"""Layer, batch, group and RMS normalisation. Narrow floats are computed on in f32, and rounded once."""

from collections.abc import Sequence
from typing import NamedTuple

from tensorglass.importers.elementary import wide_float
from tensorglass.importers.traced import Traced
from tensorglass.ir.errors import Error


class Normalised(NamedTuple):
    """The statistics are in f32 or wider, and keep the axes that they are of, with size 1."""

    result: Traced
    mean: Traced
    inverse_deviation: Traced


def moments(x: Traced, axes: Sequence[int] | None) -> tuple[Traced, Traced]:
    """The mean and the variance, as in `Normalised`. It takes two passes, since E[x²] - E[x]² cancels."""
    wide = wide_float(x)
    mean = wide.mean(axes, keep=True)
    centred = wide - mean
    return mean, (centred * centred).mean(axes, keep=True)


def _standardised(x: Traced, axes: Sequence[int], epsilon: float) -> Normalised:
    wide = wide_float(x)
    mean, variance = moments(wide, axes)
    inverse_deviation = (variance + epsilon).apply("rsqrt")
    return Normalised((wide - mean) * inverse_deviation, mean, inverse_deviation)


def _affine(x: Traced, scale: Traced | None, bias: Traced | None) -> Traced:
    x = x if scale is None else x * scale.to(x.dtype).stretch(x.shape)
    return x if bias is None else x + bias.to(x.dtype).stretch(x.shape)


def layer_norm(x: Traced, axes: Sequence[int], scale: Traced | None, bias: Traced | None, epsilon: float) -> Normalised:
    standard = _standardised(x, axes, epsilon)
    return standard._replace(result=_affine(standard.result, scale, bias).to(x.dtype))


def rms_norm(x: Traced, axes: Sequence[int], scale: Traced | None, epsilon: float) -> Traced:
    wide = wide_float(x)
    return _affine(wide * ((wide * wide).mean(axes, keep=True) + epsilon).apply("rsqrt"), scale, None).to(x.dtype)


def for_channels(values: Traced, x: Traced) -> Traced:
    """One value for each channel, shaped to broadcast along axis 1 of `x`."""
    channels = x.shape[x.axis(1)]
    if not x.context.assume.equal(values.size, channels, guess=True):
        raise Error(f"there are {channels} channels, but {values.size} values for them")
    return values.reshape([channels, *[1] * (x.rank - 2)])


def _affine_for_channels(x: Traced, scale: Traced | None, bias: Traced | None) -> Traced:
    return _affine(x, *(None if values is None else for_channels(values, x) for values in (scale, bias)))


def batch_moments(x: Traced) -> tuple[Traced, Traced]:
    """The mean and the variance of each channel, as vectors."""
    mean, variance = moments(x, [axis for axis in range(x.rank) if axis != x.axis(1)])
    return mean.reshape(x.shape[1:2]), variance.reshape(x.shape[1:2])


def batch_norm(
    x: Traced, mean: Traced, variance: Traced, scale: Traced | None, bias: Traced | None, epsilon: float
) -> Traced:
    """With the given statistics for each channel: running ones, or `batch_moments`."""
    wide = wide_float(x)
    factor = (for_channels(variance, x).to(wide.dtype) + epsilon).apply("rsqrt")
    factor = factor if scale is None else factor * for_channels(scale, x).to(wide.dtype)
    return _affine_for_channels((wide - for_channels(mean, x).to(wide.dtype)) * factor, None, bias).to(x.dtype)


def group_norm(x: Traced, groups: int, scale: Traced | None, bias: Traced | None, epsilon: float) -> Normalised:
    """The scale and the bias are for each channel, and the statistics have the shape [batch, groups, 1, ...]."""
    channels = x.shape[x.axis(1)]
    if groups < 1 or not x.context.assume.equal(channels % groups, 0, guess=True):
        raise Error(f"{channels} channels do not make {groups} equal groups")
    grouped = x.reshape([x.shape[0], groups, channels // groups, *x.shape[2:]])
    standard = _standardised(grouped, range(2, grouped.rank), epsilon)
    return standard._replace(result=_affine_for_channels(standard.result.reshape(x.shape), scale, bias).to(x.dtype))
