"""Changing the dtype, by value or by bits, and taking complex numbers apart."""

import ml_dtypes
import numpy as np

from tensorglass.ir import dtypes
from tensorglass.ir.dtypes import Array, DType, Kind
from tensorglass.ir.sizes import Index
from tensorglass.ir.types import TensorType
from tensorglass.primitives.attributes import INTEGER
from tensorglass.primitives.context import Evaluation, OpContext
from tensorglass.primitives.elementwise import complex_references
from tensorglass.primitives.elementwise.definition import common_type, computable, elementwise, pointwise
from tensorglass.primitives.maths import complex_numbers, narrow_floats
from tensorglass.primitives.scalar import Scalar, constant, index_scalar, instruction, select
from tensorglass.primitives.scope import Scope


def convert(value: Array, dtype: DType) -> Array:
    if value.dtype == dtype.numpy:
        return value
    value = computable(value)
    if value.dtype.kind == "c" and dtype.kind is not Kind.COMPLEX:
        value = value.real
    if value.dtype.kind == "f" and dtype.kind in Kind.INTEGER:
        (least, greatest), holder = dtype.range, computable(np.zeros((), dtype.numpy)).dtype
        value = np.trunc(value.astype(np.float64))
        inside = np.where((value > least) & (value < greatest + 1), value, 0).astype(holder)
        low, high = np.array(dtype.range, holder)
        value = np.where(value <= least, low, np.where(value >= greatest + 1, high, inside))
    return narrow_floats.rounded_to(value, dtype) if dtype.is_narrow_float else value.astype(dtype.numpy)


def _expand_convert(ctx: OpContext, x: Scalar) -> Scalar:
    source, target = x.dtype, ctx.result.dtype
    if source is target:
        return x
    if Kind.COMPLEX in source.kind | target.kind:
        real, imaginary = complex_numbers.parts(x) if source.kind is Kind.COMPLEX else (x, None)
        if target.kind is not Kind.COMPLEX:
            return real.to(target)
        part = dtypes.real_part(target)
        return complex_numbers.make(real.to(part), imaginary.to(part) if imaginary else constant(0, part))
    if source.is_narrow_float:
        return narrow_floats.widen(x).to(target)
    if target is dtypes.pred:
        return x.compare("NE", 0)
    if target.is_narrow_float:
        return narrow_floats.narrow(x, target)
    if source.is_float and target.bits == 1:  # for PTX, LLVM 22 gets this one the wrong way round
        return select(x <= -1 if target.kind is Kind.SIGNED else x >= 1, constant(1, target), 0)
    return instruction(_cast_instruction(source, target), x, to=target)


def _cast_instruction(source: DType, target: DType) -> str:
    if source.is_float and target.is_float:
        return "fpext" if target.bits > source.bits else "fptrunc"
    if source.is_float:
        return "llvm.fptosi.sat" if target.kind is Kind.SIGNED else "llvm.fptoui.sat"
    if target.is_float:
        return "sitofp" if source.kind is Kind.SIGNED else "uitofp"
    if target.bits > source.bits:
        return "sext" if source.kind is Kind.SIGNED else "zext"
    return "trunc" if target.bits < source.bits else "bitcast"


def _converted_type(ctx: OpContext) -> TensorType:
    ctx.need_kind(ctx.result, Kind.DATA)
    return TensorType(ctx.result.dtype, ctx.tensors[0].shape)


pointwise(
    "convert",
    "The nearest value of another dtype. Floats saturate as integers, NaN gives 0, and complex gives its real part.",
    arity=1,
    infer=_converted_type,
    reference=lambda ctx, value: convert(value, ctx.result.dtype),
    native=_expand_convert,
)


# By bits


