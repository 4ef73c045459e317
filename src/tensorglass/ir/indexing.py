"""Linearising and delinearising: between an element's index and its position in row-major order."""

from collections.abc import Sequence

from tensorglass.ir.sizes import Index, Size, divide_with_remainder, product, recombine, total


def row_major_strides(shape: Sequence[Size]) -> tuple[Size, ...]:
    """How many elements one step along each axis moves: `(12, 4, 1)` for the shape `(2, 3, 4)`."""
    return tuple(product(shape[axis + 1 :]) for axis in range(len(shape)))


def flatten(index: Sequence[Size], shape: Sequence[Size]) -> Size:
    """The row-major position of the element at `index`."""
    return recombine(total(i * step for i, step in zip(index, row_major_strides(shape), strict=True)))


def unflatten(position: Size, shape: Sequence[Size]) -> Index:
    """The index of the element at a row-major position: the inverse of `flatten`."""
    index = []
    for extent in reversed(shape[1:]):
        position, coordinate = divide_with_remainder(position, extent)
        index.append(coordinate)
    return (position, *reversed(index)) if shape else ()


def reshape_index(index: Sequence[Size], shape: Sequence[Size], other: Sequence[Size]) -> Index:
    """The index in `other` of the element that has `index` in `shape`.

    Axes are matched in groups of equal size, so those that a reshape leaves alone need no division.
    """
    for here in range(1, len(shape)):
        for there in range(1, len(other)):
            if product(shape[:here]) == product(other[:there]):
                head = unflatten(flatten(index[:here], shape[:here]), other[:there])
                return head + reshape_index(index[here:], shape[here:], other[there:])
    return unflatten(flatten(index, shape), other)
