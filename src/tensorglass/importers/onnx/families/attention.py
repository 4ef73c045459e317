"""FlexAttention, whose modifiers are subgraphs. The other attention ops use the standard's function bodies."""

from collections.abc import Callable, Sequence

from tensorglass.importers.onnx.arguments import numeric_dtype
from tensorglass.importers.onnx.registry import op
from tensorglass.ir.errors import Error
from tensorglass.ir.sizes import Size
from tensorglass.tracing.library import linalg, reductions
from tensorglass.tracing.library.maths import wide_float
from tensorglass.tracing.library.movement import repeat_each
from tensorglass.tracing.tracer import Traced

Modifier = Callable[[Traced], Sequence[Traced]]


@op("ai.onnx.preview.FlexAttention")
def _flex_attention(
    query: Traced,
    key: Traced,
    value: Traced,
    *,
    scale: float | None = None,
    softmax_precision: int = 0,
    score_mod: Modifier | None = None,
    prob_mod: Modifier | None = None,
) -> Traced:
    if {query.rank, key.rank, value.rank} != {4}:
        raise Error("each needs axes for the batch, the heads, the sequence and the features")
    heads = query.shape[1]
    keys = _repeat_heads(wide_float(key), heads)
    values = _repeat_heads(wide_float(value), heads)
    scores = linalg.matmul(wide_float(query), keys.move(-1, -2))
    if scale is None:
        scores *= scores.like(query.shape[-1]).apply("rsqrt")
    else:
        scores *= scale
    if softmax_precision:
        scores = scores.to(numeric_dtype(softmax_precision))
    scores = _modified(scores, score_mod)
    probabilities = _modified(reductions.softmax(scores, [-1]), prob_mod)
    return linalg.matmul(probabilities.to(values.dtype), values).to(query.dtype)


def _repeat_heads(x: Traced, heads: Size) -> Traced:
    """Keys or values for each head of the query. In grouped-query attention, neighbouring heads share them."""
    kv_heads = x.shape[1]
    if x.tracer.assume.equal(kv_heads, 0) or not x.tracer.assume.equal(heads % kv_heads, 0, guess=True):
        raise Error(f"{heads} heads cannot share {kv_heads} equally")
    return repeat_each(x, 1, heads // kv_heads).reshape([x.shape[0], heads, *x.shape[2:]])


def _modified(x: Traced, modifier: Modifier | None) -> Traced:
    results = modifier(x) if modifier else [x]
    if len(results) != 1 or not isinstance(results[0], Traced) or results[0].dtype is not x.dtype:
        raise Error(f"a modifier must give one tensor of {x.dtype}")
    return results[0].stretch(x.shape)
