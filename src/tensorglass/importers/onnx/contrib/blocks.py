"""Products and look-ups with weights of 2, 4 or 8 bits, which have a scale for each block of elements."""

from tensorglass.importers.onnx.contrib.definition import contrib, plus_bias
from tensorglass.importers.onnx.registry import standard
from tensorglass.ir import dtypes, sizes
from tensorglass.ir.dtypes import Kind
from tensorglass.ir.errors import Error
from tensorglass.ir.sizes import Size
from tensorglass.ir.types import TensorType
from tensorglass.tracing.library import indexing, linalg
from tensorglass.tracing.library.movement import need_shape
from tensorglass.tracing.tracer import Traced, select

_ACCURACY_OF_8_BITS = 4
_FP4_MAGNITUDES = (0, 1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4)
_NF4_LEVELS = (
    *(-1, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0),
    *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1),
)
_BNB4_LEVELS = {0: (*_FP4_MAGNITUDES, *(-each for each in _FP4_MAGNITUDES)), 1: _NF4_LEVELS}
"""For each `quant_type` of MatMulBnb4, the value of each code."""


def _dequantise_blocks(codes: Traced, scales: Traced, zeros: Traced | None, axis: int, block_size: int) -> Traced:
    """(code - zero) * scale, with a scale and a zero for each block along the axis. The last block may be partial."""
    values: Traced = standard("DequantizeLinear")(codes, scales, zeros, axis=axis, block_size=block_size)
    return values


def _unpacked(data: Traced, bits: int, count: Size | None = None) -> Traced:
    """The codes that bytes hold along their last axis, lowest bits first: all of them, or the first `count`."""
    if data.dtype is not dtypes.u8:
        raise Error(f"packed codes must be u8, not {data.dtype}")
    last = data.axis(-1)
    codes = data
    if bits < 8:
        per_byte = 8 // bits
        fields = data.primitive("bitcast-convert", type=TensorType(dtypes.unsigned(bits), (*data.shape, per_byte)))
        codes = fields.reshape([*data.shape[:last], data.shape[last] * per_byte])
    return codes if count is None else codes.slice(last, 0, count)


def _as_matrix(x: Traced, rows: Size, columns: Size, name: str) -> Traced:
    """A matrix that may be stored with any shape, as it is flat in older files."""
    if not x.tracer.assume.equal(x.size, rows * columns, guess=True):
        raise Error(f"{name} must have {rows} rows of {columns} elements")
    return x.reshape([rows, columns])


def check_packing(bits: int, block_size: int | None, *extents: int) -> None:
    """Refuse a width of codes, a size of blocks or a size of the matrix that the formats do not have."""
    if bits not in (2, 4, 8):
        raise Error(f"the attribute bits is supported only as 2, 4 or 8, not {bits}")
    if block_size is not None and (block_size < 16 or block_size & (block_size - 1)):
        raise Error(f"block_size must be a power of 2 and at least 16, not {block_size}")
    if min(extents, default=1) < 1:
        raise Error("K and N must be positive")


