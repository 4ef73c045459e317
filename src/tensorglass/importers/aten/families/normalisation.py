"""Layer, group, batch and weight normalisation, as far as PyTorch does not decompose them."""

from typing import Any

from tensorglass.importers.aten.registry import op
from tensorglass.ir.sizes import Shape, Size
from tensorglass.primitives.context import other_axes
from tensorglass.tracing.library import normalisation
from tensorglass.tracing.tracer import Traced

Affine = Traced | None


@op("native_layer_norm")
def _layer_norm(x: Traced, shape: Shape, scale: Affine, bias: Affine, epsilon: float) -> tuple[Traced, ...]:
    axes = range(x.rank - len(shape), x.rank)
    return normalisation.layer_norm(x, axes, scale, bias, epsilon), *normalisation.statistics(x, axes, epsilon)


@op("native_group_norm")
def _group_norm(
    x: Traced, scale: Affine, bias: Affine, batch: Size, channels: Size, area: Size, groups: int, epsilon: float
) -> list[Traced]:
    result = normalisation.group_norm(x, groups, scale, bias, epsilon)
    grouped = normalisation.group_channels(x, groups)
    statistics = normalisation.statistics(grouped, range(2, grouped.rank), epsilon)
    return [result, *(values.reshape([x.shape[0], groups]) for values in statistics)]


@op("_native_batch_norm_legit_no_training")
def _with_running_statistics(
    x: Traced, scale: Affine, bias: Affine, mean: Traced, variance: Traced, momentum: float, epsilon: float
) -> list[Traced]:
    nothing = x.tracer.full([0], 0, x.dtype)
    return [normalisation.batch_norm(x, mean, variance, scale, bias, epsilon), nothing, nothing]


@op("_native_batch_norm_legit_functional")
def _batch_norm(
    x: Traced,
    scale: Affine,
    bias: Affine,
    running_mean: Traced,
    running_variance: Traced,
    is_training: bool,
    momentum: float,
    epsilon: float,
) -> list[Traced]:
    """The result, the batch's mean and inverse deviation, and the new running mean and variance."""
    running = running_mean, running_variance
    if not is_training:
        return [*_with_running_statistics(x, scale, bias, *running, momentum, epsilon), *running]
    mean, variance = normalisation.batch_moments(x)
    result = normalisation.batch_norm(x, mean, variance, scale, bias, epsilon)
    count = variance.like(x.size // x.shape[1])
    unbiased = variance * (count / (count - 1))

    def moving_average(old: Traced, new: Traced) -> Traced:
        return old.to(new.dtype) * (1 - momentum) + new * momentum

    updated = moving_average(running_mean, mean), moving_average(running_variance, unbiased)
    return [result, mean, normalisation.inverse_deviation(variance, epsilon), *updated]


@op("_native_batch_norm_legit.no_stats")
def _without_running_statistics(x: Traced, scale: Affine, bias: Affine, *settings: Any) -> list[Traced]:
    unused = x.tracer.full(x.shape[1:2], 0, x.dtype)
    return _batch_norm(x, scale, bias, unused, unused, *settings)[:3]


@op("_weight_norm_interface_backward")
def _weight_norm_backward(gradient: Traced, direction: Traced, length: Traced, norm: Traced, axis: int) -> list[Traced]:
    gradient = gradient.widened()
    unit = direction.widened() / norm.widened()
    for_length = (gradient * unit).sum(other_axes(unit.rank, [unit.axis(axis)]), keep=True)
    for_direction = length.widened() / norm.widened() * (gradient - unit * for_length)
    return [for_direction, for_length.reshape(length.shape)]
