"""DequantizePacked, for the formats of GGUF that need no large codebook.

A decoder takes a matrix of bytes with one block in each row, and gives a row of f32 for each. The numbers in a decoder
are the byte offsets of the fields of its format.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tensorglass.importers.onnx.arguments import numeric_dtype
from tensorglass.importers.onnx.registry import op
from tensorglass.ir import dtypes
from tensorglass.ir.dtypes import DType
from tensorglass.ir.errors import Error
from tensorglass.ir.types import TensorType
from tensorglass.tracing.library import indexing
from tensorglass.tracing.library.movement import need_shape
from tensorglass.tracing.tracer import Traced, concatenate

_NONLINEAR_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_DOUBLED_E2M1_LEVELS = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
_HALVED_E8M0_LEVELS = [2.0 ** (exponent - 128) for exponent in range(256)]


def _float_at(blocks: Traced, start: int, dtype: DType = dtypes.f16) -> Traced:
    """The float at a byte offset in each block, as a column of f32."""
    field = blocks.slice(1, start, start + dtype.bytes)
    number = field.primitive("bitcast-convert", type=TensorType(dtype, blocks.shape[:1]))
    return number.unsqueeze(1).to(dtypes.f32)


def _codes(blocks: Traced, start: int, stop: int, bits: int = 8, run: int = 1) -> Traced:
    """The unsigned codes of `bits` bits that a range of bytes holds.

    Each run of `run` bytes gives the lowest code of each of its bytes, then the next code of each, and so on.
    """
    runs = blocks.slice(1, start, stop).reshape([blocks.shape[0], (stop - start) // run, 1, run]).to(dtypes.s32)
    shifts = blocks.tracer.iota([8 // bits, 1], 0, dtypes.s32) * bits
    mask = (1 << bits) - 1
    codes = runs.apply("shift-right-logical", shifts) & mask
    return codes.reshape([blocks.shape[0], (stop - start) * 8 // bits])


def _signed(blocks: Traced, start: int, stop: int) -> Traced:
    return blocks.slice(1, start, stop).to(dtypes.signed(8))


def _look_up(codes: Traced, levels: Sequence[float]) -> Traced:
    return indexing.gather(codes.tracer.constant(levels, dtypes.f32), [0], [codes])


def _scaled(codes: Traced, scales: Traced, offsets: Traced | None = None) -> Traced:
    """codes * scale + offset, where the codes of a block form one equal group for each of its scales."""
    group_size = codes.shape[1] // scales.shape[1]
    groups = codes.to(dtypes.f32).reshape([*scales.shape, group_size]) * scales.unsqueeze(2)
    if offsets is not None:
        groups += offsets.unsqueeze(2)
    return groups.reshape(codes.shape)


def _five_bit_codes(blocks: Traced, start: int) -> Traced:
    high_bit = _codes(blocks, start, start + 4, bits=1)
    return high_bit * 16 + _codes(blocks, start + 4, start + 20, bits=4, run=16)


def _q4_0(blocks: Traced) -> Traced:
    return _scaled(_codes(blocks, 2, 18, bits=4, run=16) - 8, _float_at(blocks, 0))


def _q4_1(blocks: Traced) -> Traced:
    return _scaled(_codes(blocks, 4, 20, bits=4, run=16), _float_at(blocks, 0), _float_at(blocks, 2))


def _q5_0(blocks: Traced) -> Traced:
    return _scaled(_five_bit_codes(blocks, 2) - 16, _float_at(blocks, 0))


def _q5_1(blocks: Traced) -> Traced:
    return _scaled(_five_bit_codes(blocks, 4), _float_at(blocks, 0), _float_at(blocks, 2))


def _q8_0(blocks: Traced) -> Traced:
    return _scaled(_signed(blocks, 2, 34), _float_at(blocks, 0))


def _q8_1(blocks: Traced) -> Traced:
    return _scaled(_signed(blocks, 4, 36), _float_at(blocks, 0))


def _q2_k(blocks: Traced) -> Traced:
    factors = _codes(blocks, 0, 16)
    codes = _codes(blocks, 16, 80, bits=2, run=32)
    scales = _scaled(factors & 15, _float_at(blocks, 80))
    minima = _scaled(factors / 16, _float_at(blocks, 82))
    return _scaled(codes, scales, -minima)


def _q3_k(blocks: Traced) -> Traced:
    scale_codes = _codes(blocks, 96, 104, bits=4, run=8) + _codes(blocks, 104, 108, bits=2, run=4) * 16 - 32
    scales = _scaled(scale_codes, _float_at(blocks, 108))
    codes = _codes(blocks, 32, 96, bits=2, run=32) + _codes(blocks, 0, 32, bits=1, run=32) * 4 - 4
    return _scaled(codes, scales)


def _with_six_bit_factors(blocks: Traced, codes: Traced) -> Traced:
    """Scale the codes of Q4_K or Q5_K, whose eight scales and eight offsets of six bits fill twelve bytes.

    The first four of each kind have a byte each. The others have half a byte, and the two spare bits of those.
    """
    first, second, shared = (_codes(blocks, start, start + 4) for start in (4, 8, 12))
    scales = concatenate([first & 63, (shared & 15) + first / 64 * 16], 1)
    offsets = concatenate([second & 63, shared / 16 + second / 64 * 16], 1)
    return _scaled(codes, _scaled(scales, _float_at(blocks, 0)), -_scaled(offsets, _float_at(blocks, 2)))


def _q4_k(blocks: Traced) -> Traced:
    return _with_six_bit_factors(blocks, _codes(blocks, 16, 144, bits=4, run=32))


def _q5_k(blocks: Traced) -> Traced:
    codes = _codes(blocks, 16, 48, bits=1, run=32) * 16 + _codes(blocks, 48, 176, bits=4, run=32)
    return _with_six_bit_factors(blocks, codes)


def _q6_k(blocks: Traced) -> Traced:
    codes = _codes(blocks, 0, 128, bits=4, run=64) + _codes(blocks, 128, 192, bits=2, run=32) * 16 - 32
    return _scaled(codes, _scaled(_signed(blocks, 192, 208), _float_at(blocks, 208)))


def _q8_k(blocks: Traced) -> Traced:
    return _scaled(_signed(blocks, 4, 260), _float_at(blocks, 0, dtypes.f32))


def _iq4_nl(blocks: Traced) -> Traced:
    return _look_up(_codes(blocks, 2, 18, bits=4, run=16), _NONLINEAR_LEVELS) * _float_at(blocks, 0)


def _iq4_xs(blocks: Traced) -> Traced:
    scales = _scaled(_codes(blocks, 4, 8, bits=4) + _codes(blocks, 2, 4, bits=2) * 16 - 32, _float_at(blocks, 0))
    return _scaled(_look_up(_codes(blocks, 8, 136, bits=4, run=16), _NONLINEAR_LEVELS), scales)


def _tq2_0(blocks: Traced) -> Traced:
    return _scaled(_codes(blocks, 0, 64, bits=2, run=32) - 1, _float_at(blocks, 64))


def _mxfp4(blocks: Traced) -> Traced:
    values = _look_up(_codes(blocks, 1, 17, bits=4, run=16), _DOUBLED_E2M1_LEVELS)
    scale = _look_up(_codes(blocks, 0, 1), _HALVED_E8M0_LEVELS)
    return values * scale


class _BlockFormat(NamedTuple):
    """How many elements and how many bytes a block has, and its decoder."""

    elements: int
    bytes: int
    decode: Callable[[Traced], Traced]


_FORMATS = {
    "gguf:q4_0": _BlockFormat(32, 18, _q4_0),
    "gguf:q4_1": _BlockFormat(32, 20, _q4_1),
    "gguf:q5_0": _BlockFormat(32, 22, _q5_0),
    "gguf:q5_1": _BlockFormat(32, 24, _q5_1),
    "gguf:q8_0": _BlockFormat(32, 34, _q8_0),
    "gguf:q8_1": _BlockFormat(32, 36, _q8_1),
    "gguf:q2_k": _BlockFormat(256, 84, _q2_k),
    "gguf:q3_k": _BlockFormat(256, 110, _q3_k),
    "gguf:q4_k": _BlockFormat(256, 144, _q4_k),
    "gguf:q5_k": _BlockFormat(256, 176, _q5_k),
    "gguf:q6_k": _BlockFormat(256, 210, _q6_k),
    "gguf:q8_k": _BlockFormat(256, 292, _q8_k),
    "gguf:iq4_nl": _BlockFormat(32, 18, _iq4_nl),
    "gguf:iq4_xs": _BlockFormat(256, 136, _iq4_xs),
    "gguf:tq2_0": _BlockFormat(256, 66, _tq2_0),
    "gguf:mxfp4": _BlockFormat(32, 17, _mxfp4),
}


@op("DequantizePacked")
def _dequantise(data: Traced, *, format: str, shape: Sequence[int], output_dtype: int) -> Traced:
    if format not in _FORMATS:
        raise Error(f"the format {format} is not supported")
    if data.dtype is not dtypes.u8:
        raise Error("it needs bytes")
    elements, length, decode = _FORMATS[format]
    if not shape or min(shape) < 0 or shape[-1] % elements:
        raise Error(f"{list(shape)} is not a shape that ends in a multiple of {elements}")
    count = math.prod(shape) // elements
    blocks = need_shape(data, [count * length], "the data").reshape([count, length])
    return decode(blocks).reshape(shape).to(numeric_dtype(output_dtype))
