"""FlexAttention, whose modifiers are subgraphs. The other attention ops use the standard's function bodies."""

from collections.abc import Callable, Sequence

from tensorglass.importers.onnx.casts import numeric
from tensorglass.importers.onnx.registry import op
from tensorglass.ir.errors import Error
from tensorglass.ir.sizes import Size
from tensorglass.tracing.library import linalg, reductions
from tensorglass.tracing.library.maths import wide_float
from tensorglass.tracing.library.movement import repeat_each
from tensorglass.tracing.tracer import Traced

Modifier = Callable[[Traced], Sequence[Traced]]


@op("ai.onnx.preview.FlexAttention")
def _flexible(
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
    keys, values = (_for_each_head(wide_float(x), query.shape[1]) for x in (key, value))
    scores = linalg.matmul(wide_float(query), keys.move(-1, -2))
    scores *= scores.like(query.shape[-1]).apply("rsqrt") if scale is None else scale
    scores = _modified(scores.to(numeric(softmax_precision)) if softmax_precision else scores, score_mod)
    return linalg.matmul(_modified(reductions.softmax(scores, [-1]), prob_mod).to(values.dtype), values).to(query.dtype)


def _for_each_head(x: Traced, heads: Size) -> Traced:
    """Neighbouring heads of the query share a key and a value."""
    _, shared, *_ = x.shape
    if x.tracer.assume.equal(shared, 0) or not x.tracer.assume.equal(heads % shared, 0, guess=True):
        raise Error(f"{heads} heads cannot share {shared} equally")
    return repeat_each(x, 1, heads // shared).reshape([x.shape[0], heads, *x.shape[2:]])


def _modified(x: Traced, modifier: Modifier | None) -> Traced:
    results = modifier(x) if modifier else [x]
    if len(results) != 1 or not isinstance(results[0], Traced) or results[0].dtype is not x.dtype:
        raise Error(f"a modifier must give one tensor of {x.dtype}")
    return results[0].stretch(x.shape)