def _bitcast_type(ctx: OpContext) -> TensorType:
    (operand,), target = ctx.tensors, ctx.result.dtype
    source = operand.dtype
    for kind in Kind.PRED, Kind.COMPLEX:
        ctx.need(source is target or kind not in source.kind | target.kind, f"the same dtype to or from {source}")
    narrow, wide = sorted([source.bits, target.bits])
    ctx.need(narrow > 0 and wide % narrow == 0, "one width to be a multiple of the other")
    if source.bits > target.bits:
        return TensorType(target, (*operand.shape, wide // narrow))
    if source.bits < target.bits:
        ctx.need_equal(operand.shape[-1:], [wide // narrow], "a last axis that fills one element")
        return TensorType(target, operand.shape[:-1])
    return TensorType(target, operand.shape)


def _bitcast(ctx: Evaluation, value: Array) -> Array:
    source, target = ctx.tensors[0].dtype, ctx.result.dtype
    if source is target:
        return value
    narrow, wide = sorted([source.bits, target.bits])
    bits = value.view(f"u{source.bytes}").astype(np.uint64) & np.uint64(2**source.bits - 1)
    shifts = np.arange(0, wide, narrow, dtype=np.uint64)
    if source.bits > target.bits:
        bits = bits[..., None] >> shifts & np.uint64(2**narrow - 1)
    elif source.bits < target.bits:
        bits = np.bitwise_or.reduce(bits << shifts, -1)
    return np.asarray(bits).astype(f"u{target.bytes}").view(target.numpy)


def _bitcast_element(scope: Scope, index: Index) -> Scalar:
    source, target = scope.tensors[0].dtype, scope.result.dtype
    if source.bits == target.bits:
        return scope.read(0, index).view(target)
    source_bits, target_bits = dtypes.unsigned(source.bits), dtypes.unsigned(target.bits)
    if source.bits > target.bits:
        shift = index_scalar(index[-1] * target.bits).to(source_bits)
        return (scope.read(0, index[:-1]).view(source_bits) >> shift).to(target_bits).view(target)
    whole = constant(0, target_bits)
    for part in range(target.bits // source.bits):
        whole |= scope.read(0, (*index, part)).view(source_bits).to(target_bits) << part * source.bits
    return whole.view(target)


pointwise(
    "bitcast-convert",
    "The same bits as another dtype. The parts of a wider element lie along a last axis, lowest first.",
    arity=1,
    infer=_bitcast_type,
    reference=_bitcast,
    element=_bitcast_element,
    native=lambda ctx, x: instruction("bitcast", x, to=ctx.result.dtype),
)


# Fewer bits in the same dtype


def _reduced_type(ctx: OpContext) -> TensorType:
    ctx.need(ctx["exponent_bits"] > 0 and ctx["mantissa_bits"] >= 0, "at least one exponent bit")
    return common_type(ctx)


def _kept_bits(ctx: OpContext) -> tuple[int, int | None]:
    """Of the mantissa; and the greatest exponent, if that is less than the dtype's own."""
    info = ml_dtypes.finfo(ctx.node.operands[0].dtype.numpy)
    greatest = 2 ** (ctx["exponent_bits"] - 1) - 1 if ctx["exponent_bits"] < info.nexp else None
    return min(ctx["mantissa_bits"], info.nmant), greatest


def _reduce_precision(ctx: Evaluation, value: Array) -> Array:
    x, (mantissa, greatest) = value.astype(np.float64), _kept_bits(ctx)
    least = ml_dtypes.finfo(value.dtype).minexp
    unit = np.ldexp(1.0, np.maximum(np.frexp(x)[1] - 1, least) - mantissa)
    count = np.abs(x) / unit
    # With no mantissa left, the bit that decides a tie is the lowest of the exponent.
    goes_down = (count == 1.5) & (mantissa == 0) & (np.frexp(x)[1] % 2 == 0)
    rounded = np.where(goes_down, 1, np.rint(count)) * unit
    if greatest is not None:
        rounded = np.where(
            rounded >= 2.0 ** (greatest + 1), np.inf, np.where(rounded < 2.0 ** (1 - greatest), 0, rounded)
        )
    return convert(np.where(np.isfinite(x), np.copysign(rounded, x), x), ctx.result.dtype)


def _expand_reduce_precision(ctx: OpContext, narrow: Scalar) -> Scalar:
    x, (mantissa, greatest) = narrow.to(dtypes.f32) if narrow.dtype.is_narrow_float else narrow, _kept_bits(ctx)
    size, least = abs(x), ml_dtypes.finfo(narrow.dtype.numpy).minexp
    if dropped := np.finfo(x.dtype.numpy).nmant - mantissa:
        bits = size.view(dtypes.unsigned(x.dtype.bits))
        rounded = (bits + (bits >> dropped & 1) + ((1 << dropped - 1) - 1) >> dropped << dropped).view(x.dtype)
        magic = 2.0 ** (least + dropped)  # adding it rounds the subnormals of the dtype
        size = select(size < 2.0**least, size + magic - magic, rounded)
    if greatest is not None:
        size = select(size >= 2.0 ** (greatest + 1), np.inf, select(size < 2.0 ** (1 - greatest), 0, size))
    return select(x.is_nan(), x, instruction("llvm.copysign", size, x)).to(narrow.dtype)


pointwise(
    "reduce-precision",
    "Rounded to a format with fewer bits, which has no subnormals, but kept in the same dtype.",
    arity=1,
    kinds=Kind.FLOAT,
    attributes={"exponent_bits": INTEGER, "mantissa_bits": INTEGER},
    infer=_reduced_type,
    reference=_reduce_precision,
    native=_expand_reduce_precision,
    weight=8,
)


# Complex numbers


elementwise(
    "complex",
    "The complex number with these parts.",
    complex_references.make,
    {Kind.FLOAT: complex_numbers.make},
    arity=2,
    result=dtypes.complex_of,
)
elementwise(
    "real",
    "The real part.",
    np.real,
    {Kind.FLOAT: lambda x: x, Kind.COMPLEX: lambda z: complex_numbers.parts(z)[0]},
    result=dtypes.real_part,
)
elementwise(
    "imag",
    "The imaginary part, which for a float is 0.",
    np.imag,
    {Kind.FLOAT: lambda x: x.like(0), Kind.COMPLEX: lambda z: complex_numbers.parts(z)[1]},
    result=dtypes.real_part,
)
