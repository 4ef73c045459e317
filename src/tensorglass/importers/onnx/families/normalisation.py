"""The normalisations. The standard's bodies take a variance as E[x²] - E[x]², which cancels."""

from collections.abc import Sequence

from tensorglass.importers.onnx.arguments import numeric_dtype
from tensorglass.importers.onnx.registry import op
from tensorglass.ir import dtypes, sizes
from tensorglass.ir.errors import Error
from tensorglass.tracing.combiners import combiner
from tensorglass.tracing.library import normalisation, reductions
from tensorglass.tracing.library.maths import power, wide_float
from tensorglass.tracing.library.movement import need_shape
from tensorglass.tracing.tracer import Traced, select


def _in_stash_type(x: Traced, stash_type: int) -> Traced:
    """`x` in the precision that a model asks for its statistics, but at least in f32."""
    wide = wide_float(x)
    return wide.to(dtypes.f64) if numeric_dtype(stash_type) is dtypes.f64 else wide


@op("LayerNormalization")
def _layer_norm(
    x: Traced, scale: Traced, bias: Traced | None = None, *, axis: int, epsilon: float, stash_type: int, outputs: int
) -> list[Traced]:
    axes = range(x.axis(axis), x.rank)
    wide = _in_stash_type(x, stash_type)
    result = normalisation.layer_norm(wide, axes, scale, bias, epsilon)
    statistics = normalisation.statistics(wide, axes, epsilon) if outputs > 1 else ()
    return [result.to(x.dtype), *(statistic.to(numeric_dtype(stash_type)) for statistic in statistics)]


@op("RMSNormalization")
def _rms_norm(x: Traced, scale: Traced, *, axis: int, epsilon: float, stash_type: int) -> Traced:
    wide = _in_stash_type(x, stash_type)
    axes = range(x.axis(axis), x.rank)
    return normalisation.rms_norm(wide, axes, scale, epsilon).to(scale.dtype)


@op("GroupNormalization")
def _group_norm(
    x: Traced, scale: Traced, bias: Traced, *, num_groups: int, epsilon: float, stash_type: int = 1, version: int
) -> Traced:
    if version < 21 and num_groups > 0:  # the scale and the bias were then for each group, not each channel
        shape = num_groups, x.shape[x.axis(1)] // num_groups
        scale, bias = (values.reshape([num_groups, 1]).stretch(shape) for values in (scale, bias))
    return normalisation.group_norm(_in_stash_type(x, stash_type), num_groups, scale, bias, epsilon).to(x.dtype)


@op("InstanceNormalization", since=6)
def _instance_norm(x: Traced, scale: Traced, bias: Traced, *, epsilon: float) -> Traced:
    scale, bias = (normalisation.for_channels(values, x) for values in (scale, bias))
    return normalisation.layer_norm(x, range(2, x.rank), scale, bias, epsilon)


@op("BatchNormalization", since=7)
def _batch_norm(
    x: Traced,
    scale: Traced,
    bias: Traced,
    *running: Traced,
    epsilon: float,
    momentum: float,
    training_mode: int = 0,
    spatial: int = 1,
    version: int,
    outputs: int,
) -> list[Traced]:
    batch = x.unsqueeze(1) if x.rank == 1 else x
    if not spatial and x.rank > 2:  # each element of a sample has statistics of its own, as if it were a channel
        features = sizes.product(x.shape[1:])
        batch = x.reshape([x.shape[0], features])
        statistics = [
            need_shape(each, x.shape[1:], "without spatial, each statistic") for each in (scale, bias, *running)
        ]
        scale, bias, *moments = (each.reshape([features]) for each in statistics)
    else:
        moments = list(running)
    is_training = training_mode if version >= 14 else outputs > 1
    if is_training:
        moments = list(normalisation.batch_moments(batch))
    mean, variance = moments
    results = [normalisation.batch_norm(batch, mean, variance, scale, bias, epsilon).reshape(x.shape)]
    if is_training:
        for old, new in zip(running, moments, strict=True):
            updated = old.to(new.dtype).reshape(new.shape) * momentum + new * (1 - momentum)
            results.append(updated.reshape(old.shape).to(old.dtype))
    return results


@op("MeanVarianceNormalization")
def _mean_variance_norm(x: Traced, *, axes: Sequence[int], epsilon: float = 1e-9) -> Traced:
    mean, variance = reductions.moments(x, axes or None)
    return ((x.widened() - mean) / (variance.apply("sqrt") + epsilon)).to(x.dtype)


@op("LpNormalization")
def _lp_normalise(x: Traced, *, axis: int, p: int) -> Traced:
    if p not in (1, 2):
        raise Error(f"p must be 1 or 2, not {p}")
    wide = wide_float(x)
    powers = abs(wide) if p == 1 else wide * wide
    length = powers.sum([axis], keep=True)
    if p == 2:
        length = length.apply("sqrt")
    return select(length.equals(0), 0, wide / length).to(x.dtype)


@op("LRN")
def _local_response_norm(x: Traced, *, alpha: float, beta: float, bias: float, size: int) -> Traced:
    if size < 1:
        raise Error("its size must be positive")
    wide = wide_float(x)
    lengths = tuple(size if axis == x.axis(1) else 1 for axis in range(x.rank))
    window = {"size": lengths, "pad": tuple(((length - 1) // 2, length // 2) for length in lengths)}
    squares = wide * wide
    totals = squares.primitive("reduce-window", wide.like(0), window=window, to_apply=combiner("add", wide.dtype))
    return (wide / power(totals * (alpha / size) + bias, beta)).to(x.dtype)