def _codes_scales_and_zeros(
    data: Traced, scales: Traced, zero_points: Traced | None, rows: Size, depth: int, bits: int, block_size: int
) -> tuple[Traced, Traced, Traced]:
    """Codes of [rows, depth], from packed ones in which each row is padded to whole blocks, and two of [rows, blocks].

    Zero points are floats, or are packed as the codes are, or else are half way up the range of the codes.
    """
    blocks = sizes.ceiling_divide(depth, block_size)
    codes = _unpacked(_as_matrix(data, rows, blocks * block_size * bits // 8, "the weights"), bits, depth)
    scales = _as_matrix(scales, rows, blocks, "the scales")
    if zero_points is None:
        zeros = data.tracer.full([rows, blocks], 1 << (bits - 1), dtypes.u8)
    elif zero_points.dtype.is_float:
        zeros = _as_matrix(zero_points, rows, blocks, "the zero points")
    else:
        packed = _as_matrix(zero_points, rows, sizes.ceiling_divide(blocks * bits, 8), "the packed zero points")
        zeros = _unpacked(packed, bits, blocks)
    return codes, scales, zeros


def dequantise_rows(
    data: Traced,
    scales: Traced,
    zero_points: Traced | None,
    rows: Size,
    depth: int,
    bits: int,
    block_size: int,
    g_idx: Traced | None = None,
) -> Traced:
    """A matrix of [rows, depth]. `g_idx` names the block whose scale each column has, and may be padded."""
    codes, scales, zeros = _codes_scales_and_zeros(data, scales, zero_points, rows, depth, bits, block_size)
    if g_idx is not None:
        if g_idx.shape != (scales.shape[1] * block_size,):
            g_idx = need_shape(g_idx, [depth], "g_idx")
        scales, zeros = (indexing.take(each, g_idx.slice(0, 0, depth), 1, from_end=False) for each in (scales, zeros))
        block_size = 1
    return _dequantise_blocks(codes, scales, zeros, 1, block_size)


@contrib("MatMulNBits", only={"weight_prepacked": 0})
def _matmul_n_bits(
    a: Traced,
    b: Traced,
    scales: Traced,
    zero_points: Traced | None,
    g_idx: Traced | None,
    bias: Traced | None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
) -> Traced:
    """`accuracy_level` is the least precision that the model allows for `a`. Only 8 bits are worth rounding to."""
    check_packing(bits, block_size, K, N)
    if g_idx is not None:
        weights = dequantise_rows(b, scales, zero_points, N, K, bits, block_size, g_idx)
        return plus_bias(linalg.matmul(a, weights.move(0, 1)), bias)
    operands = _codes_scales_and_zeros(b, scales, zero_points, N, K, bits, block_size)
    rows = need_shape(a, [*a.shape[:-1], K], "A").widened()
    rounds = accuracy_level == _ACCURACY_OF_8_BITS
    product = rows.primitive("quantised-dot", *operands, block_size=block_size, rounds_activations=rounds)
    return plus_bias(product.to(a.dtype), bias)


@contrib("MatMulBnb4", only={"transB": 1, "training_mode": 0})
def _matmul_bnb4(a: Traced, b: Traced, absmax: Traced, *, K: int, N: int, block_size: int, quant_type: int) -> Traced:
    """The format of bitsandbytes: the high half of a byte comes first, and blocks run on from row to row."""
    check_packing(4, block_size, K, N)
    if quant_type not in _BNB4_LEVELS:
        raise Error(f"quant_type must be 0 or 1, not {quant_type}")
    byte_count = sizes.ceiling_divide(N * K, 2)
    pairs = _unpacked(_as_matrix(b, byte_count, 1, "B"), 4).flip(1)
    codes = pairs.reshape([2 * byte_count]).slice(0, 0, N * K)
    levels = indexing.gather(a.tracer.constant(_BNB4_LEVELS[quant_type], dtypes.f32), [0], [codes.to(dtypes.s32)])
    weights = _dequantise_blocks(levels, absmax.reshape([absmax.size]), None, 0, block_size)
    return linalg.matmul(a, weights.reshape([N, K]).move(0, 1))


@contrib("GatherBlockQuantized", typed_like=2)
def _gather_block_quantised(
    data: Traced,
    indices: Traced,
    scales: Traced,
    zero_points: Traced | None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Traced:
    """Only the rows that are chosen are dequantised. An index that is out of range gives zeros."""
    check_packing(bits, block_size)
    gather_axis, quantize_axis = data.axis(gather_axis), data.axis(quantize_axis)
    is_packed = data.dtype is dtypes.u8
    if is_packed and (gather_axis != 0 or quantize_axis != data.rank - 1):
        raise Error("with u8 data, gather_axis must be the first axis and quantize_axis the last")
    if indices.dtype.kind not in Kind.INTEGER:
        raise Error(f"indices must be integers, not {indices.dtype}")
    codes = _unpacked(data, bits) if is_packed else data
    block_shape = list(codes.shape)
    block_shape[quantize_axis] = sizes.ceiling_divide(codes.shape[quantize_axis], block_size)
    scales = need_shape(scales, block_shape, "the scales")
    if zero_points is None:
        zeros = data.tracer.full(block_shape, 1 << (bits - 1) if is_packed else 0, dtypes.s32)
    elif is_packed:
        packed_shape = [*block_shape[:-1], sizes.ceiling_divide(block_shape[-1] * bits, 8)]
        zeros = _unpacked(need_shape(zero_points, packed_shape, "the packed zero points"), bits, block_shape[-1])
    else:
        zeros = need_shape(zero_points, block_shape, "the zero points")

    extent = codes.shape[gather_axis]
    rows = indices.reshape([indices.size]).to(dtypes.s64)
    rows = select(rows < 0, rows + extent, rows)
    in_range = (rows >= 0) & (rows < extent)
    rows = select(in_range, rows, 0)
    block_rows = rows
    if gather_axis == quantize_axis:
        block_rows, block_size = rows / block_size, 1
    if is_packed and data.rank > 1:  # gather the bytes, so that the table stays packed
        chosen = _unpacked(indexing.gather(data, [0], [rows]), bits)
    else:
        chosen = indexing.gather(codes, [gather_axis], [rows], gather_axis)
    scales, zeros = (indexing.gather(each, [gather_axis], [block_rows], gather_axis) for each in (scales, zeros))
    values = _dequantise_blocks(chosen, scales, zeros, quantize_axis, block_size)
    values = select(in_range.broadcast(values.shape, [gather_axis]), values, 0)
    return values.reshape([*codes.shape[:gather_axis], *indices.shape, *codes.shape[gather_axis + 1 :]])
