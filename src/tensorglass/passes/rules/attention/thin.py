"""Thin tensors, and carrying them through views.

A tensor is thin for a shape if it broadcasts to it: it has the size 1 along each axis that it does not vary with. The
keys of an attention are thin for its scores along the queries. So carrying the operands of a product through the views
that follow it, and keeping them thin, shows what each axis has become. Further axes at the end, such as the features,
go along untouched.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from tensorglass.ir import sizes
from tensorglass.ir.nodes import Node
from tensorglass.ir.sizes import Shape, Size
from tensorglass.primitives.context import OpContext, inverse_order, pick
from tensorglass.tracing import graph


class View(NamedTuple):
    """A reshape, a transpose or a broadcast, apart from its operand."""

    op: str
    before: Shape
    after: Shape
    axes: tuple[int, ...] = ()

    @staticmethod
    def of(node: Node) -> "View":
        axes = () if node.op == "reshape" else OpContext(node)["dimensions"]
        return View(node.op, node.operands[0].shape, node.shape, axes)

    def inverse(self) -> "View":
        """The view that undoes a reshape or a transpose."""
        return View(self.op, self.after, self.before, inverse_order(self.axes))


def reshaped(x: Node, shape: Sequence[Size]) -> Node:
    """A reshape, which takes the place of one just before it."""
    return graph.reshape(x.operands[0] if x.op == "reshape" else x, shape)


def transposed(x: Node, axes: Sequence[int]) -> Node:
    """A transpose, or a reshape if only axes of size 1 move."""
    moved = [axis for axis in axes if x.shape[axis] != 1]
    return reshaped(x, pick(x.shape, axes)) if moved == sorted(moved) else graph.transpose(x, axes)


def carried(x: Node, views: Iterable[View]) -> Node:
    """A thin tensor after some views, as thin as it can stay."""
    for view in views:
        further = x.shape[len(view.before) :]
        last_axes = range(len(view.after), len(view.after) + len(further))
        if view.op == "reshape":
            x = _through_reshape(x, view, further)
        elif view.op == "transpose":
            x = transposed(x, [*view.axes, *last_axes])
        else:
            own = dict(zip(view.axes, x.shape, strict=False))
            shape = [own.get(axis, 1) for axis in range(len(view.after))]
            x = transposed(x, [*sorted(range(len(view.axes)), key=view.axes.__getitem__), *_rest(x, view)])
            x = reshaped(x, [*shape, *further])
    return x


def thinned(x: Node) -> Node:
    """A tensor without the repetitions that broadcasts have given it."""
    views: list[View] = []
    while x.op in ("reshape", "transpose", "broadcast"):
        views.insert(0, View.of(x))
        x = x.operands[0]
    return carried(x, views)


def stretched(x: Node, shape: Sequence[Size]) -> Node:
    """A thin tensor, repeated to fill a shape of its own rank."""
    return x if x.shape == tuple(shape) else graph.broadcast(x, shape, range(len(shape)))


def _rest(x: Node, view: View) -> range:
    return range(len(view.before), len(x.shape))


def _through_reshape(x: Node, view: View, further: Shape) -> Node:
    """Axes that a reshape merges stay thin only if all of them are."""
    before: list[Size] = []
    after: list[Size] = []
    for old, new in _regrouped(view.before, view.after):
        is_thin = all(extent == 1 for extent in x.shape[len(before) : len(before) + len(old)])
        before += [1] * len(old) if is_thin else old
        after += [1] * len(new) if is_thin else new
    return reshaped(stretched(x, [*before, *further]), [*after, *further])


def _regrouped(before: Shape, after: Shape) -> Iterator[tuple[Shape, Shape]]:
    """The shortest runs of axes that have the same elements before and after a reshape."""
    while before or after:
        ends = ((old, new) for old in range(len(before) + 1) for new in range(len(after) + 1) if old or new)
        matching = (end for end in ends if sizes.product(before[: end[0]]) == sizes.product(after[: end[1]]))
        old, new = next(matching, (len(before), len(after)))
        yield before[:old], after[:new]
        before, after = before[old:], after[new:]
