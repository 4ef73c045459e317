"""Linear algebra: matrix products, Einstein sums and determinants."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from tensorglass.ir.errors import Error, counted
from tensorglass.ir.sizes import Size
from tensorglass.tracing.library import control_flow, indexing, reductions
from tensorglass.tracing.library.maths import wide_float
from tensorglass.tracing.tracer import Traced, select


def matmul(a: Traced, b: Traced) -> Traced:
    """`a @ b` as one `dot`, with NumPy's rules for vectors and for leading axes."""
    if a.dtype is not b.dtype:
        raise Error("their dtypes differ; astype converts")
    if not (a.rank and b.rank):
        raise Error("a scalar has no axis to sum over")
    batching: dict[str, Any] = {}
    if a.rank > 1 and b.rank > 2:
        batch_shape = a.tracer.assume.common_shape(a.shape[:-2], b.shape[:-2])
        a = a.stretch(batch_shape + a.shape[-2:])
        b = b.stretch(batch_shape + b.shape[-2:])
        batch_axes = tuple(range(len(batch_shape)))
        batching = {"lhs_batch_dims": batch_axes, "rhs_batch_dims": batch_axes}
    summed_axis_of_b = max(b.rank - 2, 0)
    return a.primitive(
        "dot", b, lhs_contracting_dims=(a.rank - 1,), rhs_contracting_dims=(summed_axis_of_b,), **batching
    )


# Einstein sums


class _Labelled(NamedTuple):
    """A tensor with a label for each axis. The axes of an ellipsis have negative numbers, counted from its end."""

    tensor: Traced
    labels: Sequence[str]

    def axes(self, labels: Sequence[str]) -> tuple[int, ...]:
        return tuple(map(self.labels.index, labels))


def einsum(equation: str, operands: Sequence[Traced]) -> Traced:
    """NumPy's `einsum`. The operands are multiplied from the left, and an axis is summed once no later term has it."""
    terms, output = _parse(equation, [operand.widened() for operand in operands])
    extents = _extents(terms)
    product, *remaining = (_diagonal(_without_broadcast_axes(term, extents)) for term in terms)
    while remaining:
        term = remaining.pop(0)
        still_needed = set(output).union(*(later.labels for later in remaining))
        product = _contract(product, term, still_needed)
    product = _sum_all_but(product, set(output))
    return product.tensor.transpose(product.axes(output)).to(operands[0].dtype)


