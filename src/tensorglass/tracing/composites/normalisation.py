"""HLO's three ops for batch normalisation."""

from typing import Any

from tensorglass.ir.dtypes import Kind
from tensorglass.primitives.attributes import INTEGER, Attribute, Form
from tensorglass.primitives.context import OpContext, other_axes
from tensorglass.tracing.composites.definition import composite
from tensorglass.tracing.library.normalisation import batch_moments, batch_norm, for_channels, inverse_deviation
from tensorglass.tracing.tracer import Traced

_FIELDS: dict[str, Any] = {
    "attributes": {"epsilon": Attribute(Form.NUMBER), "feature_index": INTEGER},
    "kinds": Kind.FLOAT,
}


def _feature_axis(ctx: OpContext, x: Traced, *per_feature: Traced) -> int:
    """Check the operands, and return the axis of the features."""
    axis: int = ctx["feature_index"]
    ctx.need_kind(x.node.tensor, Kind.FLOAT)
    ctx.need_axes([axis], x.rank, "feature_index")
    for values in per_feature:
        ctx.need_kind(values.node.tensor, Kind.FLOAT)
        ctx.need_equal(values.shape, [x.shape[axis]], "one value for each feature, and so equal shapes")
    return axis


@composite("batch-norm-inference", "(x - mean) / sqrt(variance + epsilon) * scale + offset.", arity=5, **_FIELDS)
def _inference(ctx: OpContext, x: Traced, scale: Traced, offset: Traced, mean: Traced, variance: Traced) -> Traced:
    axis = _feature_axis(ctx, x, mean, variance, scale, offset)
    return batch_norm(x, mean, variance, scale, offset, ctx["epsilon"], axis)


@composite("batch-norm-training", "The same with the batch's own mean and variance, and those two.", arity=3, **_FIELDS)
def _training(ctx: OpContext, x: Traced, scale: Traced, offset: Traced) -> list[Traced]:
    axis = _feature_axis(ctx, x, scale, offset)
    mean, variance = batch_moments(x, axis)
    normalised = batch_norm(x, mean, variance, scale, offset, ctx["epsilon"], axis)
    return [normalised, mean.to(scale.dtype), variance.to(scale.dtype)]


@composite("batch-norm-grad", "The gradients of batch-norm-training for x, scale and offset.", arity=5, **_FIELDS)
def _gradient(
    ctx: OpContext, x: Traced, scale: Traced, mean: Traced, variance: Traced, incoming: Traced
) -> list[Traced]:
    axis = _feature_axis(ctx, x, mean, variance, scale)
    ctx.need_equal(incoming.shape, x.shape, "a gradient and an operand of equal shapes")
    others = other_axes(x.rank, [axis])
    wide = x.widened()

    def per_feature(values: Traced) -> Traced:
        return for_channels(values, x, axis).to(wide.dtype)

    incoming = incoming.to(wide.dtype)
    standard = batch_norm(wide, mean, variance, None, None, ctx["epsilon"], axis)
    weighted = incoming * standard
    through_mean = incoming.mean(others, keep=True)
    through_variance = standard * weighted.mean(others, keep=True)
    factor = per_feature(scale) * inverse_deviation(per_feature(variance), ctx["epsilon"])
    for_x = (incoming - through_mean - through_variance) * factor
    return [for_x.to(x.dtype), weighted.sum(others).to(scale.dtype), incoming.sum(others).to(scale.dtype)]
