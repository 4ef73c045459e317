"""Comparing results with those of the interpreter."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from tensorglass.compiler import Compilation
from tensorglass.importers.dialects import is_foreign
from tensorglass.infer.check import check
from tensorglass.ir import dtypes
from tensorglass.ir.dtypes import Array, DType
from tensorglass.ir.errors import counted
from tensorglass.ir.modules import Module
from tensorglass.ir.types import tensors_in
from tensorglass.ir.values import Data, arrays_in, everything_in
from tensorglass.runtime.programs import compile

_BOUND = 1e-3
_NARROW_BOUNDS = {dtypes.f16: 1e-2, dtypes.bf16: 5e-2}


@dataclass(frozen=True)
class Comparison:
    error: float
    """The largest, as a share of the largest finite magnitude that was expected."""
    complaint: str | None = None


@dataclass(frozen=True)
class Coverage:
    """How many values a result has, and how many are NaN or infinite, on which no error can be measured."""

    values: int
    not_finite: int

    @property
    def is_vacuous(self) -> bool:
        """Whether agreeing with this result would show nothing."""
        return self.not_finite == self.values

    def __str__(self) -> str:
        if not self.values:
            return "there are no values"
        return (
            f"{self.not_finite} of {counted(self.values, 'value')} {'is' if self.not_finite == 1 else 'are'} not finite"
        )


def coverage_of(result: Any) -> Coverage:
    """Count the values of a result. As in `compare`, each part of a complex number is one, and so is a constructor."""
    values, not_finite = len(_constructors(result)), 0
    for array in arrays_in(result):
        for part in (array.real, array.imag) if array.dtype.kind == "c" else (array,):
            values += part.size
            if dtypes.FROM_NUMPY[part.dtype].is_float:
                with np.errstate(invalid="ignore"):
                    not_finite += int(np.count_nonzero(~np.isfinite(part)))
    return Coverage(values, not_finite)


def bound_for(module: Module) -> float:
    """A result is only as accurate as the narrowest float that it may have passed through."""
    nodes = (node for function in module.callees_first([module.entry_name]) for node in function.nodes)
    return max((_bound_of(x.dtype) for node in nodes for x in tensors_in(node.type)), default=_BOUND)


def _bound_of(dtype: DType) -> float:
    """Below 16 bits, one step of the format."""
    if dtype.is_float and dtype.bits < 16:
        return float(2.0 ** -ml_dtypes.finfo(dtype.numpy).nmant)
    return _NARROW_BOUNDS.get(dtype, _BOUND)


def compare_all(actual: Any, expected: Any, bound: float) -> list[Comparison]:
    """For each tensor in the results of two runs."""
    if _constructors(actual) != _constructors(expected):
        return [Comparison(np.inf, "the results are built of other constructors")]
    return [compare(*pair, bound) for pair in zip(arrays_in(actual), arrays_in(expected), strict=True)]


def complaint_of(actual: Any, expected: Any, bound: float) -> str | None:
    """About the first output that has one."""
    each = enumerate(compare_all(actual, expected, bound))
    return next((f"output {number} differs: {x.complaint}" for number, x in each if x.complaint), None)


def is_identical(a: Any, b: Any) -> bool:
    """All NaNs count as one, but the two zeros do not."""

    def alike(x: Array, y: Array) -> bool:
        if (x.dtype, x.shape) != (y.dtype, y.shape) or x.tobytes() == y.tobytes():
            return (x.dtype, x.shape) == (y.dtype, y.shape)
        with np.errstate(invalid="ignore"):
            return bool(np.array_equal(x != x, y != y) and x[x == x].tobytes() == y[y == y].tobytes())

    return _constructors(a) == _constructors(b) and all(map(alike, arrays_in(a), arrays_in(b)))


def _constructors(value: Any) -> list[str]:
    return [part.constructor for part in everything_in(value) if isinstance(part, Data)]


def compare(actual: Array, expected: Array, bound: float) -> Comparison:
    if expected.dtype.kind == "c":
        actual, expected = (np.stack([x.real, x.imag], -1) for x in (actual, expected))
    if not dtypes.FROM_NUMPY[expected.dtype].is_float:
        return _mismatch(actual != expected, "integers") or Comparison(0.0)
    with np.errstate(invalid="ignore", over="ignore"):
        actual, expected = actual.astype(np.float64), expected.astype(np.float64)
        finite = np.isfinite(expected)
        special = _mismatch(np.isnan(actual) != np.isnan(expected), "NaNs") or _mismatch(
            (np.isinf(actual) | np.isinf(expected)) & (actual != expected), "infinities"
        )
        largest = float(np.abs(actual[finite] - expected[finite]).max(initial=0))
    scale = float(np.abs(expected[finite]).max(initial=0))
    error = largest / scale if scale else np.inf if largest else 0.0
    return special or Comparison(
        error, f"its error of {error:.1e} exceeds {bound:.0e}".replace("0e+00", "0") if error > bound else None
    )


def _mismatch(differs: Array, what: str) -> Comparison | None:
    if not differs.any():
        return None
    first = [int(i) for i in np.unravel_index(np.argmax(differs), np.shape(differs))]
    return Comparison(
        np.inf, f"its {what} differ at {np.count_nonzero(differs)} of {differs.size} places, first at {first}"
    )


def bound_of(compilation: Compilation) -> float:
    """The bound for the program that is being compiled, by the dtypes that it has before any optimisation."""
    return bound_for(check(compilation.input) if is_foreign(compilation.input) else compilation.stage("legal"))


def interpret(module: Module, arguments: Sequence[Any]) -> Any:
    """The results of a module as it was written, which all else is compared with."""
    return compile(module, "interpreter")(*arguments)
