"""Batch normalisation."""

from tensorglass.ir.dtypes import Kind
from tensorglass.ir.nodes import Node
from tensorglass.primitives.attributes import INTEGER, Attribute, Form
from tensorglass.primitives.context import OpContext, other_axes
from tensorglass.tracing import graph
from tensorglass.tracing.composites.definition import compound
from tensorglass.tracing.reductions import fold, mean
from tensorglass.tracing.surface import convert, each, widened

_FIELDS = {"attributes": {"epsilon": Attribute(Form.NUMBER), "feature_index": INTEGER}, "kinds": Kind.FLOAT}


class _Features:
    """Moves between a whole tensor and one value for each of its features."""

    def __init__(self, ctx: OpContext, x: Node) -> None:
        ctx.need_kind(x.tensor, Kind.FLOAT)
        ctx.need_axes([ctx["feature_index"]], len(x.shape), "feature_index")
        self.ctx, self.x, self.axis = ctx, widened(x), ctx["feature_index"]
        self.others = tuple(other_axes(len(x.shape), [self.axis]))

    def spread(self, values: Node) -> Node:
        self.ctx.need_kind(values.tensor, Kind.FLOAT)
        self.ctx.need_equal(values.shape, [self.x.shape[self.axis]], "one value for each feature, and so equal shapes")
        return graph.broadcast(convert(values, self.x.dtype), self.x.shape, [self.axis])

    def inverse_deviation(self, variance: Node) -> Node:
        return each("rsqrt", each("add", self.spread(variance), self.ctx["epsilon"]))

    def standardised(self, centre: Node, variance: Node) -> Node:
        return each("multiply", each("subtract", self.x, self.spread(centre)), self.inverse_deviation(variance))


@compound("batch-norm-inference", "(x - mean) / sqrt(variance + epsilon) * scale + offset.", arity=5, **_FIELDS)
def _inference(ctx: OpContext, x: Node, scale: Node, offset: Node, centre: Node, variance: Node) -> Node:
    features = _Features(ctx, x)
    scaled = each("multiply", features.standardised(centre, variance), features.spread(scale))
    return convert(each("add", scaled, features.spread(offset)), x.dtype)


@compound("batch-norm-training", "The same with the batch's own mean and variance, and those two.", arity=3, **_FIELDS)
def _training(ctx: OpContext, x: Node, scale: Node, offset: Node) -> Node:
    features = _Features(ctx, x)
    centre = mean(features.x, features.others)
    centred = each("subtract", features.x, features.spread(centre))
    variance = mean(each("multiply", centred, centred), features.others)
    normalised = _inference(ctx, x, scale, offset, centre, variance)
    return graph.pack([normalised, convert(centre, scale.dtype), convert(variance, scale.dtype)])


@compound("batch-norm-grad", "The gradients of batch-norm-training for x, scale and offset.", arity=5, **_FIELDS)
def _gradient(ctx: OpContext, x: Node, scale: Node, centre: Node, variance: Node, incoming: Node) -> Node:
    features = _Features(ctx, x)
    ctx.need_equal(incoming.shape, x.shape, "a gradient and an operand of equal shapes")
    incoming, standard = convert(incoming, features.x.dtype), features.standardised(centre, variance)
    weighted = each("multiply", incoming, standard)
    direct = each("subtract", incoming, features.spread(mean(incoming, features.others)))
    by_variance = each("multiply", standard, features.spread(mean(weighted, features.others)))
    factor = each("multiply", features.spread(scale), features.inverse_deviation(variance))
    for_x = convert(each("multiply", each("subtract", direct, by_variance), factor), x.dtype)
    return graph.pack(
        [for_x, *(convert(fold("add", part, features.others), scale.dtype) for part in (weighted, incoming))]
    )
