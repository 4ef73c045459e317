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
    """How far one tensor is from its expected value, with a complaint if that is too far."""

    error: float
    """The largest error, as a share of the largest finite magnitude that was expected."""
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
        verb = "is" if self.not_finite == 1 else "are"
        return f"{self.not_finite} of {counted(self.values, 'value')} {verb} not finite"


def coverage_of(result: Any) -> Coverage:
    """Count the values of a result. As in `compare`, each part of a complex number is one, and so is a constructor."""
    values = len(_constructors(result))
    not_finite = 0
    for array in arrays_in(result):
        parts = (array.real, array.imag) if array.dtype.kind == "c" else (array,)
        for part in parts:
            values += part.size
            if dtypes.FROM_NUMPY[part.dtype].is_float:
                with np.errstate(invalid="ignore"):
                    not_finite += int(np.count_nonzero(~np.isfinite(part)))
    return Coverage(values, not_finite)


def bound_for(module: Module) -> float:
    """The relative error that a module's results may have, which its narrowest float decides."""
    nodes = (node for function in module.callees_first([module.entry_name]) for node in function.nodes)
    tensors = (tensor for node in nodes for tensor in tensors_in(node.type))
    return max((_bound_for_dtype(tensor.dtype) for tensor in tensors), default=_BOUND)


def _bound_for_dtype(dtype: DType) -> float:
    """The relative error allowed in one dtype. Below 16 bits, that is one unit in the last place."""
    if dtype.is_float and dtype.bits < 16:
        return float(2.0 ** -ml_dtypes.finfo(dtype.numpy).nmant)
    return _NARROW_BOUNDS.get(dtype, _BOUND)


def compare_all(actual: Any, expected: Any, bound: float) -> list[Comparison]:
    """Compare the results of two runs, tensor by tensor."""
    if _constructors(actual) != _constructors(expected):
        return [Comparison(np.inf, "the results are built of other constructors")]
    return [compare(*pair, bound) for pair in zip(arrays_in(actual), arrays_in(expected), strict=True)]


def complaint_of(actual: Any, expected: Any, bound: float) -> str | None:
    """The complaint about the first output that differs by more than the bound, if any does."""
    for number, comparison in enumerate(compare_all(actual, expected, bound)):
        if comparison.complaint:
            return f"output {number} differs: {comparison.complaint}"
    return None


def is_identical(a: Any, b: Any) -> bool:
    """Whether two results have the same bits. All NaNs count as one, but the two zeros do not."""
    return _constructors(a) == _constructors(b) and all(map(_has_same_bits, arrays_in(a), arrays_in(b)))


def _has_same_bits(a: Array, b: Array) -> bool:
    if a.dtype != b.dtype or a.shape != b.shape:
        return False
    if a.tobytes() == b.tobytes():
        return True
    with np.errstate(invalid="ignore"):
        has_same_nans = np.array_equal(a != a, b != b)
        return bool(has_same_nans and a[a == a].tobytes() == b[b == b].tobytes())


def _constructors(value: Any) -> list[str]:
    return [part.constructor for part in everything_in(value) if isinstance(part, Data)]


def compare(actual: Array, expected: Array, bound: float) -> Comparison:
    """Compare two tensors. Integers, NaNs and infinities must match exactly, and other floats within the bound."""
    if expected.dtype.kind == "c":
        actual = np.stack([actual.real, actual.imag], -1)
        expected = np.stack([expected.real, expected.imag], -1)
    if not dtypes.FROM_NUMPY[expected.dtype].is_float:
        return _mismatch(actual != expected, "integers") or Comparison(0.0)

    with np.errstate(invalid="ignore", over="ignore"):
        actual, expected = actual.astype(np.float64), expected.astype(np.float64)
        if mismatch := _mismatch(np.isnan(actual) != np.isnan(expected), "NaNs"):
            return mismatch
        is_infinite = np.isinf(actual) | np.isinf(expected)
        if mismatch := _mismatch(is_infinite & (actual != expected), "infinities"):
            return mismatch
        finite = np.isfinite(expected)
        largest = float(np.abs(actual[finite] - expected[finite]).max(initial=0))
    if not largest:
        return Comparison(0.0)

    scale = float(np.abs(expected[finite]).max(initial=0))
    error = largest / scale if scale else np.inf
    if error > bound:
        return Comparison(error, f"its error of {error:.1e} exceeds {bound:.0e}".replace("0e+00", "0"))
    return Comparison(error)


def _mismatch(differs: Array, what: str) -> Comparison | None:
    if not differs.any():
        return None
    first = [int(i) for i in np.unravel_index(np.argmax(differs), np.shape(differs))]
    count = np.count_nonzero(differs)
    return Comparison(np.inf, f"its {what} differ at {count} of {differs.size} places, first at {first}")


def bound_of(compilation: Compilation) -> float:
    """The bound for the program that is being compiled, by the dtypes that it has before any optimisation."""
    if is_foreign(compilation.input):
        return bound_for(check(compilation.input))
    return bound_for(compilation.stage("legal"))


def interpret(module: Module, arguments: Sequence[Any]) -> Any:
    """The results of a module as it was written, which all else is compared with."""
    return compile(module, "interpreter")(*arguments)
