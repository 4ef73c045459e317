"""The values that a rule is tried on, and whether its results keep the promise of its label."""

from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np

from tensorglass.interpreter.graphs import Interpreter
from tensorglass.ir import dtypes
from tensorglass.ir.attributes import map_parts
from tensorglass.ir.dtypes import Array, DType, Kind
from tensorglass.ir.modules import Module
from tensorglass.ir.nodes import Node
from tensorglass.ir.types import tensors_in
from tensorglass.ir.values import arrays_in
from tensorglass.matching.rules import Label
from tensorglass.matching.value_patterns import constant_data
from tensorglass.primitives import OPS
from tensorglass.primitives.elementwise.definition import computable
from tensorglass.primitives.op import Category

_NOISY_RUNS = 8


def special_values(dtype: DType, label: Label) -> list[Any]:
    """The values of a dtype on which rules tend to go wrong, as far as a rule of this label must handle them.

    Only an exact rule meets the ends of a float's range, since a sum that is reordered may overflow elsewhere.
    """
    if dtype.kind in Kind.BITS:
        least, greatest = dtype.range
        integers = [0, 1, -1, 2, -2, 3]
        if label is not Label.UNSAFE:
            integers += [least, least + 1, greatest - 1, greatest, dtype.bits]
        return [value for value in integers if least <= value <= greatest]
    floats = [1.0, -1.0, 0.5, 2.0, -2.5, 3.0]
    if label is not Label.UNSAFE:
        floats += [np.nan, np.inf, -np.inf, 0.0, -0.0]
    if label is Label.EXACT:
        info = ml_dtypes.finfo(dtype.numpy)
        floats += map(float, (info.max, info.min, info.smallest_normal, info.smallest_subnormal, info.eps))
    return floats


def draw_values(
    generator: np.random.Generator,
    dtype: DType,
    shape: Sequence[int],
    label: Label,
    share: float,
    boundaries: Sequence[float] = (),
) -> Array:
    """A random array, in which a `share` of the elements is special, or at or next to one of the `boundaries`."""
    if dtype.kind is Kind.COMPLEX:
        parts = draw_values(generator, dtypes.real_part(dtype), [*shape, 2], label, share, boundaries)
        return parts.view(dtype.numpy).reshape(shape)
    holder = computable(np.zeros((), dtype.numpy)).dtype
    ordinary = _ordinary_values(generator, dtype, shape, label)
    with np.errstate(all="ignore"):
        choices = special_values(dtype, label)
        if generator.random() < 0.5:
            choices += _around(boundaries, dtype)
        special = generator.choice(np.array(choices, holder), shape)
        is_special = generator.random(shape) < share
        return np.where(is_special, special, ordinary.astype(holder)).astype(dtype.numpy)


def _ordinary_values(generator: np.random.Generator, dtype: DType, shape: Sequence[int], label: Label) -> Array:
    """Random values, over a range that is itself random, and wider the stricter the label is."""
    if dtype.is_float:
        most_decades = 7 if label is Label.EXACT else 1
        decades = generator.choice([0, 0, 1, most_decades])
        return np.asarray(generator.standard_normal(shape) * 10.0 ** generator.uniform(-decades, decades, shape))
    least, greatest = dtype.range
    reach = 9 if label is Label.UNSAFE else int(generator.choice([9, 300, 2**62]))
    return np.asarray(generator.integers(max(least, -reach), min(greatest, reach), shape, endpoint=True))


def boundaries_of(*modules: Module) -> list[float]:
    """The first few constants and extents of some programs, where a rule is likely to be off by one."""
    nodes = [node for module in modules for node in module.entry.nodes]
    numbers = []
    for data in map(constant_data, nodes):
        if data is not None:
            numbers += computable(data).real.reshape(-1)[:4].tolist()
    tensors = (tensor for node in nodes for tensor in tensors_in(node.type))
    numbers += [extent for tensor in tensors for extent in tensor.shape if isinstance(extent, int)]
    return [number for number in dict.fromkeys(numbers) if abs(number) < 2.0**63][:8]


