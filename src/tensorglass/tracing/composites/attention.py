"""Attention as one op. `passes/rules/attention/` finds it in a program, and chooses the tiles of its kernel."""

from tensorglass.ir import sizes
from tensorglass.ir.attributes import Enclosed
from tensorglass.ir.dtypes import Kind
from tensorglass.ir.sizes import Shape
from tensorglass.ir.types import TensorType
from tensorglass.primitives.attributes import FUNCTION, HINT, Attribute, Form
from tensorglass.primitives.context import OpContext
from tensorglass.primitives.online_softmax import AttentionTile, fill_attention, score_dtype, side_operands
from tensorglass.primitives.op import Category
from tensorglass.tracing.composites.definition import composite
from tensorglass.tracing.library import reductions
from tensorglass.tracing.tracer import Traced, select


def scores_shape(ctx: OpContext) -> Shape:
    """[batch..., queries, keys]"""
    query, key, *_ = ctx.tensors
    return *query.shape[:-1], key.shape[-2]


def _type(ctx: OpContext) -> TensorType:
    ctx.need(len(ctx.tensors) >= 3 + ctx["skips"], "a query, keys and values, and with skips a mask of tiles")
    query, key, value, *_ = ctx.tensors
    for tensor in query, key, value:
        ctx.need_kind(tensor, Kind.FLOAT)
        ctx.need(tensor.rank == query.rank >= 2, "a query, keys and values of one rank, of at least 2")
    *batch, queries, keys = shape = scores_shape(ctx)
    ctx.need_equal(key.shape, [*batch, keys, query.shape[-1]], "keys with the batch and the features of the query")
    ctx.need_equal(value.shape[:-1], [*batch, keys], "a value for each key")
    is_tile = len(ctx["tile"]) == 3 and min(ctx["tile"]) > 0 and ctx["tile"][0] % ctx["tile"][2] == 0
    ctx.need(is_tile, "a tile of queries, keys and lanes, whose queries fill whole lanes")

    sides = [ctx.tensors[number] for number in side_operands(ctx)]
    for side in sides:
        _need_broadcast(ctx, side, shape)
    score = ctx.known(ctx.need_arguments(ctx["score"], [TensorType(score_dtype(ctx)), *map(_element_of, sides)]))
    is_float = isinstance(score, TensorType) and not score.rank and score.dtype.is_float
    ctx.need(is_float, f"its function to give a float, not {score}")
    if ctx["skips"]:
        tile = AttentionTile(*ctx["tile"])
        ctx.need_kind(ctx.tensors[-1], Kind.PRED)
        _need_broadcast(ctx, ctx.tensors[-1], (*batch, *tile.counts(queries, keys)))
    return TensorType(score_dtype(ctx), (*batch, queries, value.shape[-1]))


def _element_of(tensor: TensorType) -> TensorType:
    return TensorType(tensor.dtype)


def _need_broadcast(ctx: OpContext, tensor: TensorType, shape: Shape) -> None:
    ctx.need(tensor.rank == len(shape), f"further operands of rank {len(shape)}")
    stretched = [whole if own == 1 else own for own, whole in zip(tensor.shape, shape, strict=True)]
    ctx.need_equal(stretched, shape, "further operands that broadcast to the scores")


def _batched_dot(a: Traced, b: Traced, summed: int) -> Traced:
    batch = tuple(range(a.rank - 2))
    axes = {"lhs_contracting_dims": (a.rank - 1,), "rhs_contracting_dims": (b.axis(summed),)}
    return a.primitive("dot", b, lhs_batch_dims=batch, rhs_batch_dims=batch, **axes)


def _in_live_tiles(live: Traced, tile: AttentionTile, shape: Shape) -> Traced:
    """Whether each score lies in a tile that is visited."""
    *batch, queries, keys = shape
    down, across = tile.counts(queries, keys)
    repeated = live.unsqueeze(-1, -3).stretch([*batch, down, tile.queries, across, tile.keys])
    whole = repeated.reshape([*batch, down * tile.queries, across * tile.keys])
    return whole.slice(whole.rank - 2, 0, queries).slice(whole.rank - 1, 0, keys)


@composite(
    "attention",
    "softmax(score(query · key, sides...)) · value, on [batch..., positions, features]. HLO has no such op.",
    Category.MULTI_NEST,
    arity=None,
    kinds=Kind.FLOAT,
    attributes={
        "score": FUNCTION,
        "zeroes": Attribute(Form.WORD, "none", choices=("none", "masked", "nan")),
        "tile": Attribute(Form.INTEGERS, (1, 256, 1)),
        "skips": HINT,
    },
    infer=_type,
    fill=fill_attention,
    weight=4,
    steps=lambda ctx: sizes.maximum(ctx.tensors[1].shape[-2], 1),
    sharers=lambda ctx: ctx.tensors[0].shape[-2],
    rereads=lambda ctx, operand: operand not in (1, 2) or ctx.tensors[0].shape[-2] != 1,
)
def _attention(ctx: OpContext, query: Traced, key: Traced, value: Traced, *others: Traced) -> Traced:
    """`score` is a function of scalars, which scales and masks. Its further arguments come from the side operands.

    `zeroes` says which rows get weights of 0, where a softmax gives NaN: none, those that are wholly "masked" with
    -inf, or all that would be "nan". With `skips`, the last operand says which tiles of scores take part at all.
    """
    dtype, shape = score_dtype(ctx), scores_shape(ctx)
    sides = [side.stretch(shape) for side in others[: len(side_operands(ctx))]]
    products = _batched_dot(query.to(dtype), key.to(dtype), -1)
    score = Enclosed(ctx["score"].name, ctx["score"])
    scores = products.primitive("map", *sides, to_apply=score).to(dtype)
    if ctx["skips"]:
        scores = select(_in_live_tiles(others[-1], AttentionTile(*ctx["tile"]), shape), scores, float("-inf"))
    weights = reductions.softmax(scores, [-1])
    if ctx["zeroes"] == "masked":
        weights = select(scores.reduce("maximum", [-1], keep=True).equals(float("-inf")), 0, weights)
    elif ctx["zeroes"] == "nan":
        weights = select(weights.differs(weights), 0, weights)
    return _batched_dot(weights, value.to(dtype), -2)
