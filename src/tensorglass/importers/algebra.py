"""Matrix products, Einstein sums and determinants."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from tensorglass.importers import control, folds, indexing
from tensorglass.importers.elementary import wide_float
from tensorglass.importers.traced import Traced, select
from tensorglass.ir.errors import Error, counted
from tensorglass.ir.sizes import Size


def matmul(a: Traced, b: Traced) -> Traced:
    """By NumPy's rule, as one `dot`."""
    if a.rank > 1 and b.rank > 2:
        batch = a.context.assume.common_shape(a.shape[:-2], b.shape[:-2])
        a, b = a.stretch(batch + a.shape[-2:]), b.stretch(batch + b.shape[-2:])
    return a.surface("matmul", b)


class _Term(NamedTuple):
    """A tensor with a label for each axis. The axes of an ellipsis have negative numbers, counted from its end."""

    tensor: Traced
    labels: Sequence[str]

    def axes(self, labels: Sequence[str]) -> tuple[int, ...]:
        return tuple(map(self.labels.index, labels))


def einsum(equation: str, operands: Sequence[Traced]) -> Traced:
    """The operands are multiplied from the left, and each axis is summed as soon as no later term has it."""
    terms, output = _parse(equation, [x.widened() for x in operands])
    extents = _extents(terms)
    product, *rest = (_diagonal(_without_repeating_axes(term, extents)) for term in terms)
    while rest:
        term = rest.pop(0)
        product = _contract(product, term, {*output, *(label for later in rest for label in later.labels)})
    product = _keeping(product, set(output))
    return product.tensor.transpose(product.axes(output)).to(operands[0].dtype)


def _parse(equation: str, operands: Sequence[Traced]) -> tuple[list[_Term], list[str]]:
    left, arrow, right = equation.replace(" ", "").partition("->")
    if len(texts := left.split(",")) != len(operands):
        raise Error(f"{equation} has {counted(len(texts), 'term')}")
    terms = [_Term(x, _labels(text, x.rank - len(text) + 3)) for text, x in zip(texts, operands, strict=True)]
    for text, term in zip(texts, terms, strict=True):
        if len(term.labels) != term.tensor.rank:
            raise Error(f"the term {text} does not fit {term.tensor.node.type}")
    counts = Counter(label for term in terms for label in term.labels)
    once = sorted(label for label, count in counts.items() if count == 1 and label.isalpha())
    output = _labels(right if arrow else "..." + "".join(once), sum(not label.isalpha() for label in counts))
    if len(set(output)) < len(output) or not set(output) <= set(counts):
        raise Error(f"the result {right} must have each letter once, and only those of the terms")
    return terms, output


def _labels(text: str, unnamed: int) -> list[str]:
    if not (match := re.fullmatch(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)", text)):
        raise Error(f"{text} is not letters with at most one ellipsis")
    return [*match[1], *map(str, range(-unnamed, 0) if match[2] else ()), *match[3]]


def _extents(terms: Sequence[_Term]) -> dict[str, Size]:
    extents: dict[str, Size] = {}
    for tensor, labels in terms:
        for label, extent in zip(labels, tensor.shape, strict=True):
            (extents[label],) = tensor.context.assume.common_shape((extents.get(label, 1),), (extent,))
    return extents


def _without_repeating_axes(term: _Term, extents: dict[str, Size]) -> _Term:
    """An axis of size 1 that would be broadcast is the same as none."""
    pairs, equal = zip(term.labels, term.tensor.shape, strict=True), term.tensor.context.assume.equal
    labels = [label for label, extent in pairs if equal(extent, extents[label], guess=extent != 1)]
    if any(labels.count(label) < term.labels.count(label) for label in labels):
        raise Error("the axes of a diagonal must be equally long")
    return _Term(term.tensor.reshape(extents[label] for label in labels), labels)


def _diagonal(term: _Term) -> _Term:
    x, labels = term
    for label in [label for label, count in Counter(labels).items() if count > 1]:
        axes = [axis for axis, other in enumerate(labels) if other == label]
        x = indexing.gather(x, axes, [x.context.iota([x.shape[axes[0]]])] * len(axes))
        labels = [label, *(other for other in labels if other != label)]
    return _Term(x, labels)


def _keeping(term: _Term, wanted: set[str]) -> _Term:
    summed = term.axes([label for label in term.labels if label not in wanted])
    return _Term(term.tensor.sum(summed), [label for label in term.labels if label in wanted])


def _contract(a: _Term, b: _Term, wanted: set[str]) -> _Term:
    a, b = _keeping(a, wanted | set(b.labels)), _keeping(b, wanted | set(a.labels))
    shared = [label for label in a.labels if label in b.labels]
    batch, summed = [x for x in shared if x in wanted], [x for x in shared if x not in wanted]
    product = a.tensor.primitive(
        "dot",
        b.tensor,
        lhs_batch_dims=a.axes(batch),
        lhs_contracting_dims=a.axes(summed),
        rhs_batch_dims=b.axes(batch),
        rhs_contracting_dims=b.axes(summed),
    )
    return _Term(product, [*batch, *(label for label in (*a.labels, *b.labels) if label not in shared)])


def determinant(x: Traced) -> Traced:
    """By elimination with partial pivoting. A row that has been the pivot is marked, rather than moved."""
    context = x.context
    if x.rank < 2 or not context.assume.equal(x.shape[-1], x.shape[-2], guess=True):
        raise Error("it needs square matrices")
    columns = wide_float(x).move(-1, 0)
    state = [columns, context.constant(True).stretch(x.shape[:-1]), columns.like(1).stretch((*x.shape[:-2], 1))]
    if not context.assume.equal(x.shape[-1], 0):
        state = list(control.repeat(context, x.shape[-1], state, _eliminate))
    return state[2].reshape(x.shape[:-2]).to(x.dtype)


def _eliminate(number: Traced, columns: Traced, is_free: Traced, product: Traced) -> list[Traced]:
    column = indexing.part_at(columns, number)
    rows = column.context.iota(column.shape, column.rank - 1)
    chosen = folds.position_of("maximum", select(is_free, abs(column), -1), -1, keep=True)
    pivot, pivot_row = (select(rows.equals(chosen), x, 0).sum([-1], keep=True) for x in (column, columns))
    swaps = (is_free & (rows < chosen)).to(rows.dtype).sum([-1], keep=True)
    is_free &= rows.differs(chosen)
    columns -= select(is_free & pivot.differs(0), column / pivot, 0) * pivot_row
    return [columns, is_free, product * select((swaps & 1).equals(0), pivot, -pivot)]
