"""Instruction selection for ops that only some targets have an instruction for. Elsewhere their expansions serve."""

from collections.abc import Sequence

from tensorglass.codegen.llvm.writer import LLVMValue, Writer, type_text
from tensorglass.ir import dtypes
from tensorglass.ir.dtypes import DType, Kind
from tensorglass.ir.nodes import Node


def target_instruction(writer: Writer, node: Node, operands: Sequence[LLVMValue]) -> LLVMValue | None:
    """Emit an op as the target's own instruction, or return None if it has none."""
    if node.op == "dot-pairs":
        return _dot_pairs(writer, node, operands)
    is_widening = node.op == "convert" and node.operands[0].dtype is dtypes.f16 and node.dtype is dtypes.f32
    if is_widening and writer.capabilities.has_half_conversion:
        return writer.cast("fpext", writer.cast("bitcast", operands[0], "half"), "float")
    return None


def _dot_pairs(writer: Writer, node: Node, operands: Sequence[LLVMValue]) -> LLVMValue | None:
    a0, a1, b0, b1, total = operands
    lanes = max(factor.lanes for factor in (a0, a1, b0, b1))
    intrinsics = writer.capabilities.dot_pairs
    width = max((width for width in intrinsics if width <= lanes), default=0)
    if not width:
        return None
    a = _interleaved(writer, a0, a1, node.operands[0].dtype, lanes)
    b = _interleaved(writer, b0, b1, node.operands[2].dtype, lanes)

    # A vector may span several registers. Its width is a power of two, so the parts join up in pairs.
    parts = []
    for start in range(0, lanes, width):
        halves = range(2 * start, 2 * (start + width))
        arguments = f"{writer.shuffle(a, halves)}, {writer.shuffle(b, halves)}"
        parts.append(writer.pure("i32", width, f"call {type_text('i32', width)} @{intrinsics[width]}({arguments})"))
    while len(parts) > 1:
        both = range(2 * parts[0].lanes)
        parts = [writer.mix(low, high, both) for low, high in zip(parts[::2], parts[1::2], strict=True)]
    return writer.binary("add", total, parts[0])


def _interleaved(writer: Writer, first: LLVMValue, second: LLVMValue, dtype: DType, lanes: int) -> LLVMValue:
    """A vector of s16 with twice as many lanes, which has the two values side by side for each."""
    extend = "sext" if dtype.kind is Kind.SIGNED else "zext"
    if first.lanes or second.lanes:
        order = [lane + start for lane in range(lanes) for start in (0, lanes)]
        pairs = writer.mix(writer.splat(first, lanes), writer.splat(second, lanes), order)
        return writer.cast(extend, pairs, "i16")
    # Two scalars become one word. If they are neighbours in memory, LLVM then broadcasts them with one load.
    low, high = (writer.cast("zext", writer.cast(extend, half, "i16"), "i32") for half in (first, second))
    words = writer.splat(writer.binary("or", low, writer.binary("shl", high, 16)), lanes)
    return writer.pure("i16", 2 * lanes, f"bitcast {words} to {type_text('i16', 2 * lanes)}")
