"""Scaled dot-product attention, which every contrib op for attention maps onto, and the layout of its heads."""

from tensorglass.ir.errors import Error
from tensorglass.ir.sizes import Size
from tensorglass.tracing.library import linalg, reductions
from tensorglass.tracing.library.maths import wide_float
from tensorglass.tracing.library.movement import need_shape, repeat_each
from tensorglass.tracing.tracer import Traced, concatenate, select


def attend(
    query: Traced,
    key: Traced,
    value: Traced,
    *,
    scale: float = 0,
    softcap: float = 0,
    bias: Traced | None = None,
    visible: Traced | None = None,
    sinks: Traced | None = None,
) -> Traced:
    """softmax(query · key * scale + bias) · value, on tensors of [batch, heads, positions, features].

    Neighbouring heads of the query share a head of the keys and values, if those have fewer. A scale of 0 stands for
    1 / sqrt(features). A positive `softcap` bounds the scores before the bias is added. `bias` and `visible` broadcast
    to [batch, heads, queries, keys], and each query must see some key. `sinks` has one more score for each head, which
    takes part in the softmax but has no value.
    """
    batch, heads, queries, features = query.shape
    _, kv_heads, keys, value_features = value.shape
    key = need_shape(key, [batch, kv_heads, keys, features], "the keys")
    value = need_shape(value, [batch, kv_heads, keys, value_features], "the values")
    group = equal_share(query, heads, kv_heads)

    def for_each_head(x: Traced) -> Traced:
        return repeat_each(wide_float(x), 1, group).reshape([batch, heads, *x.shape[2:]])

    scores = linalg.matmul(wide_float(query), for_each_head(key).move(-1, -2))
    scores *= scale or scores.like(features).apply("rsqrt")
    if softcap > 0:
        scores = (scores / softcap).apply("tanh") * softcap
    if bias is not None:
        scores += wide_float(bias).stretch(scores.shape)
    if visible is not None:
        scores = select(visible.stretch(scores.shape), scores, float("-inf"))
    if sinks is not None:
        sinks = need_shape(wide_float(sinks), [heads], "the sinks").reshape([heads, 1, 1])
        scores = concatenate([scores, sinks.stretch([batch, heads, queries, 1])], 3)
    weights = reductions.softmax(scores, [3]).slice(3, 0, keys)
    return linalg.matmul(weights, for_each_head(value)).to(query.dtype)


def equal_share(x: Traced, count: Size, heads: Size) -> Size:
    """How many of `count` features, or heads of the query, each head gets."""
    assume = x.tracer.assume
    if not assume.fits(1, heads) or not assume.equal(count % heads, 0, guess=True):
        raise Error(f"{count} cannot be shared equally among {heads} heads")
    return count // heads


def need_rank(x: Traced, rank: int, name: str) -> None:
    """Refuse a tensor with another number of axes."""
    if x.rank != rank:
        raise Error(f"{name} must have {rank} axes")


def split_heads(x: Traced, heads: Size) -> Traced:
    """[batch, positions, heads * features] as [batch, heads, positions, features]."""
    need_rank(x, 3, "a tensor that is split into heads")
    batch, positions, width = x.shape
    return x.reshape([batch, positions, heads, equal_share(x, width, heads)]).move(2, 1)


def merge_heads(x: Traced) -> Traced:
    """The inverse of `split_heads`."""
    batch, heads, positions, features = x.shape
    return x.move(1, 2).reshape([batch, positions, heads * features])
