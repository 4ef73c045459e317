"""Reading and writing elements at indices."""

from tensorglass.importers.onnx.registry import op
from tensorglass.ir import dtypes
from tensorglass.ir.errors import Error
from tensorglass.tracing.library import indexing, padding
from tensorglass.tracing.library.movement import need_shape
from tensorglass.tracing.tracer import Traced

_REDUCTIONS = {"none": None, "add": "add", "mul": "multiply", "max": "maximum", "min": "minimum", "mean": "mean"}

op("GatherElements")(lambda x, indices, axis: indexing.take_along(x, indices, axis))


def _combiner_of(reduction: str) -> str | None:
    if reduction not in _REDUCTIONS:
        raise Error(f"there is no reduction {reduction}")
    return _REDUCTIONS[reduction]


@op("Scatter", "ScatterElements")
def _scatter_elements(x: Traced, indices: Traced, updates: Traced, *, axis: int, reduction: str = "none") -> Traced:
    updates = need_shape(updates, indices.shape, "the updates")
    return indexing.put_along(x, indices, updates, axis, _combiner_of(reduction))


def _nd_indices(x: Traced, indices: Traced, batch_axes: int) -> list[Traced]:
    """The indices of GatherND or ScatterND, one for each axis: positions in the batch, then the given components."""
    if not 0 <= batch_axes < indices.rank:
        raise Error("the indices need a last axis, after those of the batch")
    length = x.tracer.assume.exact(indices.shape[-1])
    if batch_axes + length > x.rank:
        raise Error(f"{batch_axes + length} axes cannot be indexed among {x.rank}")
    indices = need_shape(indices, [*x.shape[:batch_axes], *indices.shape[batch_axes:-1], length], "the indices")
    components = [x.tracer.iota(indices.shape[:-1], axis) for axis in range(batch_axes)]
    for number in range(length):
        component = indexing.at(indices, -1, number)
        components.append(indexing.checked_indices(component, x.shape[batch_axes + number]))
    return components


@op("GatherND")
def _gather_nd(x: Traced, indices: Traced, *, batch_dims: int = 0) -> Traced:
    components = _nd_indices(x, indices, batch_dims)
    if len(components) == batch_dims:
        raise Error("a vector of indices cannot be empty")
    return indexing.gather(x, range(len(components)), components)


@op("ScatterND")
def _scatter_nd(x: Traced, indices: Traced, updates: Traced, *, reduction: str = "none") -> Traced:
    components = _nd_indices(x, indices, 0)
    updates = need_shape(updates, indices.shape[:-1] + x.shape[len(components) :], "the updates")
    target = x
    if not components:  # an empty vector of indices stands for the whole tensor
        target = x.unsqueeze(0)
        components = [x.tracer.full(indices.shape[:-1], 0, dtypes.s64)]
    result = indexing.scatter(target, range(len(components)), components, updates, _combiner_of(reduction))
    return result.reshape(x.shape)


@op("TensorScatter")
def _tensor_scatter(cache: Traced, update: Traced, starts: Traced | None = None, *, axis: int, mode: str) -> Traced:
    tracer = cache.tracer
    axis = cache.axis(axis)
    if not axis or mode not in ("linear", "circular"):
        raise Error("the axis cannot be that of the batch, and the mode must be linear or circular")
    batch = cache.shape[0]
    capacity = cache.shape[axis]
    length = update.shape[update.axis(axis)]
    update = need_shape(update, [*cache.shape[:axis], length, *cache.shape[axis + 1 :]], "the update")
    if not tracer.assume.fits(length, capacity):
        raise Error("the update is longer than the cache")
    positions = tracer.iota([batch, length], 1)
    if starts is not None:
        positions += need_shape(starts, [batch], "the indices").unsqueeze(1)
    if mode == "circular":
        positions = padding.modulo(positions, capacity)
    else:
        positions = indexing.checked_indices(positions, capacity, from_end=False)
    return indexing.scatter(cache, [0, axis], [tracer.iota([batch, length]), positions], update.move(axis, 1))
