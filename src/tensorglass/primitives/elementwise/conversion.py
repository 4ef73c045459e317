"""Conversions: by value, by bits, to less precision, and between complex numbers and their parts."""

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
from tensorglass.primitives.maths.approximations import with_sign_of
from tensorglass.primitives.scalar import Scalar, constant, index_scalar, instruction, select
from tensorglass.primitives.scope import Scope


def convert(value: Array, dtype: DType) -> Array:
    """An array converted to another dtype, as the op `convert` does it."""
    if value.dtype == dtype.numpy:
        return value
    value = computable(value)
    if value.dtype.kind == "c" and dtype.kind is not Kind.COMPLEX:
        value = value.real
    if value.dtype.kind == "f" and dtype.kind in Kind.INTEGER:
        value = _saturated(value, dtype)
    if dtype.is_narrow_float:
        return narrow_floats.rounded_to(value, dtype)
    return value.astype(dtype.numpy)


def _saturated(floats: Array, dtype: DType) -> Array:
    """Floats truncated and clamped to an integer type, with 0 for NaN. NumPy's cast is undefined out of range."""
    least, greatest = dtype.range
    holder = computable(np.zeros((), dtype.numpy)).dtype
    whole = np.trunc(floats.astype(np.float64))
    # The bound is `greatest + 1` because a power of two is exact as a float, and `greatest` may not be.
    inside = np.where((whole > least) & (whole < greatest + 1), whole, 0).astype(holder)
    low, high = np.array(dtype.range, holder)
    return np.where(whole <= least, low, np.where(whole >= greatest + 1, high, inside))


def _expand_convert(ctx: OpContext, x: Scalar) -> Scalar:
    source, target = x.dtype, ctx.result.dtype
    if source is target:
        return x
    if target.kind is Kind.COMPLEX:
        part = dtypes.real_part(target)
        real, imaginary = complex_numbers.parts(x) if source.kind is Kind.COMPLEX else (x, constant(0, part))
        return complex_numbers.make(real.to(part), imaginary.to(part))
    if source.kind is Kind.COMPLEX:
        real, _ = complex_numbers.parts(x)
        return real.to(target)
    if source.is_narrow_float:
        return narrow_floats.widen(x).to(target)
    if target is dtypes.pred:
        return x.compare("NE", 0)
    if target.is_narrow_float:
        return narrow_floats.narrow(x, target)
    if source.is_float and target.bits == 1:  # for PTX, LLVM 22 gets this one the wrong way round
        is_set = x <= -1 if target.kind is Kind.SIGNED else x >= 1
        return select(is_set, constant(1, target), 0)
    if source.is_float and target.kind in Kind.INTEGER and target.bits <= 16:
        return _saturated_by_clamping(x, target)
    return instruction(_cast_instruction(source, target), x, to=target)


def _saturated_by_clamping(x: Scalar, target: DType) -> Scalar:
    """A float as a narrow integer. For x86, LLVM would carry out its own saturating cast one lane at a time."""
    least, greatest = target.range
    number = select(x.is_nan(), 0, x)
    raised = select(number > least, number, least)
    clamped = select(raised < greatest, raised, greatest)
    return instruction("fptosi", clamped, to=dtypes.s32).to(target)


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
    (operand,) = ctx.tensors
    source, target = operand.dtype, ctx.result.dtype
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
        bits = (bits[..., None] >> shifts) & np.uint64(2**narrow - 1)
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
        whole = scope.read(0, index[:-1]).view(source_bits)
        return (whole >> shift).to(target_bits).view(target)
    whole = constant(0, target_bits)
    for position in range(target.bits // source.bits):
        part = scope.read(0, (*index, position)).view(source_bits)
        whole |= part.to(target_bits) << (position * source.bits)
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


def _reduced_format(ctx: OpContext) -> tuple[int, int | None]:
    """The mantissa bits that `reduce-precision` keeps, and its greatest exponent, or None if the range stays."""
    info = ml_dtypes.finfo(ctx.node.operands[0].dtype.numpy)
    mantissa_bits = min(ctx["mantissa_bits"], info.nmant)
    if ctx["exponent_bits"] >= info.nexp:
        return mantissa_bits, None
    return mantissa_bits, 2 ** (ctx["exponent_bits"] - 1) - 1


def _reduce_precision(ctx: Evaluation, value: Array) -> Array:
    mantissa_bits, max_exponent = _reduced_format(ctx)
    min_exponent = ml_dtypes.finfo(value.dtype).minexp
    x = value.astype(np.float64)
    exponent = np.frexp(x)[1] - 1
    ulp = np.ldexp(1.0, np.maximum(exponent, min_exponent) - mantissa_bits)
    ulps = np.abs(x) / ulp
    # With no mantissa left, the bit that decides a tie is the lowest of the exponent.
    tie_goes_down = (ulps == 1.5) & (mantissa_bits == 0) & (exponent % 2 == 1)
    size = np.where(tie_goes_down, 1, np.rint(ulps)) * ulp
    if max_exponent is not None:
        flushed = np.where(size < 2.0 ** (1 - max_exponent), 0, size)
        size = np.where(size >= 2.0 ** (max_exponent + 1), np.inf, flushed)
    return convert(np.where(np.isfinite(x), np.copysign(size, x), x), ctx.result.dtype)


def _expand_reduce_precision(ctx: OpContext, operand: Scalar) -> Scalar:
    mantissa_bits, max_exponent = _reduced_format(ctx)
    min_exponent = ml_dtypes.finfo(operand.dtype.numpy).minexp
    x = operand.to(dtypes.f32) if operand.dtype.is_narrow_float else operand
    size = abs(x)
    dropped = np.finfo(x.dtype.numpy).nmant - mantissa_bits
    if dropped:
        bits = size.view(dtypes.unsigned(x.dtype.bits))
        rounded = (narrow_floats.shift_right_to_even(bits, dropped) << dropped).view(x.dtype)
        magic = 2.0 ** (min_exponent + dropped)  # adding it rounds the subnormals of the dtype
        size = select(size < 2.0**min_exponent, size + magic - magic, rounded)
    if max_exponent is not None:
        flushed = select(size < 2.0 ** (1 - max_exponent), 0, size)
        size = select(size >= 2.0 ** (max_exponent + 1), np.inf, flushed)
    return select(x.is_nan(), x, with_sign_of(size, x)).to(operand.dtype)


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
