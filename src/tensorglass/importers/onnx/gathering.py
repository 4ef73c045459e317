"""Reading and writing elements at indices."""

from tensorglass.importers.onnx.registry import op
from tensorglass.ir import dtypes
from tensorglass.ir.errors import Error
from tensorglass.tracing.library import indexing, padding
from tensorglass.tracing.library.movement import need_shape
from tensorglass.tracing.tracer import Traced

_REDUCTIONS = {"none": None, "add": "add", "mul": "multiply", "max": "maximum", "min": "minimum", "mean": "mean"}

op("GatherElements")(lambda x, indices, axis: indexing.take_along(x, indices, axis))


def _combining(reduction: str) -> str | None:
    if reduction not in _REDUCTIONS:
        raise Error(f"there is no reduction {reduction}")
    return _REDUCTIONS[reduction]


@op("Scatter", "ScatterElements")
def _scatter_elements(x: Traced, indices: Traced, updates: Traced, *, axis: int, reduction: str = "none") -> Traced:
    updates = need_shape(updates, indices.shape, "the updates")
    return indexing.put_along(x, indices, updates, axis, _combining(reduction))


def _components(x: Traced, indices: Traced, batch_axes: int) -> list[Traced]:
    """An index for each of the first axes: an element's own place in the batch, and then its vector of indices."""
    if not 0 <= batch_axes < indices.rank:
        raise Error("the indices need a last axis, after those of the batch")
    length = x.tracer.assume.exact(indices.shape[-1])
    if batch_axes + length > x.rank:
        raise Error(f"{batch_axes + length} axes cannot be indexed among {x.rank}")
    indices = need_shape(indices, [*x.shape[:batch_axes], *indices.shape[batch_axes:-1], length], "the indices")
    own = [x.tracer.iota(indices.shape[:-1], axis) for axis in range(batch_axes)]
    return own + [indexing.checked_indices(indexing.at(indices, -1, n), x.shape[batch_axes + n]) for n in range(length)]


@op("GatherND")
def _gather_nd(x: Traced, indices: Traced, *, batch_dims: int = 0) -> Traced:
    components = _components(x, indices, batch_dims)
    if len(components) == batch_dims:
        raise Error("a vector of indices cannot be empty")
    return indexing.gather(x, range(len(components)), components)


@op("ScatterND")
def _scatter_nd(x: Traced, indices: Traced, updates: Traced, *, reduction: str = "none") -> Traced:
    components = _components(x, indices, 0)
    updates = need_shape(updates, indices.shape[:-1] + x.shape[len(components) :], "the updates")
    # An empty vector of indices stands for the whole tensor.
    whole = x if components else x.unsqueeze(0)
    components = components or [x.tracer.full(indices.shape[:-1], 0, dtypes.s64)]
    return indexing.scatter(whole, range(len(components)), components, updates, _combining(reduction)).reshape(x.shape)


@op("TensorScatter")
def _tensor_scatter(cache: Traced, update: Traced, starts: Traced | None = None, *, axis: int, mode: str) -> Traced:
    tracer, axis = cache.tracer, cache.axis(axis)
    if not axis or mode not in ("linear", "circular"):
        raise Error("the axis cannot be that of the batch, and the mode must be linear or circular")
    batch, room, length = cache.shape[0], cache.shape[axis], update.shape[update.axis(axis)]
    update = need_shape(update, [*cache.shape[:axis], length, *cache.shape[axis + 1 :]], "the update")
    if not tracer.assume.fits(length, room):
        raise Error("the update is longer than the cache")
    places = tracer.iota([batch, length], 1)
    places = places if starts is None else places + need_shape(starts, [batch], "the indices").unsqueeze(1)
    places = (
        padding.modulo(places, room) if mode == "circular" else indexing.checked_indices(places, room, from_end=False)
    )
    return indexing.scatter(cache, [0, axis], [tracer.iota([batch, length]), places], update.move(axis, 1))
