"""Describing the loads and stores of a kernel as strided views.

The compiler has no views of its own, only index arithmetic, so they are read back from that.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tensorglass.ir import sizes
from tensorglass.ir.indexing import row_major_strides
from tensorglass.ir.loops import Buffer
from tensorglass.ir.modules import Module
from tensorglass.ir.nodes import Node, parameter, post_order
from tensorglass.ir.sizes import Index, Size, estimate
from tensorglass.ir.types import TensorType
from tensorglass.kernels.verify.proofs import Facts
from tensorglass.passes.fusion.elements import Elements
from tensorglass.primitives.scope import Draft
from tensorglass.tracing import graph

Mask = tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class View:
    """A strided view of a buffer: the element at an index is at `offset + sum(index * strides)`.

    `mask` has a half-open range for each axis. An index outside those is padding.
    """

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0
    mask: Mask | None = None

    def __repr__(self) -> str:
        fields = f"shape={self.shape}, strides={self.strides}, offset={self.offset}, mask={self.mask}"
        return f"View({fields}, contiguous={self.contiguous})"

    @property
    def contiguous(self) -> bool:
        return self == whole(self.shape)


def whole(shape: Sequence[Size]) -> View:
    """The view of a whole row-major tensor. An axis of size 1 has the stride 0."""
    strides = (0 if extent == 1 else estimate(x) for extent, x in zip(shape, row_major_strides(shape), strict=True))
    return View(tuple(map(estimate, shape)), tuple(strides))


def is_strided(node: Node) -> bool:
    """Whether a view can describe what a node does."""
    if node.op == "pad":
        return not any(gap for _, _, gap in node.attributes.get("padding", ()))
    return node.op in ("reshape", "transpose", "broadcast", "slice", "reverse")


def stack_of(type: TensorType, chain: Sequence[Node], module: Module) -> tuple[View, ...]:
    """The views for a chain of ops, from memory outwards. Where two cannot be merged, the second indexes the first."""
    views = [whole(type.shape)]
    start = 0
    for end in range(1, len(chain) + 1):
        if view := _view(type, chain[start:end], module):
            views[-1] = view
        else:
            start = end - 1
            if start:
                type = TensorType(type.dtype, chain[start - 1].shape)
            views.append(_view(type, chain[start:end], module) or whole(chain[start].shape))
    return tuple(views)


def _view(type: TensorType, chain: Sequence[Node], module: Module) -> View | None:
    """One view for a chain of ops on a tensor of this type, or None if no single view describes it."""
    node = source = parameter(0, type)
    for step in chain:
        filler = [graph.constant(0, type.dtype)] if step.op == "pad" else []
        node = replace(step, operands=(node, *filler), type=TensorType(type.dtype, step.shape))
    # Lower one element at a symbolic index. Its load gives the strides, and the comparisons of its pads give the mask.
    elements = Elements(module, Draft(), {source: (Buffer("", type), 0)})
    index = elements.axes(node.shape)
    scalars = list(post_order([elements.read(node, index).node]))
    address = elements.reads[0][1] if elements.reads else 0
    strides_and_offset = _affine_form(address, index)
    inequalities = [fact for x in scalars if x.op == "compare" for fact in Facts().given(x).known]
    limits = [_affine_form(inequality, index) for inequality in inequalities]
    view = whole(node.shape)
    if not view.shape and any(limit and limit[1] < 0 for limit in limits):
        return View((1,), (0,), 0, ((0, 0),))  # a scalar has no axis to mask
    mask = [[0, extent] for extent in view.shape]
    for limit in limits:
        if not limit or not _narrow_mask(mask, *limit):
            return None
    is_masked = mask != [[0, extent] for extent in view.shape]
    ranges = tuple((low, high) if low < high else (0, 0) for low, high in mask)
    if strides_and_offset is None:
        return None
    return View(view.shape, *strides_and_offset, ranges if is_masked else None)


def _affine_form(size: Size, index: Index) -> tuple[tuple[int, ...], int] | None:
    """An affine index as its step along each axis and its value at the origin, or None if it is not affine."""
    variables = [sizes.as_atom(i) for i in index]
    origin = estimate(sizes.substitute(size, dict.fromkeys(filter(None, variables), 0)))
    steps = [sizes.stride(size, variable) if variable else 0 for variable in variables]
    whole_steps = tuple(step for step in steps if isinstance(step, int))
    return (whole_steps, origin) if len(whole_steps) == len(steps) else None


def _narrow_mask(mask: list[list[int]], steps: Sequence[int], origin: int) -> bool:
    """Narrow `mask` to where `origin + sum(index * steps) >= 0`. It returns False if that involves several axes."""
    match [(axis, step) for axis, step in enumerate(steps) if step]:
        case []:
            if origin < 0:
                for bounds in mask:
                    bounds[1] = 0
        case [(axis, step)] if step > 0:
            mask[axis][0] = max(mask[axis][0], -(origin // step))
        case [(axis, step)]:
            mask[axis][1] = min(mask[axis][1], origin // -step + 1)
        case _:
            return False
    return True