def _parse(equation: str, operands: Sequence[Traced]) -> tuple[list[_Labelled], list[str]]:
    """The labelled operands, and the labels of the result."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    texts = left.split(",")
    if len(texts) != len(operands):
        raise Error(f"{equation} has {counted(len(texts), 'term')}")
    terms = []
    for text, operand in zip(texts, operands, strict=True):
        labels = _labels(text, ellipsis_rank=operand.rank - len(text) + len("..."))
        if len(labels) != operand.rank:
            raise Error(f"the term {text} does not fit {operand.node.type}")
        terms.append(_Labelled(operand, labels))

    counts = Counter(label for term in terms for label in term.labels)
    used_once = sorted(label for label, count in counts.items() if count == 1 and label.isalpha())
    output_text = right if arrow else "..." + "".join(used_once)
    output = _labels(output_text, ellipsis_rank=sum(not label.isalpha() for label in counts))
    if len(set(output)) < len(output) or not set(output) <= set(counts):
        raise Error(f"the result {right} must have each letter once, and only those of the terms")
    return terms, output


def _labels(text: str, ellipsis_rank: int) -> list[str]:
    match = re.fullmatch(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)", text)
    if not match:
        raise Error(f"{text} is not letters with at most one ellipsis")
    before, ellipsis, after = match.groups()
    unnamed = range(-ellipsis_rank, 0) if ellipsis else ()
    return [*before, *map(str, unnamed), *after]


def _extents(terms: Sequence[_Labelled]) -> dict[str, Size]:
    extents: dict[str, Size] = {}
    for tensor, labels in terms:
        for label, extent in zip(labels, tensor.shape, strict=True):
            (extents[label],) = tensor.tracer.assume.common_shape((extents.get(label, 1),), (extent,))
    return extents


def _without_broadcast_axes(term: _Labelled, extents: dict[str, Size]) -> _Labelled:
    """Drop each axis of size 1 that would be broadcast, which is the same as no axis."""
    equal = term.tensor.tracer.assume.equal
    pairs = zip(term.labels, term.tensor.shape, strict=True)
    labels = [label for label, extent in pairs if equal(extent, extents[label], guess=extent != 1)]
    if any(labels.count(label) < term.labels.count(label) for label in labels):
        raise Error("the axes of a diagonal must be equally long")
    return _Labelled(term.tensor.reshape(extents[label] for label in labels), labels)


def _diagonal(term: _Labelled) -> _Labelled:
    """Take the diagonal of the axes that share a label, so that each label is left once."""
    tensor, labels = term
    repeated = [label for label, count in Counter(labels).items() if count > 1]
    for label in repeated:
        axes = [axis for axis, other in enumerate(labels) if other == label]
        positions = tensor.tracer.iota([tensor.shape[axes[0]]])
        tensor = indexing.gather(tensor, axes, [positions] * len(axes))
        labels = [label, *(other for other in labels if other != label)]
    return _Labelled(tensor, labels)


def _sum_all_but(term: _Labelled, wanted: set[str]) -> _Labelled:
    summed = term.axes([label for label in term.labels if label not in wanted])
    return _Labelled(term.tensor.sum(summed), [label for label in term.labels if label in wanted])


def _contract(a: _Labelled, b: _Labelled, wanted: set[str]) -> _Labelled:
    a, b = _sum_all_but(a, wanted | set(b.labels)), _sum_all_but(b, wanted | set(a.labels))
    shared = [label for label in a.labels if label in b.labels]
    batch = [label for label in shared if label in wanted]
    summed = [label for label in shared if label not in wanted]
    free = [label for label in (*a.labels, *b.labels) if label not in shared]
    product = a.tensor.primitive(
        "dot",
        b.tensor,
        lhs_batch_dims=a.axes(batch),
        lhs_contracting_dims=a.axes(summed),
        rhs_batch_dims=b.axes(batch),
        rhs_contracting_dims=b.axes(summed),
    )
    return _Labelled(product, batch + free)


# Determinants


def determinant(x: Traced) -> Traced:
    """The determinant of each matrix, by Gaussian elimination with partial pivoting."""
    tracer = x.tracer
    if x.rank < 2 or not tracer.assume.equal(x.shape[-1], x.shape[-2], guess=True):
        raise Error("it needs square matrices")
    batch_shape = x.shape[:-2]
    columns = wide_float(x).move(-1, 0)
    is_free = tracer.constant(True).stretch(x.shape[:-1])
    product = tracer.full((*batch_shape, 1), 1, columns.dtype)
    if not tracer.assume.equal(x.shape[-1], 0):
        _, _, product = control_flow.repeat(tracer, x.shape[-1], [columns, is_free, product], _eliminate)
    return product.reshape(batch_shape).to(x.dtype)


def _eliminate(number: Traced, columns: Traced, is_free: Traced, product: Traced) -> list[Traced]:
    """Eliminate one column. A row that has been the pivot is marked as no longer free, rather than moved."""
    column = indexing.dynamic_index(columns, number)
    rows = column.tracer.iota(column.shape, column.rank - 1)
    chosen = reductions.checked_arg_extreme("maximum", select(is_free, abs(column), -1), -1, keep=True)
    pivot = select(rows.equals(chosen), column, 0).sum([-1], keep=True)
    pivot_row = select(rows.equals(chosen), columns, 0).sum([-1], keep=True)
    swaps = (is_free & (rows < chosen)).to(rows.dtype).sum([-1], keep=True)
    is_free &= rows.differs(chosen)
    multipliers = select(is_free & pivot.differs(0), column / pivot, 0)
    signed_pivot = select((swaps & 1).equals(0), pivot, -pivot)
    return [columns - multipliers * pivot_row, is_free, product * signed_pivot]
