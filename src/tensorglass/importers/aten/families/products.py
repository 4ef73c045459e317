"""Matrix products and distances."""

import math
from string import ascii_lowercase
from typing import Any

from tensorglass.importers.aten.families.arithmetic import times
from tensorglass.importers.aten.promotion import Value
from tensorglass.importers.aten.registry import op
from tensorglass.tracing.library import indexing, linalg, maths
from tensorglass.tracing.tracer import Traced, select


@op("mm.default", "bmm.default", "mv", "dot")
def _product(a: Traced, b: Traced) -> Traced:
    return linalg.matmul(a.widened(), b.widened())


@op("addmm.default", "baddbmm.default", "addmv")
def _add_product(bias: Traced, a: Traced, b: Traced, *, beta: Value, alpha: Value) -> Traced:
    """`alpha * (a @ b) + beta * bias`. A bias that is scaled by 0 is not read, so it may hold NaN."""
    product = times(_product(a, b), alpha)
    return product if beta == 0 else product + times(bias.widened(), beta)


@op("mm.dtype", "bmm.dtype")
def _product_in_dtype(a: Traced, b: Traced, out_dtype: str) -> Traced:
    """A product with its own result dtype. The sums are in f32 already, and are rounded only to that dtype."""
    return _product(a, b)


@op("addmm.dtype", "baddbmm.dtype")
def _add_product_in_dtype(bias: Traced, a: Traced, b: Traced, out_dtype: str, *, beta: Value, alpha: Value) -> Traced:
    return _add_product(bias, a, b, beta=beta, alpha=alpha)


@op("addbmm")
def _add_products(bias: Traced, a: Traced, b: Traced, *, beta: Value, alpha: Value) -> Traced:
    """The sum of a batch of products, as one product whose contracted axis takes in the batch."""
    inner = a.shape[0] * a.shape[2]
    a = a.move(0, 1).reshape([a.shape[1], inner])
    b = b.reshape([inner, b.shape[2]])
    return _add_product(bias, a, b, beta=beta, alpha=alpha)


@op("_cdist_forward")
def _distances(a: Traced, b: Traced, power: float, mode: int | None = None) -> Traced:
    gaps = abs(a.widened().unsqueeze(-2) - b.widened().unsqueeze(-3))
    if power == math.inf:
        return gaps.reduce("maximum", [-1]).maximum(0)
    if power == 0:
        return gaps.differs(0).to(gaps.dtype).sum([-1])
    return maths.power(maths.power(gaps, float(power)).sum([-1]), 1 / power)


@op("_pdist_forward")
def _distances_of_pairs(x: Traced, power: float) -> Traced:
    """The distances between the rows of `x`: the part of their matrix above the diagonal, row by row."""
    tracer, count = x.tracer, x.shape[0]
    rows, columns = (tracer.iota([count, count], axis) for axis in (0, 1))
    pairs = count * (count - 1) // 2
    row_starts = rows * count - rows * (rows + 1) / 2
    places = select(rows < columns, row_starts + columns - rows - 1, pairs)  # the others are dropped
    distances = _distances(x, x, power)
    return indexing.scatter(tracer.full([pairs], 0, distances.dtype), [0], [places], distances)


@op("_trilinear")
def _trilinear(a: Traced, b: Traced, c: Traced, *axes: Any) -> Traced:
    """An einsum of three operands, given by the axes that each of them lacks and the axes that are summed."""
    *lacking, summed, _ = axes
    letters = ascii_lowercase[: a.rank + len(lacking[0])]

    def without(dropped: list[int]) -> str:
        return "".join(letter for axis, letter in enumerate(letters) if axis not in dropped)

    terms = ",".join(map(without, lacking))
    return linalg.einsum(f"{terms}->{without(summed)}", [a, b, c])
