"""Element types, under HLO's names."""

import math
from dataclasses import dataclass
from decimal import Decimal
from enum import Flag, auto
from typing import Any

import ml_dtypes
import numpy as np

Array = np.ndarray[Any, Any]


class Kind(Flag):
    """A family of dtypes, or a union of families. Test with `in`: `dtype.kind in Kind.INTEGER`."""

    PRED = auto()
    SIGNED = auto()
    UNSIGNED = auto()
    FLOAT = auto()
    COMPLEX = auto()
    OPAQUE = auto()

    INTEGER = SIGNED | UNSIGNED
    BITS = PRED | INTEGER
    INEXACT = FLOAT | COMPLEX
    NUMBER = INTEGER | INEXACT
    ORDERED = BITS | FLOAT
    DATA = PRED | NUMBER


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    """The type of a tensor's elements. Each is a singleton in `DTYPES`, so they compare by identity."""

    name: str
    """HLO's name for it, such as `f32`, `s8` or `pred`."""
    kind: Kind
    """Its family, which is never a union."""
    bits: int
    """The width of a value, which may be less than it takes in memory: see `bytes`."""
    numpy: np.dtype[Any]
    """The dtype of arrays that hold it. Those that NumPy lacks come from ml_dtypes."""

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return _named, (self.name,)

    @property
    def bytes(self) -> int:
        """The size of one element in memory, where types narrower than a byte are not packed."""
        return self.numpy.itemsize

    @property
    def is_float(self) -> bool:
        return self.kind is Kind.FLOAT

    @property
    def is_narrow_float(self) -> bool:
        """Whether it is a float of under 32 bits. Arithmetic on those is done in f32 and then rounded."""
        return self.is_float and self.bits < 32

    @property
    def range(self) -> tuple[int, int]:
        """The least and the greatest value of an integer type or of pred."""
        if self.kind is Kind.SIGNED:
            half = 1 << (self.bits - 1)
            return -half, half - 1
        return 0, (1 << self.bits) - 1


def _all_dtypes() -> list[DType]:
    def scalar_type(name: str) -> np.dtype[Any]:
        return np.dtype(getattr(ml_dtypes, name, name))

    widths = (1, 2, 4, 8, 16, 32, 64)
    # Each begins with its width in bits.
    floats = ["4e2m1fn", "6e2m3fn", "6e3m2fn", "8e3m4", "8e4m3", "8e4m3b11fnuz", "8e4m3fn", "8e4m3fnuz"]
    floats += ["8e5m2", "8e5m2fnuz", "8e5m3fnu", "8e8m0fnu"]
    return [
        DType("pred", Kind.PRED, 1, np.dtype(bool)),
        *(DType(f"s{bits}", Kind.SIGNED, bits, scalar_type(f"int{bits}")) for bits in widths),
        *(DType(f"u{bits}", Kind.UNSIGNED, bits, scalar_type(f"uint{bits}")) for bits in widths),
        *(DType(f"f{n}", Kind.FLOAT, int(n[0]), scalar_type(f"float{n[0]}_{n[1:]}")) for n in floats),
        DType("bf16", Kind.FLOAT, 16, scalar_type("bfloat16")),
        *(DType(f"f{bits}", Kind.FLOAT, bits, scalar_type(f"float{bits}")) for bits in (16, 32, 64)),
        *(DType(f"c{bits}", Kind.COMPLEX, bits, scalar_type(f"complex{bits}")) for bits in (64, 128)),
        *(DType(name, Kind.OPAQUE, 0, np.dtype("V0")) for name in ("token", "opaque")),
    ]


DTYPES = {dtype.name: dtype for dtype in _all_dtypes()}
FROM_NUMPY = {dtype.numpy: dtype for dtype in DTYPES.values() if dtype.kind in Kind.DATA}

pred = DTYPES["pred"]
s8, s16, s32, s64 = DTYPES["s8"], DTYPES["s16"], DTYPES["s32"], DTYPES["s64"]
u8, u32 = DTYPES["u8"], DTYPES["u32"]
f16, bf16, f32, f64 = DTYPES["f16"], DTYPES["bf16"], DTYPES["f32"], DTYPES["f64"]
c64, c128, token = DTYPES["c64"], DTYPES["c128"], DTYPES["token"]


def _named(name: str) -> DType:
    return DTYPES[name]


def signed(bits: int) -> DType:
    """The signed integer type of a width."""
    return DTYPES[f"s{bits}"]


def unsigned(bits: int) -> DType:
    """The unsigned integer type of a width."""
    return DTYPES[f"u{bits}"]


def real_part(dtype: DType) -> DType:
    """The dtype of each part of a complex dtype. Any other dtype is returned as it is."""
    return {c64: f32, c128: f64}.get(dtype, dtype)


def complex_of(dtype: DType) -> DType:
    """The narrowest complex dtype whose parts can hold a float dtype."""
    return c128 if dtype is f64 else c64


def f64_rounded_to_odd(exact: int | Decimal) -> float:
    """A finite number as an f64, rounded to odd: if it is inexact, to the neighbour whose last bit is set.

    This avoids double rounding. Rounding the result to a narrower float gives what rounding `exact` directly would.
    """
    nearest = float(exact)
    is_odd = np.float64(nearest).view(np.uint64) & 1
    if is_odd or Decimal(nearest) == exact:
        return nearest
    return math.nextafter(nearest, math.inf if exact > Decimal(nearest) else -math.inf)
