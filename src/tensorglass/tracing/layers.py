"""Surface ops for products, convolutions and pooling."""

from collections.abc import Sequence
from math import prod
from typing import Any

from tensorglass.ir.errors import Error
from tensorglass.ir.nodes import Node
from tensorglass.primitives.attributes import Attribute, Form
from tensorglass.tracing import graph
from tensorglass.tracing.reductions import combiner, start_of
from tensorglass.tracing.surface import common_shape, convert, each, stretch, surface, widened


@surface("matmul", arity=2)
def _matmul(a: Node, b: Node) -> Node:
    if not (a.shape and b.shape):
        raise Error("a scalar has no axis to sum over")
    batch: tuple[int, ...] = ()
    if len(a.shape) > 1 and len(b.shape) > 2:
        shape = common_shape(a.shape[:-2], b.shape[:-2])
        a, b, batch = stretch(a, shape + a.shape[-2:]), stretch(b, shape + b.shape[-2:]), tuple(range(len(shape)))
    attributes: dict[str, Any] = {
        "lhs_contracting_dims": (len(a.shape) - 1,),
        "rhs_contracting_dims": (max(len(b.shape) - 2, 0),),
    }
    attributes |= {"lhs_batch_dims": batch, "rhs_batch_dims": batch} if batch else {}
    return graph.apply("dot", a, b, **attributes)


def _for_each_axis(name: str, values: Sequence[int], count: int) -> tuple[int, ...]:
    if len(values) not in (1, count):
        raise Error(f"{name} must be one number, or one for each of {count} spatial axes")
    return tuple(values) * count if len(values) == 1 else tuple(values)


def _spatial_rank(x: Node) -> int:
    if not 2 < len(x.shape) <= 12:
        raise Error("it needs a batch axis, a channel axis, and then 1 to 10 spatial axes")
    return len(x.shape) - 2


_SLIDING = {"stride": Attribute(Form.INTEGERS, (1,)), "padding": Attribute(Form.INTEGERS, (0,))}


@surface(
    "conv",
    arity=2,
    attributes={**_SLIDING, "dilation": Attribute(Form.INTEGERS, (1,)), "groups": Attribute(Form.INTEGER, 1)},
)
def _conv(
    x: Node, weights: Node, stride: Sequence[int], padding: Sequence[int], dilation: Sequence[int], groups: int
) -> Node:
    rank = _spatial_rank(x)
    if len(weights.shape) != len(x.shape):
        raise Error("the weights need as many axes as the input")
    window = {
        "size": weights.shape[2:],
        "stride": _for_each_axis("stride", stride, rank),
        "pad": tuple((amount, amount) for amount in _for_each_axis("padding", padding, rank)),
        "rhs_dilate": _for_each_axis("dilation", dilation, rank),
    }
    labels = "bf{0}_oi{0}->bf{0}".format("0123456789"[:rank])
    return graph.apply("convolution", x, weights, window=window, dim_labels=labels, feature_group_count=groups)


def _pool(op: str, x: Node, size: Sequence[int], stride: Sequence[int] | None, padding: Sequence[int]) -> Node:
    rank = _spatial_rank(x)
    window = {
        "size": (1, 1, *_for_each_axis("size", size, rank)),
        "stride": (1, 1, *_for_each_axis("stride", size if stride is None else stride, rank)),
        "pad": tuple((amount, amount) for amount in (0, 0, *_for_each_axis("padding", padding, rank))),
    }
    return graph.apply("reduce-window", x, start_of(op, x.dtype), window=window, to_apply=combiner(op, x.dtype))


_POOLING = {**_SLIDING, "size": Attribute(Form.INTEGERS), "stride": Attribute(Form.INTEGERS, None)}
surface("max_pool", attributes=_POOLING)(lambda x, **window: _pool("maximum", x, **window))


@surface("avg_pool", attributes=_POOLING, needs_floats=True)
def _avg_pool(x: Node, **window: Any) -> Node:
    totals = _pool("add", widened(x), **window)
    return convert(each("divide", totals, prod(_for_each_axis("size", window["size"], _spatial_rank(x)))), x.dtype)
