"""Surface ops for products, convolution and pooling."""

from collections.abc import Sequence
from typing import Any

from tensorglass.ir.errors import Error
from tensorglass.ir.sizes import Size
from tensorglass.primitives.attributes import Attribute, Form
from tensorglass.tracing.library import linalg, windows
from tensorglass.tracing.library.windows import SpatialWindow
from tensorglass.tracing.surface.definition import surface
from tensorglass.tracing.tracer import Traced

_PADDING = Attribute(Form.INTEGERS, (0,))
_CONVOLUTION = {
    "stride": Attribute(Form.INTEGERS, (1,)),
    "padding": _PADDING,
    "dilation": Attribute(Form.INTEGERS, (1,)),
    "groups": Attribute(Form.INTEGER, 1),
}
_POOLING = {"stride": Attribute(Form.INTEGERS, None), "padding": _PADDING, "size": Attribute(Form.INTEGERS)}

surface("matmul", arity=2)(linalg.matmul)


@surface("conv", arity=2, attributes=_CONVOLUTION)
def _conv(x: Traced, weights: Traced, groups: int, **sliding: Any) -> Traced:
    windows.spatial_shape(x)
    if weights.rank != x.rank:
        raise Error("the weights need as many axes as the input")
    return windows.convolve(x, weights, None, _window(weights.shape[2:], **sliding), groups)


@surface("max_pool", attributes=_POOLING)
def _max_pool(x: Traced, **sliding: Any) -> Traced:
    return windows.pool(x, "maximum", _pooling_window(x, **sliding))


@surface("avg_pool", attributes=_POOLING, needs_floats=True)
def _avg_pool(x: Traced, **sliding: Any) -> Traced:
    return windows.average_pool(x, _pooling_window(x, **sliding), counts_padding=True)


def _pooling_window(
    x: Traced, size: Sequence[int], stride: Sequence[int] | None, padding: Sequence[int]
) -> SpatialWindow:
    shape = _for_each_axis("size", size, len(windows.spatial_shape(x)))
    return _window(shape, size if stride is None else stride, padding, dilation=(1,))


def _window(
    shape: Sequence[Size], stride: Sequence[int], padding: Sequence[int], dilation: Sequence[int]
) -> SpatialWindow:
    rank = len(shape)
    strides = _for_each_axis("stride", stride, rank)
    pads = [(amount, amount) for amount in _for_each_axis("padding", padding, rank)]
    dilations = _for_each_axis("dilation", dilation, rank)
    return SpatialWindow(shape, strides, dilations, pads, is_strict=False)


def _for_each_axis(name: str, values: Sequence[int], count: int) -> tuple[int, ...]:
    if len(values) not in (1, count):
        raise Error(f"{name} must be one number, or one for each of {count} spatial axes")
    return tuple(values) * count if len(values) == 1 else tuple(values)
