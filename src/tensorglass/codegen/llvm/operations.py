"""Scalar ops as LLVM instructions, on scalars or on vectors. Each op's record says how it expands."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from tensorglass.codegen.llvm.intrinsics import target_instruction
from tensorglass.codegen.llvm.writer import LLVMValue, Writer, bit_width, constant, element_type
from tensorglass.ir.dtypes import DType
from tensorglass.ir.nodes import Node, parameter, post_order
from tensorglass.ir.types import TensorType
from tensorglass.primitives import OPS
from tensorglass.primitives.context import OpContext
from tensorglass.primitives.maths.portable import in_place_of_libm
from tensorglass.primitives.scalar import Scalar

_CASTS = ("sext", "zext", "trunc", "fpext", "fptrunc", "fptosi", "sitofp", "uitofp", "bitcast")


def emit_operation(writer: Writer, node: Node, operands: Sequence[LLVMValue]) -> LLVMValue:
    """Emit a scalar op, expanding it recursively until only constants and instructions are left."""
    if node.op == "constant":
        return constant(node.attributes["value"], node.dtype)
    if node.op == "instruction":
        name = node.attributes["name"]
        if writer.capabilities.has_libm or not name.startswith("libm."):
            return _instruction(writer, name, element_type(node.dtype), operands)
    if (native := target_instruction(writer, node, operands)) is not None:
        return native
    dtypes = tuple(operand.dtype for operand in node.operands)
    parameters, steps, result = _expansion(node.op, dtypes, node.dtype, tuple(node.attributes.items()))
    values = dict(zip(parameters, operands, strict=True))
    for step in steps:
        values[step] = emit_operation(writer, step, [values[operand] for operand in step.operands])
    return values[result]


@lru_cache(maxsize=4096)
def _expansion(
    op: str, operands: tuple[DType, ...], dtype: DType, attributes: tuple[tuple[str, Any], ...]
) -> tuple[Sequence[Node], Sequence[Node], Node]:
    """An op as a graph of simpler ones: its parameters, its nodes in order, and its result."""
    parameters = tuple(parameter(number, TensorType(operand)) for number, operand in enumerate(operands))
    node = Node(op, parameters, dict(attributes), TensorType(dtype))
    scalars = map(Scalar, parameters)
    if op == "instruction":
        result = in_place_of_libm(node.attributes["name"].removeprefix("libm."), *scalars).node
    else:
        native = OPS[op].native
        assert native, f"{op} is not an op on scalars"
        result = native(OpContext(node), *scalars).node
    return parameters, list(post_order([result], parameters)), result


def _instruction(writer: Writer, name: str, element: str, operands: Sequence[LLVMValue]) -> LLVMValue:
    if name.startswith("llvm."):
        flags = ", i1 false" if name == "llvm.ctlz" else ""  # so that it is defined for zero
        return writer.call(name, element, *operands, flags=flags)
    if name.startswith("libm."):
        suffix = "f" if element == "float" else ""
        return _library_call(writer, name.removeprefix("libm.") + suffix, element, operands)
    if name in _CASTS:
        return _cast(writer, name, operands[0], element)
    if name == "complex":
        return _make_complex(writer, *operands)
    if name in ("real", "imag"):
        return _complex_part(writer, operands[0], name)
    if name.endswith("mulhi"):
        return _multiply_high(writer, operands, element, is_signed=name == "smulhi")
    if name == "select":
        return writer.select(*operands)
    if name == "fneg":
        return writer.pure(element, operands[0].lanes, f"fneg {operands[0]}")
    return writer.binary(name, *operands)


def _multiply_high(writer: Writer, operands: Sequence[LLVMValue], element: str, *, is_signed: bool) -> LLVMValue:
    """The upper half of a product of twice the width."""
    bits = bit_width(element)
    extend = "sext" if is_signed else "zext"
    a, b = (writer.cast(extend, operand, f"i{2 * bits}") for operand in operands)
    product = writer.binary("mul", a, b)
    return writer.cast("trunc", writer.binary("lshr", product, bits), element)


def _cast(writer: Writer, name: str, value: LLVMValue, element: str) -> LLVMValue:
    if name == "bitcast" and bit_width(element) != bit_width(value.element):  # a float of 4 bits is held in 8
        name = "zext" if bit_width(element) > bit_width(value.element) else "trunc"
    return writer.cast(name, value, element)


def _complex_part(writer: Writer, number: LLVMValue, part: str) -> LLVMValue:
    """The "real" or "imag" part of a complex number, which is an integer with the real part in its low half."""
    half = bit_width(number.element) // 2
    if part == "imag":
        number = writer.binary("lshr", number, half)
    bits = writer.cast("trunc", number, f"i{half}")
    return writer.cast("bitcast", bits, "float" if half == 32 else "double")


def _make_complex(writer: Writer, *parts: LLVMValue) -> LLVMValue:
    half = bit_width(parts[0].element)
    real, imaginary = writer.alike(*parts)
    lanes = real.lanes
    if half == 32 and lanes:
        # Interleave the parts, since LLVM aborts on some vector extensions with unused lanes, for AVX-512.
        order = [lane + start for lane in range(lanes) for start in (0, lanes)]
        pairs = writer.mix(real, imaginary, order)
        return writer.pure("i64", lanes, f"bitcast {pairs} to <{lanes} x i64>")
    low, high = (writer.cast("zext", writer.cast("bitcast", part, f"i{half}"), f"i{2 * half}") for part in parts)
    return writer.binary("or", low, writer.binary("shl", high, half))


def _library_call(writer: Writer, function: str, element: str, operands: Sequence[LLVMValue]) -> LLVMValue:
    """Call a function of libm. It has only scalar ones, so a vector takes one call for each lane."""
    lanes = max(operand.lanes for operand in operands)
    if not lanes:
        return _scalar_call(writer, function, element, operands)
    result = LLVMValue("poison", element, lanes)
    for lane in range(lanes):
        arguments = [writer.extract(operand, lane) for operand in operands]
        value = _scalar_call(writer, function, element, arguments)
        result = writer.insert(result, value, lane)
    return result


def _scalar_call(writer: Writer, function: str, element: str, operands: Sequence[LLVMValue]) -> LLVMValue:
    is_complex = element == "i128"
    if is_complex:
        # C passes and returns a complex double as two doubles.
        operands = [_complex_part(writer, number, part) for number in operands for part in ("real", "imag")]
        element = "{double, double}"
    parameters = ", ".join(operand.element for operand in operands)
    writer.declarations.add(f"declare {element} @{function}({parameters}) nounwind willreturn memory(none)")
    result = writer.call(function, element, *operands)
    if not is_complex:
        return result
    parts = [writer.pure("double", 0, f"extractvalue {result}, {part}") for part in range(2)]
    return _make_complex(writer, *parts)
