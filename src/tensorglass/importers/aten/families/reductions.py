"""Reductions, scans, sorting and the ops that are built on it."""

from collections.abc import Sequence
from functools import partial

from tensorglass.importers.aten.promotion import Value, as_tensor, chosen_axes, converted, with_axis
from tensorglass.importers.aten.registry import op
from tensorglass.ir import dtypes, sizes
from tensorglass.ir.dtypes import Kind
from tensorglass.ir.sizes import Size
from tensorglass.ir.types import TensorType
from tensorglass.tracing.library import indexing, ordering, reductions
from tensorglass.tracing.tracer import Traced, select

Axes = Sequence[int] | int | None


def _reduce(primitive: str, x: Traced, axes: Axes = None, keep: bool = False, *, result: TensorType) -> Traced:
    return converted(x, result.dtype).widened().reduce(primitive, chosen_axes(x, axes), keep)


def _reduce_exactly(primitive: str, x: Traced, axes: Sequence[int], *, output_dtype: str | None) -> Traced:
    """A reduction of `prims`, for which an empty list of axes reduces nothing."""
    return x.widened().reduce(primitive, axes)


for _name, _primitive in {"sum": "add", "prod": "multiply", "amax": "maximum", "amin": "minimum"}.items():
    op(_name)(partial(_reduce, _primitive))
    op(f"prims::{_name}")(partial(_reduce_exactly, _primitive))
op("max.default")(partial(_reduce, "maximum"))
op("min.default")(partial(_reduce, "minimum"))


@op("mean")
def _mean(x: Traced, axes: Axes = None, keep: bool = False, *, result: TensorType) -> Traced:
    return converted(x, result.dtype).mean(chosen_axes(x, axes), keep)


@op("any")
def _any(x: Traced, axes: Axes = None, keep: bool = False) -> Traced:
    return converted(x, dtypes.pred).reduce("or", () if axes == () else chosen_axes(x, axes), keep)


@op("var.correction", "prims::var")
def _variance(
    x: Traced, axes: Axes, correction: float | None = None, *, keepdim: bool = False, output_dtype: None = None
) -> Traced:
    if x.dtype.kind is Kind.COMPLEX:
        real, imaginary = (_variance(x.apply(part), axes, correction, keepdim=keepdim) for part in ("real", "imag"))
        return real + imaginary
    axes = chosen_axes(x, axes)
    variance = reductions.moments(x, axes)[1]
    count = variance.like(sizes.product(x.shape[axis] for axis in axes))
    degrees_of_freedom = count - (1 if correction is None else correction)
    variance *= count / degrees_of_freedom.maximum(0)
    return variance if keepdim else variance.squeeze(*axes)


def _arg_extreme(primitive: str, x: Traced, axis: int | None, keep: bool) -> Traced:
    if axis is None:
        position = reductions.checked_arg_extreme(primitive, x.reshape([x.size]), 0)
        return position.reshape([1] * x.rank if keep else [])
    return reductions.checked_arg_extreme(primitive, with_axis(x), axis, keep)


def _extreme_and_position(primitive: str, x: Traced, axis: int, keep: bool) -> tuple[Traced, Traced]:
    return with_axis(x).reduce(primitive, [axis], keep), _arg_extreme(primitive, x, axis, keep)


def _for_scan(x: Traced) -> Traced:
    """A tensor in the dtype of a scan's accumulator, which PyTorch makes f64 for f32."""
    return with_axis(x.to(dtypes.f64) if x.dtype is dtypes.f32 else x)


def _cumulative(primitive: str, x: Traced, axis: int, *, result: TensorType) -> Traced:
    return reductions.cumulative(primitive, _for_scan(converted(x, result.dtype)), axis)


def _cumulative_extreme(primitive: str, x: Traced, axis: int) -> tuple[Traced, Traced]:
    """The running extreme, and the last position so far that has it or a NaN."""
    x = with_axis(x)
    best = reductions.cumulative(primitive, x, axis)
    places = select(x.equals(best) | x.differs(x), x.tracer.iota(x.shape, x.axis(axis)), 0)
    return best, reductions.cumulative("maximum", places, axis)


