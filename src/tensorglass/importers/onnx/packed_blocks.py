"""DequantizePacked, for the formats of GGUF that need no large codebook. Each block is a row of bytes."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tensorglass.importers.onnx.casts import numeric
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


def _float(x: Traced, start: int, dtype: DType = dtypes.f16) -> Traced:
    """The number at one place in each block, as a column of f32."""
    number = x.slice(1, start, start + dtype.bytes).primitive("bitcast-convert", type=TensorType(dtype, x.shape[:1]))
    return number.unsqueeze(1).to(dtypes.f32)


def _codes(x: Traced, start: int, stop: int, bits: int = 8, run: int = 1) -> Traced:
    """Unsigned. Each run of bytes gives the lowest code of each of its bytes, then the next of each, and so on."""
    runs = x.slice(1, start, stop).reshape([x.shape[0], (stop - start) // run, 1, run]).to(dtypes.s32)
    codes = runs.apply("shift-right-logical", x.tracer.iota([8 // bits, 1], 0, dtypes.s32) * bits) & (1 << bits) - 1
    return codes.reshape([x.shape[0], (stop - start) * 8 // bits])


def _signed(x: Traced, start: int, stop: int) -> Traced:
    return x.slice(1, start, stop).to(dtypes.signed(8))


def _levels(codes: Traced, levels: Sequence[float]) -> Traced:
    return indexing.gather(codes.tracer.constant(levels, dtypes.f32), [0], [codes])


def _scaled(codes: Traced, scales: Traced, offsets: Traced | None = None) -> Traced:
    """The codes of a block make as many equal groups as it has scales."""
    groups = codes.to(dtypes.f32).reshape([*scales.shape, codes.shape[1] // scales.shape[1]]) * scales.unsqueeze(2)
    return (groups if offsets is None else groups + offsets.unsqueeze(2)).reshape(codes.shape)


def _five_bits(x: Traced, start: int) -> Traced:
    return _codes(x, start, start + 4, 1) * 16 + _codes(x, start + 4, start + 20, 4, 16)


def _q2_k(x: Traced) -> Traced:
    factors = _codes(x, 0, 16)
    return _scaled(
        _codes(x, 16, 80, 2, 32), _scaled(factors & 15, _float(x, 80)), -_scaled(factors / 16, _float(x, 82))
    )


def _q3_k(x: Traced) -> Traced:
    scales = _scaled(_codes(x, 96, 104, 4, 8) + _codes(x, 104, 108, 2, 4) * 16 - 32, _float(x, 108))
    return _scaled(_codes(x, 32, 96, 2, 32) + _codes(x, 0, 32, 1, 32) * 4 - 4, scales)


def _with_six_bit_factors(x: Traced, codes: Traced) -> Traced:
    """Of eight scales, four have a byte each. The others have half a byte and two spare bits. So it is for offsets."""
    first, second, shared = (_codes(x, start, start + 4) for start in (4, 8, 12))
    scales = concatenate([first & 63, (shared & 15) + first / 64 * 16], 1)
    offsets = concatenate([second & 63, shared / 16 + second / 64 * 16], 1)
    return _scaled(codes, _scaled(scales, _float(x, 0)), -_scaled(offsets, _float(x, 2)))


def _q6_k(x: Traced) -> Traced:
    codes = _codes(x, 0, 128, 4, 64) + _codes(x, 128, 192, 2, 32) * 16 - 32
    return _scaled(codes, _scaled(_signed(x, 192, 208), _float(x, 208)))


def _iq4_xs(x: Traced) -> Traced:
    scales = _scaled(_codes(x, 4, 8, 4) + _codes(x, 2, 4, 2) * 16 - 32, _float(x, 0))
    return _scaled(_levels(_codes(x, 8, 136, 4, 16), _NONLINEAR_LEVELS), scales)


def _mxfp4(x: Traced) -> Traced:
    return _levels(_codes(x, 1, 17, 4, 16), _DOUBLED_E2M1_LEVELS) * _levels(_codes(x, 0, 1), _HALVED_E8M0_LEVELS)


class _Format(NamedTuple):
    elements: int
    bytes: int
    decode: Callable[[Traced], Traced]


_FORMATS = {
    "gguf:q4_0": _Format(32, 18, lambda x: _scaled(_codes(x, 2, 18, 4, 16) - 8, _float(x, 0))),
    "gguf:q4_1": _Format(32, 20, lambda x: _scaled(_codes(x, 4, 20, 4, 16), _float(x, 0), _float(x, 2))),
    "gguf:q5_0": _Format(32, 22, lambda x: _scaled(_five_bits(x, 2) - 16, _float(x, 0))),
    "gguf:q5_1": _Format(32, 24, lambda x: _scaled(_five_bits(x, 4), _float(x, 0), _float(x, 2))),
    "gguf:q8_0": _Format(32, 34, lambda x: _scaled(_signed(x, 2, 34), _float(x, 0))),
    "gguf:q8_1": _Format(32, 36, lambda x: _scaled(_signed(x, 4, 36), _float(x, 0))),
    "gguf:q2_k": _Format(256, 84, _q2_k),
    "gguf:q3_k": _Format(256, 110, _q3_k),
    "gguf:q4_k": _Format(256, 144, lambda x: _with_six_bit_factors(x, _codes(x, 16, 144, 4, 32))),
    "gguf:q5_k": _Format(
        256, 176, lambda x: _with_six_bit_factors(x, _codes(x, 16, 48, 1, 32) * 16 + _codes(x, 48, 176, 4, 32))
    ),
    "gguf:q6_k": _Format(256, 210, _q6_k),
    "gguf:q8_k": _Format(256, 292, lambda x: _scaled(_signed(x, 4, 260), _float(x, 0, dtypes.f32))),
    "gguf:iq4_nl": _Format(32, 18, lambda x: _levels(_codes(x, 2, 18, 4, 16), _NONLINEAR_LEVELS) * _float(x, 0)),
    "gguf:iq4_xs": _Format(256, 136, _iq4_xs),
    "gguf:tq2_0": _Format(256, 66, lambda x: _scaled(_codes(x, 0, 64, 2, 32) - 1, _float(x, 64))),
    "gguf:mxfp4": _Format(32, 17, _mxfp4),
}


@op("DequantizePacked")
def _dequantise(x: Traced, *, format: str, shape: Sequence[int], output_dtype: int) -> Traced:
    if format not in _FORMATS:
        raise Error(f"the format {format} is not supported")
    if x.dtype is not dtypes.u8:
        raise Error("it needs bytes")
    elements, length, decode = _FORMATS[format]
    if not shape or min(shape) < 0 or shape[-1] % elements:
        raise Error(f"{list(shape)} is not a shape that ends in a multiple of {elements}")
    count = math.prod(shape) // elements
    blocks = need_shape(x, [count * length], "the data").reshape([count, length])
    return decode(blocks).reshape(shape).to(numeric(output_dtype))
