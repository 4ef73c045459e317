"""The elements of constants as text. Every value, down to the payload of a NaN, keeps its bits."""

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


def from_words(words: Sequence[str], type: TensorType) -> Array:
    """A constant from its elements in row-major order. A complex number takes two words."""
    dtype, shape = type.dtype, static_shape(type)
    count = math.prod(shape) * (2 if dtype.kind is Kind.COMPLEX else 1)
    if len(words) != count:
        raise Error(f"a constant of type {type} needs {counted(count, 'number')}, but has {len(words)}")
    if dtype.kind in Kind.INEXACT:
        flat = _floats(words, dtypes.real_part(dtype)).view(dtype.numpy)
    else:
        flat = np.array([_integer(word, dtype) for word in words], dtype.numpy)
    flat.flags.writeable = False
    return flat.reshape(shape)


def static_shape(type: TensorType) -> list[int]:
    """A dynamic dimension counts as its bound."""
    extents = (atom.bound if isinstance(atom := as_atom(extent), Dynamic) else extent for extent in type.shape)
    shape = [extent for extent in extents if isinstance(extent, int) and extent >= 0]
    if len(shape) != type.rank or type.dtype.kind is Kind.OPAQUE:
        raise Error(f"a constant cannot have the type {type}")
    if type.rank > 64 or math.prod(filter(None, shape)) >= 2**56:
        raise Error(f"a constant of type {type} is too large")
    return shape


def _integer(word: str, dtype: DType) -> int:
    value = {"true": 1, "false": 0}.get(word, int(word) if re.fullmatch(r"[-+]?[0-9]{1,30}", word) else None)
    least, greatest = dtype.range
    if value is not None and (dtype is dtypes.pred or (dtype.name == "u64" and -(2**63) <= value < 0)):
        return bool(value) if dtype is dtypes.pred else value % 2**64  # as XLA reads them
    if value is None or not least <= value <= greatest:
        raise Error(f"{word} is not a value of {dtype}")
    return value


def _floats(words: Sequence[str], dtype: DType) -> Array:
    try:
        wide = np.array([float(word.partition("(")[0]) for word in words], np.float64)
    except ValueError as error:
        raise Error(f"{str(error).partition(': ')[2]} is not a value of {dtype}") from None
    for position in _near_ties(wide, dtype).tolist():  # digits that an f64 has no room for decide these
        wide[position] = dtypes.odd_double(Decimal(words[position].partition("(")[0]))
    with np.errstate(all="ignore"):
        values = wide.astype(dtype.numpy)
    for position in np.flatnonzero(np.isnan(wide)).tolist():
        if payload := words[position].partition("(")[2]:
            bits, mask = _bits(values), _mantissa_mask(dtype)
            if not 0 < int(payload[:-1], 16) <= mask:
                raise Error(f"{words[position]} is not a value of {dtype}")
            bits[position] = int(bits[position]) & ~mask | int(payload[:-1], 16)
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
    """The elements, nested in the given brackets."""
    items = _words(np.ascontiguousarray(value).reshape(-1))
    for axis in reversed(range(value.ndim)):
        length, groups = value.shape[axis], range(math.prod(value.shape[:axis]))
        items = [opening + ", ".join(items[g * length : (g + 1) * length]) + closing for g in groups]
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
        words = [str(element) for element in (flat if dtype.bits > 16 else flat.astype(np.float32))]
        read_back = np.array([float(word) for word in words], np.float64).astype(dtype.numpy)
    # The shortest digits of an f32 can go astray in a reader that goes by way of an f64, as XLA's does.
    for position in np.flatnonzero(_bits(read_back) != _bits(flat)):
        exact = float(wide[position])
        words[position] = _nan_text(exact, int(_bits(flat)[position]), dtype) if math.isnan(exact) else repr(exact)
    return words


def _nan_text(value: float, bits: int, dtype: DType) -> str:
    mask = _mantissa_mask(dtype)
    is_usual = bits & mask == int(_bits(_floats(["nan"], dtype))[0]) & mask
    return ("-nan" if math.copysign(1, value) < 0 else "nan") + ("" if is_usual else f"({bits & mask:#x})")
