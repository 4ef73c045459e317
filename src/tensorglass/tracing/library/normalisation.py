"""Layer, RMS, group and batch normalisation."""

from collections.abc import Sequence

import numpy as np

from tensorglass.ir.errors import Error
from tensorglass.primitives.context import other_axes
from tensorglass.tracing.library.maths import wide_float
from tensorglass.tracing.library.reductions import moments
from tensorglass.tracing.tracer import Traced


def inverse_deviation(variance: Traced, epsilon: float) -> Traced:
    """1 / sqrt(variance + epsilon)."""
    return (variance + epsilon).apply("rsqrt")


def standardize(x: Traced, axes: Sequence[int], epsilon: float) -> Traced:
    """(x - mean) / sqrt(variance + epsilon) over the axes: layer, group or instance norm without the affine part."""
    if x.tracer.keeps_composites and x.dtype.is_float:
        return _composite("layer-norm", x, axes, epsilon)
    wide = wide_float(x)
    mean, variance = moments(wide, axes)
    factor = inverse_deviation(variance, epsilon)
    return ((wide - mean) * factor).to(x.dtype)


def rms_normalize(x: Traced, axes: Sequence[int], epsilon: float) -> Traced:
    """x / sqrt(mean(x²) + epsilon) over the axes: RMS norm without the scale."""
    if x.tracer.keeps_composites and x.dtype.is_float:
        return _composite("rms-norm", x, axes, epsilon)
    wide = wide_float(x)
    mean_square = (wide * wide).mean(axes, keep=True)
    return (wide * inverse_deviation(mean_square, epsilon)).to(x.dtype)


def _composite(op: str, x: Traced, axes: Sequence[int], epsilon: float) -> Traced:
    rounded = np.array(epsilon, wide_float(x).dtype.numpy)
    shortest = float(str(rounded))  # a spelling of the same number, such as 1e-05 for 9.999999747378752e-06
    return x.primitive(op, dimensions=tuple(sorted(x.axes(axes))), epsilon=shortest)


def statistics(x: Traced, axes: Sequence[int], epsilon: float) -> tuple[Traced, Traced]:
    """The mean and the inverse deviation that `standardize` uses, in f32 or wider and with the axes kept."""
    mean, variance = moments(x, axes)
    return mean, inverse_deviation(variance, epsilon)


def layer_norm(x: Traced, axes: Sequence[int], scale: Traced | None, bias: Traced | None, epsilon: float) -> Traced:
    """`standardize`, times a scale and plus a bias that both broadcast to `x`."""
    return _affine(standardize(wide_float(x), axes, epsilon), scale, bias).to(x.dtype)


def rms_norm(x: Traced, axes: Sequence[int], scale: Traced | None, epsilon: float) -> Traced:
    """`rms_normalize`, times a scale that broadcasts to `x`."""
    return _affine(rms_normalize(wide_float(x), axes, epsilon), scale, None).to(x.dtype)


def _affine(x: Traced, scale: Traced | None, bias: Traced | None) -> Traced:
    if scale is not None:
        x = x * scale.to(x.dtype).stretch(x.shape)
    if bias is not None:
        x = x + bias.to(x.dtype).stretch(x.shape)
    return x


# Normalisations with one value for each channel


def for_channels(values: Traced, x: Traced, axis: int = 1) -> Traced:
    """One value for each channel, shaped to broadcast along that axis of `x`."""
    channels = x.shape[x.axis(axis)]
    if not x.tracer.assume.equal(values.size, channels, guess=True):
        raise Error(f"there are {channels} channels, but {values.size} values for them")
    return values.reshape([channels] + [1] * (x.rank - axis - 1))


def group_channels(x: Traced, groups: int) -> Traced:
    """[batch, channels, ...] as [batch, groups, channels in a group, ...]."""
    channels = x.shape[x.axis(1)]
    if groups < 1 or not x.tracer.assume.equal(channels % groups, 0, guess=True):
        raise Error(f"{channels} channels do not make {groups} equal groups")
    return x.reshape([x.shape[0], groups, channels // groups, *x.shape[2:]])


def group_norm(x: Traced, groups: int, scale: Traced | None, bias: Traced | None, epsilon: float) -> Traced:
    """`standardize` within each group of each sample, with a scale and a bias for each channel."""
    grouped = wide_float(group_channels(x, groups))
    standard = standardize(grouped, range(2, grouped.rank), epsilon).reshape(x.shape)
    scale, bias = (None if values is None else for_channels(values, x) for values in (scale, bias))
    return _affine(standard, scale, bias).to(x.dtype)


def batch_moments(x: Traced, axis: int = 1) -> tuple[Traced, Traced]:
    """The mean and the variance of each channel, as vectors in f32 or wider."""
    others = other_axes(x.rank, [x.axis(axis)])
    mean, variance = moments(x, others)
    return mean.squeeze(*others), variance.squeeze(*others)


def batch_norm(
    x: Traced, mean: Traced, variance: Traced, scale: Traced | None, bias: Traced | None, epsilon: float, axis: int = 1
) -> Traced:
    """Normalise each channel by the given statistics: running ones, or `batch_moments`."""
    wide = wide_float(x)

    def per_channel(values: Traced) -> Traced:
        return for_channels(values, x, axis).to(wide.dtype)

    factor = inverse_deviation(per_channel(variance), epsilon)
    if scale is not None:
        factor = factor * per_channel(scale)
    result = (wide - per_channel(mean)) * factor
    if bias is not None:
        result = result + per_channel(bias)
    return result.to(x.dtype)
