"""Scalar nodes with Python's operators, in which ops say how one element is computed."""

from __future__ import annotations

from dataclasses import dataclass
from functools import reduce
from typing import Any, TypeAlias

import numpy as np

from tensorglass.ir import dtypes, sizes
from tensorglass.ir.dtypes import DType, Kind
from tensorglass.ir.loops import Clamped, index_value
from tensorglass.ir.nodes import Node
from tensorglass.ir.sizes import Size
from tensorglass.ir.types import TensorType
from tensorglass.primitives.python_operators import COMPARISON_DIRECTIONS, PythonOperators, primitive_for

Operand: TypeAlias = "Scalar | int | float"


@dataclass(frozen=True, slots=True)
class Scalar(PythonOperators):
    """A scalar node with Python's operators. A Python number beside it takes its dtype.

    `/` on integers rounds towards zero. `==` tells whether two are the same node, and `equals` compares values.
    """

    node: Node

    @property
    def dtype(self) -> DType:
        return self.node.dtype

    def like(self, other: Operand) -> Scalar:
        """A number as a constant of this dtype. A scalar stays as it is."""
        return other if isinstance(other, Scalar) else constant(other, self.dtype)

    def apply(self, op: str, *others: Operand) -> Scalar:
        return scalar_op(op, self.dtype, self, *map(self.like, others))

    def compare(self, direction: str, other: Operand) -> Scalar:
        return scalar_op("compare", dtypes.pred, self, self.like(other), direction=direction)

    def to(self, dtype: DType) -> Scalar:
        return self if dtype is self.dtype else scalar_op("convert", dtype, self)

    def view(self, dtype: DType) -> Scalar:
        """The same bits, as another dtype."""
        return self if dtype is self.dtype else scalar_op("bitcast-convert", dtype, self)

    def clamped(self, highest: Size) -> Size:
        """This integer as an index from 0 to `highest`."""
        if self.node.op == "constant":
            return sizes.minimum(max(int(self.node.attributes["value"]), 0), highest)
        return 0 if highest == 0 else Clamped(self.node, highest).size

    def _operate(self, name: str, /, *operands: Operand) -> Scalar:
        # Lowering spends much of its time here, so this makes the node itself.
        dtype = self.node.dtype
        nodes = tuple([(x if isinstance(x, Scalar) else constant(x, dtype)).node for x in operands])
        if name in COMPARISON_DIRECTIONS:
            return Scalar(Node("compare", nodes, {"direction": COMPARISON_DIRECTIONS[name]}, TensorType(dtypes.pred)))
        return Scalar(Node(primitive_for(name, dtype), nodes, {}, TensorType(dtype)))

    def equals(self, other: Operand) -> Scalar:
        return self.compare("EQ", other)

    def is_nan(self) -> Scalar:
        return self.compare("NE", self)


def scalar_op(op: str, dtype: DType, /, *operands: Scalar, **attributes: Any) -> Scalar:
    """A primitive on scalars. Its type rule is not consulted, so the caller gives the result's dtype."""
    return Scalar(Node(op, tuple(operand.node for operand in operands), attributes, TensorType(dtype)))


def constant(value: Any, dtype: DType) -> Scalar:
    """A scalar constant. An integer that does not fit the dtype wraps."""
    if isinstance(value, int) and dtype.kind in Kind.INTEGER:
        value = (value - dtype.range[0]) % 2**dtype.bits + dtype.range[0]
    return scalar_op("constant", dtype, value=np.array(value, dtype.numpy))


def instruction(name: str, *operands: Scalar, to: DType | None = None) -> Scalar:
    """An LLVM instruction, an `llvm.` intrinsic or a `libm.` function: what every op comes down to.

    Its dtype is that of the last operand, unless `to` gives another.
    """
    return scalar_op("instruction", to or operands[-1].dtype, *operands, name=name)


def select(condition: Scalar, chosen: Operand, otherwise: Operand) -> Scalar:
    """`chosen if condition else otherwise`. At least one of the two is a `Scalar`."""
    model = chosen if isinstance(chosen, Scalar) else otherwise
    assert isinstance(model, Scalar)
    return scalar_op("select", model.dtype, condition, model.like(chosen), model.like(otherwise))


def multiply_add(a: Scalar, b: Operand, c: Operand) -> Scalar:
    return a.apply("multiply-add", b, c)


def index_scalar(index: Size) -> Scalar:
    """An index as a number, of 32 bits where they suffice, since that halves the work in vectors."""
    dtype = dtypes.s32 if max(map(abs, sizes.interval(index))) < 2**31 else dtypes.s64
    return constant(index, dtype) if isinstance(index, int) else Scalar(index_value(index, dtype))


# A condition is None where it is known to hold, so that no mask is made for it.


def at_most(low: Size, high: Size) -> Scalar | None:
    return None if sizes.at_most(low, high) else index_scalar(high - low) >= 0


def is_zero(index: Size) -> Scalar | None:
    return None if index == 0 else index_scalar(index).equals(0)


def all_of(*conditions: Scalar | None) -> Scalar | None:
    open_conditions = [condition for condition in conditions if condition]
    return reduce(Scalar.__and__, open_conditions) if open_conditions else None


def where(condition: Scalar | None, chosen: Scalar, otherwise: Scalar) -> Scalar:
    return select(condition, chosen, otherwise) if condition else chosen
