"""Pooling, over windows and over whole images."""

from collections.abc import Callable, Sequence
from typing import Any

from tensorglass.importers.onnx.arguments import shape_in
from tensorglass.importers.onnx.families.convolution import EXPLICIT, window_of
from tensorglass.importers.onnx.registry import op, rounding_once
from tensorglass.ir import sizes
from tensorglass.ir.errors import Error
from tensorglass.tracing.library import indexing, windows
from tensorglass.tracing.library.movement import need_shape
from tensorglass.tracing.library.windows import SpatialWindow, spatial_shape
from tensorglass.tracing.tracer import Traced


def _window(
    x: Traced, ceil_mode: int = 0, pads: Sequence[int] = (), auto_pad: str = "NOTSET", **window_attributes: Any
) -> SpatialWindow:
    if auto_pad not in EXPLICIT:
        pads = ()  # the standard forbids both, but old files have them, and ONNX Runtime then ignores `pads`
    window = window_of(spatial_shape(x), pads=pads, auto_pad=auto_pad, **window_attributes)
    return window.rounding_up() if ceil_mode else window


@op("MaxPool")
def _max_pool(
    x: Traced, *, storage_order: int = 0, outputs: int, **window_attributes: Any
) -> Traced | Sequence[Traced]:
    window = _window(x, **window_attributes)
    if outputs == 1:
        return windows.pool(x, "maximum", window)
    # The second output has flat indices, in which the spatial axes may be column-major.
    order = [0, 1, *reversed(range(2, x.rank))] if storage_order else range(x.rank)
    labels = x.tracer.iota([x.size]).reshape(x.shape[axis] for axis in order).transpose(order)
    return windows.labelled_max_pool(x, labels, window)


@op("AveragePool")
def _average_pool(x: Traced, *, ceil_mode: int = 0, count_include_pad: int = 0, **window_attributes: Any) -> Traced:
    # The standard's test data counts what a last window overhangs as padding. PyTorch and ONNX Runtime do not.
    return windows.average_pool(x, _window(x, **window_attributes), bool(ceil_mode), bool(count_include_pad))


def _lp_norm(x: Traced, p: int, total: Callable[[Traced], Traced]) -> Traced:
    if p <= 0:
        raise Error("p must be positive")
    if p == 2:
        return total(x * x).apply("sqrt")
    if p == 1:
        return total(abs(x))
    return total(abs(x).apply("power", p)).apply("power", 1 / p)


@op("LpPool", since=2)
@rounding_once
def _lp_pool(x: Traced, *, p: int, **window_attributes: Any) -> Traced:
    return _lp_norm(x, p, lambda powers: windows.pool(powers, "add", _window(x, **window_attributes)))


def _image_axes(x: Traced) -> range:
    return range(2, 2 + len(spatial_shape(x)))


op("GlobalAveragePool")(lambda x: x.mean(_image_axes(x), keep=True))
op("GlobalMaxPool")(lambda x: x.reduce("maximum", _image_axes(x), keep=True))


@op("GlobalLpPool", since=2)
@rounding_once
def _global_lp_pool(x: Traced, *, p: int) -> Traced:
    return _lp_norm(x, p, lambda powers: powers.sum(_image_axes(x), keep=True))


@op("MaxUnpool")
def _max_unpool(x: Traced, indices: Traced, output_shape: Traced | None = None, **window_attributes: Any) -> Traced:
    shape = *x.shape[:2], *_window(x, **window_attributes).covered(spatial_shape(x))
    if output_shape is not None:
        shape = shape_in(output_shape, x.tracer)
    if len(shape) != x.rank or not all(x.tracer.assume.fits(0, extent) for extent in shape):
        raise Error(f"the result cannot have the shape {list(shape)}")
    zeros = x.tracer.full([sizes.product(shape)], 0, x.dtype)
    targets = indexing.checked_indices(need_shape(indices, x.shape, "the indices"), zeros.size, from_end=False)
    return indexing.scatter(zeros, [0], [targets], x).reshape(shape)
