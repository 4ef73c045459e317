"""Operations on the bits of integers."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tensorglass.ir import dtypes
from tensorglass.ir.dtypes import Array, Kind
from tensorglass.primitives.elementwise.definition import elementwise
from tensorglass.primitives.scalar import Scalar, instruction, select


def _logical(name: str, reference: Callable[..., Array], identity: Callable[..., Any]) -> None:
    doc = f"Bitwise {name}."
    elementwise(name, doc, reference, {Kind.BITS: name}, arity=2, commutative=True, identity=identity)


def _all_ones(dtype: dtypes.DType) -> int:
    return -1 if dtype.kind is Kind.SIGNED else dtype.range[1]


_logical("and", np.bitwise_and, _all_ones)
_logical("or", np.bitwise_or, lambda dtype: 0)
_logical("xor", np.bitwise_xor, lambda dtype: 0)
elementwise("not", "Every bit flipped.", np.invert, {Kind.BITS: lambda x: x ^ _all_ones(x.dtype)})


def _unsigned(x: Array, bits: int) -> Any:
    """The low `bits` bits of each integer, zero-extended to 64."""
    return x.astype(np.uint64) & np.uint64(2**bits - 1)


def _shift(name: str, doc: str, llvm_name: str, reference: Callable[..., Any]) -> None:
    """Define a shift. The amount is unsigned, and shifting by the width or more shifts everything out.

    LLVM's own shifts give poison there, so the amount is limited first.
    """
    is_arithmetic = llvm_name == "ashr"

    def expand(x: Scalar, amount: Scalar) -> Scalar:
        width = x.dtype.bits
        unsigned_amount = amount.view(dtypes.unsigned(width))
        if width == 64 and not is_arithmetic:
            # In two steps. For PTX, LLVM 22 would make one shift of the usual form, and drop the amount's upper half.
            limited = unsigned_amount.apply("minimum", 64).view(x.dtype)
            half = instruction("lshr", limited, x.like(1))
            return instruction(llvm_name, instruction(llvm_name, x, half), limited - half)
        fits = unsigned_amount <= width - 1
        shifted = instruction(llvm_name, x, select(fits, amount, width - 1))
        return shifted if is_arithmetic else select(fits, shifted, 0)

    elementwise(name, doc, reference, {Kind.INTEGER: expand}, arity=2)


def _shift_left(x: Array, amount: Array, bits: int) -> Any:
    return _unsigned(x, bits) << _unsigned(amount, bits)


def _shift_logical(x: Array, amount: Array, bits: int) -> Any:
    return _unsigned(x, bits) >> _unsigned(amount, bits)


def _shift_arithmetic(x: Array, amount: Array, bits: int) -> Any:
    at_top = np.asarray(_unsigned(x, bits) << np.uint64(64 - bits)).view(np.int64)
    sign_extended = at_top >> (64 - bits)
    return sign_extended >> np.minimum(_unsigned(amount, bits), bits - 1).astype(np.int64)


_shift("shift-left", "Shift zeros in from the right.", "shl", _shift_left)
_shift("shift-right-logical", "Shift zeros in from the left.", "lshr", _shift_logical)
_shift("shift-right-arithmetic", "Shift copies of the top bit in from the left.", "ashr", _shift_arithmetic)

elementwise(
    "popcnt",
    "The number of bits that are set.",
    lambda x, bits: np.bitwise_count(_unsigned(x, bits)),
    {Kind.INTEGER: "llvm.ctpop"},
    weight=4,
)
elementwise(
    "count-leading-zeros",
    "The number of zeros above the highest bit that is set.",
    lambda x, bits: np.sum([_unsigned(x, bits) >> bit == 0 for bit in range(bits)], axis=0),
    {Kind.INTEGER: "llvm.ctlz"},
    weight=4,
)