for _name, _primitive in {"max": "maximum", "min": "minimum"}.items():
    op(f"arg{_name}")(partial(_arg_extreme, _primitive))
    op(f"{_name}.dim")(partial(_extreme_and_position, _primitive))
    op(f"cum{_name}")(partial(_cumulative_extreme, _primitive))
op("cumsum")(partial(_cumulative, "add"))
op("cumprod")(partial(_cumulative, "multiply"))
op("logcumsumexp")(lambda x, axis: reductions.cumulative_log_sum_exp(_for_scan(x), axis))
op("sort")(lambda x, dim, descending, stable=None: ordering.sort(with_axis(x), dim, descending))
op("topk")(lambda x, count, axis, largest, _: ordering.top_k(with_axis(x), count, axis, largest))


@op("kthvalue")
def _kth(x: Traced, k: Size, axis: int, keep: bool) -> list[Traced]:
    chosen = [indexing.at(part, axis, k - 1) for part in ordering.sort(with_axis(x), axis)]
    return [part.unsqueeze(axis) if keep else part for part in chosen]


def _median(x: Traced, axis: int | None = None, keep: bool = False, *, skips_nan: bool) -> Traced | list[Traced]:
    """The median and, along an axis, its position. Of two in the middle it is the lower."""
    if axis is None:
        return _middle(x.reshape([x.size]), 0, skips_nan)[0]
    return [part if keep else part.squeeze(axis) for part in _middle(with_axis(x), axis, skips_nan)]


def _middle(x: Traced, axis: int, skips_nan: bool) -> list[Traced]:
    numbers = x.equals(x).to(dtypes.s64).sum([axis], keep=True)
    place = (numbers - 1) / 2
    if not skips_nan:  # NaN sorts last, so the first one follows the numbers
        place = select(numbers < x.shape[axis], numbers, place)
    return [indexing.take_along(part, place, axis) for part in ordering.sort(x, axis)]


op("median")(partial(_median, skips_nan=False))
op("nanmedian")(partial(_median, skips_nan=True))


@op("_unique2")
def _unique(x: Traced, is_sorted: bool, has_places: bool, has_counts: bool) -> list[Traced]:
    """The values, the place of each element among them, and how often each occurs."""
    values, origins = ordering.sort(x.reshape([x.size]), 0)
    is_new = values.differs(values.pad([(1, -1)])) | x.tracer.iota([x.size]).equals(0)
    starts = ordering.true_positions(is_new)
    numbers = reductions.cumulative("add", is_new.to(dtypes.s64), 0) - 1
    counts = starts.pad([(-1, 1)], x.size) - starts
    places = indexing.scatter(numbers, [0], [origins], numbers).reshape(x.shape)
    nothing = x.tracer.vector([])
    return [
        indexing.gather(values, [0], [starts]),
        places if has_places else nothing,
        counts if has_counts else nothing,
    ]


@op("histc")
def _histogram(x: Traced, bins: int, *limits: Value) -> Traced:
    """The counts in bins of equal width between two limits. Equal limits stand for the range of the data."""
    x = x.reshape([x.size]).widened()
    low, high = (as_tensor(x.tracer, limit, x.dtype) for limit in limits)
    low = x.tracer.require(low, low <= high, "the max of histc is less than its min")
    has_limits = low < high
    low = select(has_limits, low, x.reduce("minimum"))
    high = select(has_limits, high, x.reduce("maximum"))
    is_finite = (high - high).equals(0) & (low - low).equals(0)
    low = x.tracer.require(low, is_finite | x.tracer.number(x.size).equals(0), "the range of histc is not finite")
    has_width = low < high
    low = select(has_width, low, low - 1)
    high = select(has_width, high, high + 1)
    places = ((x - low) * bins / (high - low)).to(dtypes.s64).minimum(bins - 1)
    places = select((low <= x) & (x <= high), places, bins)
    return indexing.scatter(places.like(0).stretch([bins]), [0], [places], places.like(1), "add")
