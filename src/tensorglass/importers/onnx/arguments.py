"""Reading and checking the kinds of argument that many ONNX ops share."""

from collections.abc import Sequence
from typing import TypeGuard, TypeVar

from tensorglass.importers.onnx.tensors import STRING, dtype_of
from tensorglass.ir import dtypes
from tensorglass.ir.dtypes import DType
from tensorglass.ir.errors import Error
from tensorglass.ir.sizes import Shape, Size
from tensorglass.tracing.library.movement import need_shape
from tensorglass.tracing.tracer import Traced, Tracer

Integers = Traced | Sequence[int]
"""A list of integers: an input, or the attribute that it was in earlier versions of the op."""
Given = TypeVar("Given", bound=Integers)


def is_given(value: Given | None) -> TypeGuard[Given]:
    """Whether an optional input or list is there and has elements, for the ops that take an empty one as absent."""
    if isinstance(value, Traced):
        return not value.tracer.assume.equal(value.size, 0)
    return bool(value)


def sizes_of(value: Integers) -> tuple[Size, ...]:
    """The elements of a list as sizes, which may be symbolic."""
    return value.sizes() if isinstance(value, Traced) else tuple(value)


def integers_of(value: Integers) -> tuple[int, ...]:
    """The elements of a list as plain integers, for which the program is specialised."""
    return value.integers() if isinstance(value, Traced) else tuple(value)


def shape_in(value: Integers, tracer: Tracer) -> Shape:
    """The shape that a list holds. A negative size is refused."""
    shape = sizes_of(value)
    if not all(tracer.assume.at_most(0, extent) for extent in shape):
        raise Error(f"{list(shape)} has a negative size")
    return shape


def scalar(x: Traced, name: str) -> Traced:
    """The only element of an input of any rank."""
    if not x.tracer.assume.equal(x.size, 1, guess=True):
        raise Error(f"{name} must have one element")
    return x.reshape(())


def sequence_lengths(lengths: Traced, batch: Size, longest: Size) -> Traced:
    """The length of each sequence in a padded batch, as s64 and after a bounds check."""
    lengths = need_shape(lengths, [batch], "the lengths").to(dtypes.s64)
    in_range = (lengths >= 0) & (lengths <= longest)
    return lengths.tracer.require(lengths, in_range, f"the length of a sequence is not from 0 to {longest}")


def numeric_dtype(number: int) -> DType:
    """The dtype that an attribute names. Strings are refused."""
    dtype = dtype_of(number)
    if dtype is STRING:
        raise Error("strings are not supported")
    return dtype
