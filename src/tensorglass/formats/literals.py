"""Parsing and printing the elements of constants. Every value, down to a NaN's payload, keeps its bits."""

import math
import re
from collections.abc import Sequence
from decimal import Decimal

import ml_dtypes
import numpy as np

from tensorglass.ir import dtypes
from tensorglass.ir.dtypes import Array, DType, Kind
from tensorglass.ir.errors import Error, counted
from tensorglass.ir.sizes import Dynamic, as_atom
from tensorglass.ir.types import TensorType

ELEMENT = re.compile(r"-?nan\(0x[0-9a-fA-F]+\)|[-+]?\.?\w[\w.]*(?:(?<=[eE])[-+][0-9]+)?")
"""The token of one element: a number, `true`, `false`, or a NaN with its payload."""
_INTEGER = re.compile(r"[-+]?[0-9]{1,30}")
_BOOLEANS = {"true": 1, "false": 0}


def from_words(words: Sequence[str], type: TensorType) -> Array:
    """A constant from its elements in row-major order. A complex number takes two words."""
    dtype = type.dtype
    shape = static_shape(type)
    count = math.prod(shape)
    if dtype.kind is Kind.COMPLEX:
        count *= 2
    if len(words) != count:
        raise Error(f"a constant of type {type} needs {counted(count, 'number')}, but has {len(words)}")
    if dtype.kind in Kind.INEXACT:
        flat = _floats(words, dtypes.real_part(dtype)).view(dtype.numpy)
    else:
        flat = np.array([_integer(word, dtype) for word in words], dtype.numpy)
    flat.flags.writeable = False
    return flat.reshape(shape)


def static_shape(type: TensorType) -> list[int]:
    """The shape of the array that holds a constant of this type. A dynamic dimension counts as its bound."""
    shape = []
    for extent in type.shape:
        atom = as_atom(extent)
        bound = atom.bound if isinstance(atom, Dynamic) else extent
        if isinstance(bound, int) and bound >= 0:
            shape.append(bound)
    if len(shape) != type.rank or type.dtype.kind is Kind.OPAQUE:
        raise Error(f"a constant cannot have the type {type}")
    if type.rank > 64 or math.prod(filter(None, shape)) >= 2**56:
        raise Error(f"a constant of type {type} is too large")
    return shape


def _integer(word: str, dtype: DType) -> int:
    value = int(word) if _INTEGER.fullmatch(word) else _BOOLEANS.get(word)
    if value is not None:
        # As in XLA, any integer is a pred, and a negative u64 wraps around.
        if dtype is dtypes.pred:
            return bool(value)
        if dtype.name == "u64" and -(2**63) <= value < 0:
            return value % 2**64
        least, greatest = dtype.range
        if least <= value <= greatest:
            return value
    raise Error(f"{word} is not a value of {dtype}")


def _floats(words: Sequence[str], dtype: DType) -> Array:
    """Parse decimal numbers, each correctly rounded to the dtype."""
    try:
        wide = np.array([float(word.partition("(")[0]) for word in words], np.float64)
    except ValueError as error:
        quoted_word = str(error).partition(": ")[2]
        raise Error(f"{quoted_word} is not a value of {dtype}") from None
    # Rounding by way of an f64 rounds twice, which can be wrong near a tie. Rounding to odd first cannot.
    for position in _near_ties(wide, dtype).tolist():
        wide[position] = dtypes.f64_rounded_to_odd(Decimal(words[position].partition("(")[0]))
    with np.errstate(all="ignore"):
        values = wide.astype(dtype.numpy)
    for position in np.flatnonzero(np.isnan(wide)).tolist():
        if digits := words[position].partition("(")[2].removesuffix(")"):
            payload = int(digits, 16)
            mask = _mantissa_mask(dtype)
            if not 0 < payload <= mask:
                raise Error(f"{words[position]} is not a value of {dtype}")
            bits = _bits(values)
            bits[position] = int(bits[position]) & ~mask | payload
    return values


def _near_ties(wide: Array, dtype: DType) -> Array:
    """The positions of the f64 values that lie halfway between two of a narrower dtype, or next to that."""
    if dtype is dtypes.f64:
        return np.zeros(0, np.intp)
    with np.errstate(all="ignore"):
        below, above = (np.nextafter(wide, end).astype(dtype.numpy) for end in (-np.inf, np.inf))
    return np.flatnonzero((_bits(below) != _bits(above)) & np.isfinite(wide) & (wide != 0))


def _bits(values: Array) -> Array:
    return values.view(f"u{values.itemsize}")


def _mantissa_mask(dtype: DType) -> int:
    return (1 << int(ml_dtypes.finfo(dtype.numpy).nmant)) - 1


def to_text(value: Array, opening: str, closing: str) -> str:
    """Print the elements of an array, nested in the given brackets."""
    items = _words(np.ascontiguousarray(value).reshape(-1))
    for axis in reversed(range(value.ndim)):
        length = value.shape[axis]
        row_count = math.prod(value.shape[:axis])
        rows = (items[row * length : (row + 1) * length] for row in range(row_count))
        items = [opening + ", ".join(row) + closing for row in rows]
    return items[0]


def _words(flat: Array) -> list[str]:
    dtype = dtypes.FROM_NUMPY[flat.dtype]
    if dtype.kind is Kind.COMPLEX:
        parts = _words(flat.view(dtypes.real_part(dtype).numpy))
        return [f"({real}, {imaginary})" for real, imaginary in zip(parts[::2], parts[1::2], strict=True)]
    if not dtype.is_float:
        return [str(element).lower() for element in flat.tolist()]
    with np.errstate(all="ignore"):
        wide = flat.astype(np.float64)
        at_least_f32 = flat if dtype.bits > 16 else flat.astype(np.float32)
        words = [str(element) for element in at_least_f32]
        read_back = np.array([float(word) for word in words], np.float64).astype(dtype.numpy)
    # The shortest digits of an f32 can go astray in a reader that goes by way of an f64, as XLA's does.
    for position in np.flatnonzero(_bits(read_back) != _bits(flat)):
        exact = float(wide[position])
        if math.isnan(exact):
            words[position] = _nan_text(exact, int(_bits(flat)[position]), dtype)
        else:
            words[position] = repr(exact)
    return words


def _nan_text(value: float, bits: int, dtype: DType) -> str:
    mask = _mantissa_mask(dtype)
    payload = bits & mask
    default_payload = int(_bits(_floats(["nan"], dtype))[0]) & mask
    word = "-nan" if math.copysign(1, value) < 0 else "nan"
    return word if payload == default_payload else f"{word}({payload:#x})"
