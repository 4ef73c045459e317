"""Literals: Python's numbers, which have no dtype until they meet a tensor."""

import numpy as np

from tensorglass.ir import dtypes
from tensorglass.ir.dtypes import DType, Kind
from tensorglass.ir.errors import Error
from tensorglass.ir.nodes import Node
from tensorglass.ir.types import TensorType, Type
from tensorglass.tracing import graph

Number = bool | int | float


def default_dtype(number: Number) -> DType:
    """The dtype of a literal that meets no tensor."""
    if isinstance(number, bool):
        return dtypes.pred
    return dtypes.s32 if isinstance(number, int) else dtypes.f32


def literal(number: Number, type: Type) -> Node:
    """A number as a constant of the type that it met. Only a float type may round it."""
    if not isinstance(type, TensorType) or type.shape or type.dtype.kind not in Kind.DATA:
        raise Error(f"the literal {number} is a scalar, so it cannot be {type}")
    dtype = type.dtype
    if dtype.kind in Kind.BITS:
        least, greatest = dtype.range
        if not (least <= number <= greatest and number == int(number)):
            raise Error(f"the literal {number} is not a value of {dtype}")
        return graph.constant(int(number), dtype)
    if isinstance(number, int) and dtypes.real_part(dtype) is not dtypes.f64:
        number = dtypes.f64_rounded_to_odd(int(number))  # it goes by way of f64, and must not be rounded twice
    with np.errstate(over="ignore"):
        return graph.constant(np.float64(number), dtype)
