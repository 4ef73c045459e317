"""Instruction selection for ops that only some targets have an instruction for. Elsewhere their expansions serve."""

from collections.abc import Sequence
from functools import partial, reduce

from tensorglass.codegen.llvm.writer import LLVMValue, Writer, integer, type_text
from tensorglass.ir import dtypes
from tensorglass.ir.dtypes import Kind
from tensorglass.ir.nodes import Node
from tensorglass.ir.targets import DotInstruction

_LOW_HALVES = 0x0F0F0F0F
_MOST_WORDS_IN_S16 = 8
"""How many pairs of products of a u4 and an s8 can be added without overflow: 8 * 2 * 15 * 128 < 2**15."""


def target_instruction(writer: Writer, node: Node, operands: Sequence[LLVMValue]) -> LLVMValue | None:
    """Emit an op as the target's own instruction, or return None if it has none."""
    if node.op == "dot-words":
        return _dot_words(writer, node, operands)
    if node.op == "pack-word" and any(operand.lanes for operand in operands):
        return _interleaved(writer, node, operands)
    is_widening = node.op == "convert" and node.operands[0].dtype is dtypes.f16 and node.dtype is dtypes.f32
    if is_widening and writer.capabilities.has_half_conversion:
        return writer.cast("fpext", writer.cast("bitcast", operands[0], "half"), "float")
    return None


def _reinterpreted(writer: Writer, value: LLVMValue, element: str, lanes: int) -> LLVMValue:
    return writer.pure(element, lanes, f"bitcast {value} to {type_text(element, lanes)}")


def _concatenated(writer: Writer, parts: Sequence[LLVMValue]) -> LLVMValue:
    """One vector from a power of two of equal ones."""
    while len(parts) > 1:
        both = range(2 * parts[0].lanes)
        parts = [writer.mix(low, high, both) for low, high in zip(parts[::2], parts[1::2], strict=True)]
    return parts[0]


def _interleaved(writer: Writer, node: Node, parts: Sequence[LLVMValue]) -> LLVMValue:
    """Words from vectors of their fields. If those were loaded from packed weights, LLVM cancels the shuffles."""
    parts = writer.alike(*parts)
    lanes, count = parts[0].lanes, len(parts)
    order = [part * lanes + lane for lane in range(lanes) for part in range(count)]
    fields = writer.shuffle(_concatenated(writer, parts), order)
    extend = "sext" if node.operands[0].dtype.kind is Kind.SIGNED else "zext"
    return _reinterpreted(writer, writer.cast(extend, fields, f"i{32 // count}"), "i32", lanes)


def _dot_words(writer: Writer, node: Node, operands: Sequence[LLVMValue]) -> LLVMValue | None:
    *words, total = writer.alike(*operands)
    half = len(words) // 2
    kinds, sides = (node.attributes["lhs"], node.attributes["rhs"]), (words[:half], words[half:])
    saturates = node.attributes.get("saturates", False)
    fitting = [each for each in writer.capabilities.dot_instructions if each.lanes <= total.lanes]
    orders = {1: kinds, -1: (kinds[1], kinds[0])}
    usable = [(each, order) for each in fitting for order, pair in orders.items() if each.computes(*pair, saturates)]
    if not usable:
        return None
    instruction, order = usable[0]

    def cleared(side: Sequence[LLVMValue], kind: str) -> Sequence[LLVMValue]:
        return [writer.binary("and", word, _LOW_HALVES) for word in side] if kind == "u4" else side

    left, right = list(map(cleared, sides, kinds))[::order]
    words_in_s16 = _MOST_WORDS_IN_S16 if "u4" in kinds else 1

    # A vector may span several registers.
    parts = []
    for start in range(0, total.lanes, instruction.lanes):
        part = partial(writer.shuffle, order=range(start, start + instruction.lanes))
        registers = list(map(part, left)), list(map(part, right))
        parts.append(_in_one_register(writer, instruction, *registers, part(total), words_in_s16))
    return _concatenated(writer, parts)


def _in_one_register(
    writer: Writer,
    instruction: DotInstruction,
    left: Sequence[LLVMValue],
    right: Sequence[LLVMValue],
    total: LLVMValue,
    words_in_s16: int,
) -> LLVMValue:
    lanes = instruction.lanes
    element, count = {"s16": ("i16", 2), "bf16": ("bfloat", 2)}.get(instruction.lhs, ("i8", 4))
    add = partial(writer.binary, "add")

    def call(intrinsic: str, result: str, result_lanes: int, *arguments: LLVMValue) -> LLVMValue:
        listed = ", ".join(map(str, arguments))
        return writer.pure(result, result_lanes, f"call {type_text(result, result_lanes)} @{intrinsic}({listed})")

    in_fields = partial(_reinterpreted, writer, element=element, lanes=count * lanes)
    pairs = list(zip(map(in_fields, left), map(in_fields, right), strict=True))
    if instruction.accumulates:
        return reduce(lambda sum, pair: call(instruction.intrinsic, total.element, lanes, sum, *pair), pairs, total)
    if not instruction.widening:
        return reduce(add, (call(instruction.intrinsic, "i32", lanes, *pair) for pair in pairs), total)
    halves = [call(instruction.intrinsic, "i16", 2 * lanes, *pair) for pair in pairs]
    ones = writer.splat(integer(1, "i16"), 2 * lanes)
    sums = (reduce(add, halves[start : start + words_in_s16]) for start in range(0, len(halves), words_in_s16))
    return reduce(add, (call(instruction.widening, "i32", lanes, each, ones) for each in sums), total)
