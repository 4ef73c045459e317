"""Ops that pad, repeat, mask and rearrange elements."""

from tensorglass.importers.context import Context
from tensorglass.importers.onnx.arguments import Integers, scalar, sequence_lengths, shape_in, sizes_of
from tensorglass.importers.onnx.registry import op
from tensorglass.importers.onnx.tensors import dtype_of
from tensorglass.ir import dtypes
from tensorglass.ir.errors import Error
from tensorglass.ir.sizes import Size
from tensorglass.tracing.library import indexing, padding, windows
from tensorglass.tracing.library.movement import need_shape
from tensorglass.tracing.tracer import Traced, select


@op("Pad", since=2)
def _pad(
    x: Traced, pads: Integers, value: Traced | float | None = None, axes: Traced | None = None, *, mode: str
) -> Traced:
    amounts = sizes_of(pads)
    chosen = x.axes(None if axes is None else axes.integers())
    if mode not in ("constant", "reflect", "edge", "wrap"):
        raise Error(f"there is no mode {mode}")
    if len(amounts) != 2 * len(chosen):
        raise Error(f"each of {len(chosen)} axes needs two pads")
    widths: list[tuple[Size, Size]] = [(0, 0)] * x.rank
    for number, axis in enumerate(chosen):
        widths[axis] = amounts[number], amounts[number + len(chosen)]
    filler = 0 if value is None else value
    if isinstance(filler, Traced) and mode == "constant":
        filler = scalar(filler, "the value")
    return padding.pad(x, widths, mode, filler)


@op("Tile", since=6)
def _tile(x: Traced, repeats: Traced) -> Traced:
    counts = shape_in(repeats, x.tracer)
    if len(counts) != x.rank:
        raise Error("each axis needs one number of repeats")
    pairs = list(zip(counts, x.shape, strict=True))
    copies = x.unsqueeze(*range(0, 2 * x.rank, 2)).stretch(extent for pair in pairs for extent in pair)
    return copies.reshape(count * extent for count, extent in pairs)


def _diagonals(x: Traced) -> Traced:
    """How far each element of the last two axes is above the main diagonal."""
    if x.rank < 2:
        raise Error("it needs at least two axes")
    return x.tracer.iota(x.shape[-2:], 1) - x.tracer.iota(x.shape[-2:], 0)


@op("Trilu")
def _trilu(x: Traced, k: Traced | None = None, *, upper: int) -> Traced:
    limit = 0 if k is None else scalar(k, "k")
    diagonals = _diagonals(x)
    is_kept = diagonals >= limit if upper else diagonals <= limit
    return select(is_kept, x, 0)


@op("EyeLike")
def _eye_like(x: Traced, *, k: int, dtype: int | None = None) -> Traced:
    if x.rank != 2:
        raise Error("it needs a matrix")
    return _diagonals(x).equals(k).to(x.dtype if dtype is None else dtype_of(dtype))


@op("OneHot")
def _one_hot(indices: Traced, depth: Traced, values: Traced, *, axis: int, version: int, context: Context) -> Traced:
    (count,) = shape_in(scalar(depth, "the depth").to(dtypes.s64), context)
    values = need_shape(values, [2], "the values")
    chosen = indices.to(dtypes.s64).unsqueeze(axis)
    if version >= 11:
        chosen = select(chosen < 0, chosen + count, chosen)
    classes = context.iota([count, *[1] * (indices.rank - chosen.axis(axis))])
    return select(chosen.equals(classes), indexing.at(values, 0, 1), indexing.at(values, 0, 0))


def _check_blocks(x: Traced, blocksize: int, mode: str) -> None:
    """Check the arguments of DepthToSpace or SpaceToDepth.

    The mode is the order of the axes that are merged into channels: DCR is [row, column, channel], where the row and
    the column are those within a block, and CRD is [channel, row, column].
    """
    windows.spatial_shape(x, 2)
    if blocksize < 1 or mode not in ("DCR", "CRD"):
        raise Error("the block size must be positive, and the mode DCR or CRD")


@op("DepthToSpace")
def _depth_to_space(x: Traced, *, blocksize: int, mode: str = "DCR") -> Traced:
    _check_blocks(x, blocksize, mode)
    grouped = windows.in_groups(x, 1, blocksize**2)
    batch, area, channels, height, width = grouped.shape
    blocks = grouped.move(1, 2) if mode == "DCR" else x.reshape([batch, channels, area, height, width])
    spread = blocks.reshape([batch, channels, blocksize, blocksize, height, width]).transpose([0, 1, 4, 2, 5, 3])
    return spread.reshape([batch, channels, height * blocksize, width * blocksize])


@op("SpaceToDepth")
def _space_to_depth(x: Traced, *, blocksize: int, mode: str = "DCR") -> Traced:
    _check_blocks(x, blocksize, mode)
    order = [0, 3, 5, 1, 2, 4] if mode == "DCR" else [0, 1, 3, 5, 2, 4]
    batch, channels, height, width = x.shape
    rows, columns = height // blocksize, width // blocksize
    whole = need_shape(x, [batch, channels, rows * blocksize, columns * blocksize], "an image of whole blocks")
    blocks = whole.reshape([batch, channels, rows, blocksize, columns, blocksize]).transpose(order)
    return blocks.reshape([batch, channels * blocksize**2, rows, columns])


@op("ReverseSequence")
def _reverse_sequence(x: Traced, lengths: Traced, *, batch_axis: int, time_axis: int) -> Traced:
    if {batch_axis, time_axis} != {0, 1} or x.rank < 2:
        raise Error("batch and time must be the first two axes")
    lengths = sequence_lengths(lengths, x.shape[batch_axis], x.shape[time_axis]).unsqueeze(time_axis)
    time, batch = (x.tracer.iota(x.shape[:2], axis) for axis in (time_axis, batch_axis))
    source_time = select(time < lengths, lengths - 1 - time, time)
    return indexing.gather(x, [time_axis, batch_axis], [source_time, batch])
