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
    """Only an exact rule meets the ends of the range, since a sum that is reordered may overflow elsewhere."""
    if dtype.kind in Kind.BITS:
        least, greatest = dtype.range
        ends = [least, least + 1, greatest - 1, greatest, dtype.bits] * (label is not Label.UNSAFE)
        return [x for x in [0, 1, -1, 2, -2, 3, *ends] if least <= x <= greatest]
    info = ml_dtypes.finfo(dtype.numpy)
    extremes = [float(x) for x in (info.max, info.min, info.smallest_normal, info.smallest_subnormal, info.eps)]
    unusual = [np.nan, np.inf, -np.inf, 0.0, -0.0]
    return [1.0, -1.0, 0.5, 2.0, -2.5, 3.0] + unusual * (label is not Label.UNSAFE) + extremes * (label is Label.EXACT)


def drawn(
    generator: np.random.Generator,
    dtype: DType,
    shape: Sequence[int],
    label: Label,
    share: float,
    edges: Sequence[float] = (),
) -> Array:
    """`share` is how much of it is special, or else at one of the `edges` or next to it."""
    if dtype.kind is Kind.COMPLEX:
        parts = drawn(generator, dtypes.real_part(dtype), [*shape, 2], label, share, edges)
        return parts.view(dtype.numpy).reshape(shape)
    holder = computable(np.zeros((), dtype.numpy)).dtype
    ordinary: Any
    if dtype.is_float:
        decades = generator.choice([0, 0, 1, 1 + 6 * (label is Label.EXACT)])
        ordinary = generator.standard_normal(shape) * 10.0 ** generator.uniform(-decades, decades, shape)
    else:
        reach = 9 if label is Label.UNSAFE else int(generator.choice([9, 300, 2**62]))
        ordinary = generator.integers(max(dtype.range[0], -reach), min(dtype.range[1], reach), shape, endpoint=True)
    with np.errstate(all="ignore"):
        choices = special_values(dtype, label) + (_around(edges, dtype) if generator.random() < 0.5 else [])
        special = generator.choice(np.array(choices, holder), shape)
        return np.where(generator.random(shape) < share, special, np.asarray(ordinary).astype(holder)).astype(
            dtype.numpy
        )


def edges_of(*modules: Module) -> list[float]:
    """Where a rule is likely to be off by one: at its constants and its sizes."""
    nodes = [node for module in modules for node in module.entry.nodes]
    data = (computable(x).real.reshape(-1)[:4] for node in nodes if (x := constant_data(node)) is not None)
    extents = (extent for node in nodes for x in tensors_in(node.type) for extent in x.shape if isinstance(extent, int))
    numbers = [*(number for values in data for number in values.tolist()), *extents]
    return [number for number in dict.fromkeys(numbers) if abs(number) < 2.0**63][:8]


def _around(edges: Sequence[float], dtype: DType) -> list[float]:
    if dtype.is_float:
        return [x for edge in edges for x in (edge, edge - 1, edge + 1) if x and abs(x) < 1e4]
    return [x for edge in edges for x in range(int(edge) - 1, int(edge) + 2) if dtype.range[0] <= x <= dtype.range[1]]


def plant_a_giant(generator: np.random.Generator, tensors: Sequence[Array]) -> None:
    """One value whose square overflows. Alone among ordinary ones, no order of a sum and no folded scale notices it."""
    if floats := [x for x in tensors if dtypes.FROM_NUMPY[x.dtype].is_float and x.size]:
        chosen = floats[generator.integers(len(floats))]
        chosen.reshape(-1)[generator.integers(chosen.size)] = float(ml_dtypes.finfo(chosen.dtype).max) ** 0.6


def finiteness(expected: Any, actual: Any) -> tuple[bool, bool]:
    """Whether anything that is expected is finite, and whether anything is in both."""
    was, stays = np.isfinite(_reals(expected)), np.isfinite(_reals(actual))
    return bool(was.any()), bool((was & stays).any())


class _Noisy(Interpreter):
    """It gets each float wrong by a rounding or two, which shows how much rounding can do to a result."""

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
    flat = [computable(x).reshape(-1) for x in arrays_in(result)]
    parts = [np.stack([x.real, x.imag], -1).reshape(-1) if x.dtype.kind == "c" else x for x in flat]
    return np.concatenate([np.zeros(0, np.longdouble), *(x.astype(np.longdouble) for x in parts)])


def broken_promise(label: Label, module: Module, arguments: Sequence[Any], expected: Any, actual: Any) -> str | None:
    """`module` is the program that gave what is expected."""
    with np.errstate(all="ignore"):
        a, b = _reals(expected), _reals(actual)
        is_finite = np.isfinite(a) & np.isfinite(b)
        if label is not Label.UNSAFE:
            if (np.isnan(a) != np.isnan(b)).any():
                return "it changes where there is NaN"
            if (~is_finite & ~np.isnan(a) & (a != b)).any():
                return "it changes where there is infinity"
            if ((a == 0) & (b == 0) & (np.signbit(a) != np.signbit(b))).any():
                return "it changes the sign of a zero"
        if (a == b)[is_finite].all():
            return None
        if label is Label.EXACT:
            return "it changes a value"
        noisy = _Noisy(module)
        runs = [_reals(noisy.call(noisy.module.entry, *arguments)) for _ in range(_NOISY_RUNS)]
        allowed = 4 * np.abs(np.array(runs) - a).max(0)
        return "it changes a value by more than rounding can" if (np.abs(a - b) > allowed)[is_finite].any() else None
