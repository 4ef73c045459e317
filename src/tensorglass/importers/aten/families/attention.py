"""Scaled dot-product attention. The axes are the batch, the head, the position and the feature."""

import math

from tensorglass.importers.aten.registry import op
from tensorglass.ir import dtypes
from tensorglass.ir.errors import Error
from tensorglass.tracing.library.movement import repeat_each
from tensorglass.tracing.library.reductions import softmax
from tensorglass.tracing.library.windows import in_groups
from tensorglass.tracing.tracer import Traced, select


def _dot(a: Traced, a_axis: int, b: Traced, b_axis: int) -> Traced:
    summed = {"lhs_contracting_dims": (a_axis,), "rhs_contracting_dims": (b_axis,)}
    return a.primitive("dot", b, lhs_batch_dims=(0, 1), rhs_batch_dims=(0, 1), **summed)


def _for_each_head(x: Traced, query: Traced) -> Traced:
    """The keys or the values with a head for each of the query's. In grouped-query attention, several share one."""
    batch, heads = query.shape[:2]
    _, own_heads, *rest = x.shape
    if x.tracer.assume.equal(heads, own_heads, guess=True):
        return x.widened().stretch([batch, heads, *rest])
    shared = x.widened().stretch([batch, own_heads, *rest])
    return repeat_each(shared, 1, heads // own_heads).reshape([batch, heads, *rest])


def _factor(query: Traced, scale: float | None) -> Traced:
    return 1 / query.like(query.shape[3]).apply("sqrt") if scale is None else query.like(scale)


def _scores(query: Traced, key: Traced, factor: Traced, mask: Traced | None, is_causal: bool, dropout: float) -> Traced:
    if dropout:
        raise Error("dropout inside attention is not supported")
    scores = _dot(query, 3, key, 3) * factor
    if is_causal:
        rows, columns = (scores.tracer.iota(scores.shape[2:], axis, dtypes.s32) for axis in (0, 1))
        scores = select(columns <= rows, scores, -math.inf)
    return scores if mask is None else scores + mask.to(scores.dtype)


@op("_scaled_dot_product_flash_attention_for_cpu")
def _attention(
    query: Traced,
    key: Traced,
    value: Traced,
    dropout: float,
    is_causal: bool,
    *,
    attn_mask: Traced | None,
    scale: float | None,
) -> list[Traced]:
    """The output, and the log-sum-exp of each row of scores. Both are 0 for a row that is wholly masked."""
    query = query.widened()
    key, value = _for_each_head(key, query), _for_each_head(value, query)
    scores = _scores(query, key, _factor(query, scale), attn_mask, is_causal, dropout)
    greatest = scores.reduce("maximum", [3], keep=True)
    is_masked = greatest.equals(-math.inf)
    weights = select(is_masked, 0, softmax(scores, [3]))
    total = (scores - greatest).apply("exponential").sum([3], keep=True)
    log_sum_exp = select(is_masked, 0, greatest + total.apply("log"))
    return [_dot(weights, 3, value, 2), log_sum_exp.squeeze(3)]


@op("_scaled_dot_product_flash_attention_for_cpu_backward")
def _attention_backward(
    gradient: Traced,
    query: Traced,
    key: Traced,
    value: Traced,
    output: Traced,
    log_sum_exp: Traced,
    dropout: float,
    is_causal: bool,
    *,
    attn_mask: Traced | None,
    scale: float | None,
) -> list[Traced]:
    """The gradients of the query, the keys and the values. The weights are recomputed."""
    key_heads = query.tracer.assume.exact(key.shape[1])
    gradient, query = gradient.widened(), query.widened()
    key, value = _for_each_head(key, query), _for_each_head(value, query)
    factor = _factor(query, scale)
    scores = _scores(query, key, factor, attn_mask, is_causal, dropout)
    weights = (scores - log_sum_exp.unsqueeze(3)).apply("exponential")

    through_total = (gradient * output.widened()).sum([3], keep=True)
    for_scores = weights * (_dot(gradient, 3, value, 3) - through_total) * factor
    for_query = _dot(for_scores, 3, key, 2)
    # The heads that share a key or a value add up their gradients.
    for_key = in_groups(_dot(for_scores, 2, query, 2), 1, key_heads).sum([2])
    for_value = in_groups(_dot(weights, 2, gradient, 2), 1, key_heads).sum([2])
    return [for_query, for_key, for_value]