def _around(boundaries: Sequence[float], dtype: DType) -> list[float]:
    if dtype.is_float:
        floats = [boundary + step for boundary in boundaries for step in (0, -1, 1)]
        return [value for value in floats if value and abs(value) < 1e4]
    least, greatest = dtype.range
    integers = [int(boundary) + step for boundary in boundaries for step in (-1, 0, 1)]
    return [value for value in integers if least <= value <= greatest]


def plant_huge_value(generator: np.random.Generator, tensors: Sequence[Array]) -> None:
    """Overwrite one float with a value whose square overflows.

    Alone among ordinary values, it makes no reordered sum and no folded scale overflow.
    """
    floats = [tensor for tensor in tensors if dtypes.FROM_NUMPY[tensor.dtype].is_float and tensor.size]
    if floats:
        chosen = floats[generator.integers(len(floats))]
        huge = float(ml_dtypes.finfo(chosen.dtype).max) ** 0.6
        chosen.reshape(-1)[generator.integers(chosen.size)] = huge


def finiteness(expected: Any, actual: Any) -> tuple[bool, bool]:
    """Whether any expected value is finite, and whether any is finite in both results."""
    was, stays = np.isfinite(_reals(expected)), np.isfinite(_reals(actual))
    return bool(was.any()), bool((was & stays).any())


class _NoisyInterpreter(Interpreter):
    """An interpreter that gets each float wrong by a rounding or two, to show how far rounding can move a result."""

    def __init__(self, module: Module) -> None:
        super().__init__(module)
        self._generator = np.random.default_rng(0)

    def disturbed(self, value: Array) -> Array:
        if dtypes.FROM_NUMPY[value.dtype].kind not in Kind.INEXACT:
            return value
        noise = self._generator.uniform(-2, 2, value.shape) * float(ml_dtypes.finfo(value.dtype).eps)
        with np.errstate(all="ignore"):
            return np.asarray(computable(value) * (1 + noise)).astype(value.dtype)

    def evaluate(self, node: Node, *operands: Any) -> Any:
        may_round = any(tensor.dtype.kind in Kind.INEXACT for tensor in tensors_in(node.type))
        if not may_round or OPS[node.op].category in (Category.STRUCTURE, Category.VIEW):
            return super().evaluate(node, *operands)
        return map_parts(super().evaluate(node, *map_parts(operands, self.disturbed)), self.disturbed)


def _reals(result: Any) -> Array:
    """All numbers of a result in one vector, of a dtype that holds each exactly. A complex number gives two."""
    parts = [np.zeros(0, np.longdouble)]
    for array in map(computable, arrays_in(result)):
        if array.dtype.kind == "c":
            array = np.stack([array.real, array.imag], -1)
        parts.append(array.reshape(-1).astype(np.longdouble))
    return np.concatenate(parts)


def broken_promise(label: Label, module: Module, arguments: Sequence[Any], expected: Any, actual: Any) -> str | None:
    """How a rewritten program's result breaks the promise of a label, if it does.

    `module` is the original, which gave `expected`. The rounding that is allowed is measured on it, by
    running it a few times with noise, so that an ill-conditioned program is allowed more.
    """
    with np.errstate(all="ignore"):
        before, after = _reals(expected), _reals(actual)
        is_finite = np.isfinite(before) & np.isfinite(after)
        if label is not Label.UNSAFE:
            if (np.isnan(before) != np.isnan(after)).any():
                return "it changes where there is NaN"
            if (~is_finite & ~np.isnan(before) & (before != after)).any():
                return "it changes where there is infinity"
            if ((before == 0) & (after == 0) & (np.signbit(before) != np.signbit(after))).any():
                return "it changes the sign of a zero"
        if (before == after)[is_finite].all():
            return None
        if label is Label.EXACT:
            return "it changes a value"

        noisy = _NoisyInterpreter(module)
        runs = [_reals(noisy.call(noisy.module.entry, *arguments)) for _ in range(_NOISY_RUNS)]
        allowed = 4 * np.abs(np.array(runs) - before).max(0)
        if (np.abs(before - after) > allowed)[is_finite].any():
            return "it changes a value by more than rounding can"
        return None
