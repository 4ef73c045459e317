"""Scalar ops as LLVM instructions, on scalars or on vectors. Each op's record says how it expands."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from tensorglass.codegen.llvm.writer import Value, Writer, constant, element_type, vector
from tensorglass.ir.dtypes import DType
from tensorglass.ir.nodes import Node, parameter, post_order
from tensorglass.ir.types import TensorType
from tensorglass.primitives import OPS
from tensorglass.primitives.context import OpContext
from tensorglass.primitives.maths.portable import in_place_of_libm
from tensorglass.primitives.scalar import Scalar

_CASTS = ("sext", "zext", "trunc", "fpext", "fptrunc", "sitofp", "uitofp", "bitcast")


def emit_operation(writer: Writer, node: Node, operands: Sequence[Value]) -> Value:
    if node.op == "constant":
        return constant(node.attributes["value"], node.dtype)
    if node.op == "instruction" and not (writer.is_for_gpu and node.attributes["name"].startswith("libm.")):
        return _instruction(writer, node.attributes["name"], element_type(node.dtype), operands)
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
    parameters = tuple(parameter(number, TensorType(x)) for number, x in enumerate(operands))
    node, scalars = Node(op, parameters, dict(attributes), TensorType(dtype)), map(Scalar, parameters)
    if op == "instruction":
        result = in_place_of_libm(node.attributes["name"].removeprefix("libm."), *scalars).node
    else:
        native = OPS[op].native
        assert native, f"{op} is not an op on scalars"
        result = native(OpContext(node), *scalars).node
    return parameters, list(post_order([result], parameters)), result


def _instruction(writer: Writer, name: str, element: str, operands: Sequence[Value]) -> Value:
    if name.startswith("llvm."):
        return writer.call(name, element, *operands, flags=", i1 false" if name == "llvm.ctlz" else "")
    if name.startswith("libm."):
        return _library_call(writer, name.removeprefix("libm.") + "f" * (element == "float"), element, operands)
    if name in _CASTS:
        return _cast(writer, name, operands[0], element)
    if name in ("real", "imag", "complex"):
        return _join(writer, *operands) if name == "complex" else _part(writer, operands[0], name == "imag")
    if name.endswith("mulhi"):
        extend, double = "sext" if name == "smulhi" else "zext", f"i{2 * _width(element)}"
        product = writer.binary("mul", *(writer.cast(extend, operand, double) for operand in operands))
        return writer.cast("trunc", writer.binary("lshr", product, _width(element)), element)
    if name == "select":
        return writer.select(*operands)
    if name == "fneg":
        return writer.pure(element, operands[0].lanes, f"fneg {operands[0]}")
    return writer.binary(name, *operands)


def _width(element: str) -> int:
    return {"float": 32, "double": 64}.get(element) or int(element[1:])


def _cast(writer: Writer, name: str, value: Value, element: str) -> Value:
    if name == "bitcast" and _width(element) != _width(value.element):  # a float of 4 bits is held in 8
        name = "zext" if _width(element) > _width(value.element) else "trunc"
    return writer.cast(name, value, element)


def _part(writer: Writer, z: Value, is_imaginary: bool) -> Value:
    half = _width(z.element) // 2
    bits = writer.cast("trunc", writer.binary("lshr", z, half) if is_imaginary else z, f"i{half}")
    return writer.cast("bitcast", bits, "float" if half == 32 else "double")


def _join(writer: Writer, *parts: Value) -> Value:
    half, (real, imaginary) = _width(parts[0].element), writer.alike(*parts)
    if half == 32 and (lanes := real.lanes):  # LLVM aborts on some vector extensions with unused lanes, for AVX-512
        order = vector([lane + start for lane in range(lanes) for start in (0, lanes)])
        pairs = writer.pure("float", 2 * lanes, f"shufflevector {real}, {imaginary}, {order}")
        return writer.pure("i64", lanes, f"bitcast {pairs} to <{lanes} x i64>")
    low, high = (writer.cast("zext", writer.cast("bitcast", part, f"i{half}"), f"i{2 * half}") for part in parts)
    return writer.binary("or", low, writer.binary("shl", high, half))


def _library_call(writer: Writer, function: str, element: str, operands: Sequence[Value]) -> Value:
    """The C library has only scalar functions, so a vector takes one call for each lane."""
    lanes = max(operand.lanes for operand in operands)
    if not lanes:
        return _scalar_call(writer, function, element, operands)
    result = Value("poison", element, lanes)
    for lane in range(lanes):
        value = _scalar_call(writer, function, element, [writer.extract(operand, lane) for operand in operands])
        result = writer.insert(result, value, lane)
    return result


def _scalar_call(writer: Writer, function: str, element: str, operands: Sequence[Value]) -> Value:
    """C passes and returns a complex double as two doubles."""
    is_complex = element == "i128"
    if is_complex:
        operands, element = [_part(writer, z, part) for z in operands for part in (False, True)], "{double, double}"
    parameters = ", ".join(operand.element for operand in operands)
    writer.declarations.add(f"declare {element} @{function}({parameters}) nounwind willreturn memory(none)")
    result = writer.call(function, element, *operands)
    if not is_complex:
        return result
    return _join(writer, *(writer.pure("double", 0, f"extractvalue {result}, {part}") for part in range(2)))
