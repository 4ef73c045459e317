"""Preparing an attention for a CPU: the size of its tiles, and which of them its mask lets it skip."""

from dataclasses import replace
from math import inf, isqrt

from tensorglass.ir import sizes
from tensorglass.ir.attributes import Enclosed
from tensorglass.ir.modules import Module
from tensorglass.ir.nodes import Function, Node
from tensorglass.ir.sizes import estimate
from tensorglass.ir.targets import Target
from tensorglass.matching.rules import Label, Rule, rule
from tensorglass.passes.rules.constant_folding import uniform_value
from tensorglass.passes.rules.views import before_widening, under_views
from tensorglass.primitives.context import OpContext
from tensorglass.primitives.online_softmax import AttentionTile
from tensorglass.tracing.tracer import Traced, traced

_QUERIES = 64
_KEYS = 96
"""With these, a tile of scores stays in the L1 cache. The keys divide into register tiles of most heights."""
_LONG = 512
"""From this many queries on, keys and values leave the L2 cache, and a taller tile repays fetching them."""
_FEWEST_QUERIES_FOR_VECTORS = 4
_KEYS_FOR_FEW_QUERIES = 512
_PRODUCT_BOUND = 2**26
"""Tiles are skipped only while no product of a query and a key is larger. A mask of -1e9 outweighs this."""
_VANISHING = 750
"""How far below the peak a score has a weight of exactly 0, even in f64."""
_MONOTONE = ("add", "subtract", "negate", "maximum", "minimum", "tanh", "convert", "select", "multiply", "divide")


def attention_rule(target: Target) -> Rule:
    """The rule that prepares each attention for the vectors of a target."""

    @rule("attention", Label.ROUNDING)
    def tile_attention(node: Node, module: Module) -> Node:
        """Choose the tile, leave the keys and values as they lie in memory, and work out which tiles are live."""
        ctx = OpContext(node, module)
        if "tile" in node.attributes or ctx["skips"]:  # a given mask of tiles is for the default tile
            return node
        query, key, value, *sides = node.operands
        tile = _tile_for(query.shape[-2], key.shape[-2], target.vector_bytes // node.dtype.bytes)
        if _may_be_long(query.shape[-2]) and not _may_skip(ctx, tile):  # which a shorter tile does more often
            tile = tile._replace(queries=3 * tile.queries)
        query, key = _with_scale_on_query(query, key)
        if tile.lanes == 1:
            key, value = (under_views(each, before_widening) for each in (key, value))
        elif key.dtype is not node.dtype:  # each element is broadcast many times, so it is widened once
            key = under_views(key, lambda source: traced(source).to(node.dtype).node)

        operands = [query, key, value, *sides]
        skips = _may_skip(ctx, tile)
        if skips:
            live = _live_tiles(ctx, tile) | ~_are_tame(traced(query), traced(key), traced(value), tile)
            operands.append(live.node)
        attributes = {**node.attributes, "tile": tuple(tile), "skips": skips}
        return replace(node, operands=tuple(operands), attributes=attributes)

    return tile_attention


def _may_be_long(queries: sizes.Size) -> bool:
    return not sizes.at_most(queries, _LONG - 1)


def _tile_for(queries: sizes.Size, keys: sizes.Size, width: int) -> AttentionTile:
    if isinstance(queries, int) and queries < _FEWEST_QUERIES_FOR_VECTORS:
        key_count = min(keys, _KEYS_FOR_FEW_QUERIES) if isinstance(keys, int) else _KEYS_FOR_FEW_QUERIES
        return AttentionTile(max(queries, 1), max(key_count, 1), 1)
    lanes = width if isinstance(queries, int) and queries <= width else 2 * width
    wanted = min(sizes.estimate_extent(queries), _QUERIES)
    query_count = estimate(sizes.ceiling_divide(wanted, lanes)) * lanes
    is_short = isinstance(keys, int) and 0 < keys < 2 * _KEYS
    return AttentionTile(max(query_count, lanes), estimate(keys) if is_short else _KEYS, lanes)


def _with_scale_on_query(query: Node, key: Node) -> tuple[Node, Node]:
    """`q, k * s -> q * s, k`, since scaling the keys would copy a whole cache. Neither overflows for these scales."""
    scales = []

    def unscaled(node: Node) -> Node:
        scale = uniform_value(node.operands[1]) if node.op == "multiply" else None
        if scale is None or not 2**-10 <= abs(scale) <= 1:
            return node
        scales.append(float(scale))
        return node.operands[0]

    key = under_views(key, unscaled)
    return (under_views(query, lambda source: (traced(source).widened() * scales[0]).node) if scales else query), key


# Skipping tiles


def _may_skip(ctx: OpContext, tile: AttentionTile) -> bool:
    """Whether there are several tiles, under a mask such as a causal one, whose effect can be bounded."""
    query, key, _, *sides = ctx.tensors
    if tile.lanes == 1 or min(map(estimate, tile.counts(query.shape[-2], key.shape[-2]))) < 2:
        return False
    varies_both_ways = all(any(side.shape[axis] != 1 for side in sides) for axis in (-2, -1))
    return varies_both_ways and isinstance(query.shape[-1], int) and _slope(ctx["score"]) is not None


def _slope(score: Function) -> int | None:
    """1 if a score never falls as the product grows, and -1 if it never rises. Then bounds on one bound the other."""
    slopes = {score.parameters[0]: 1}
    for node in score.nodes:
        positions = [number for number, operand in enumerate(node.operands) if operand in slopes]
        if not positions:
            continue
        if node.op not in _MONOTONE or len(positions) > 1 or not node.dtype.is_float:
            return None
        slopes[node] = slopes[node.operands[positions[0]]]
        if node.op in ("multiply", "divide"):
            factor = uniform_value(node.operands[1])
            if factor is None or not 0 < abs(float(factor)) < inf:
                return None
            slopes[node] *= 1 if factor > 0 else -1
        elif node.op == "negate" or (node.op == "subtract" and positions == [1]):
            slopes[node] *= -1
    return slopes.get(score.result)


def _live_tiles(ctx: OpContext, tile: AttentionTile) -> Traced:
    """Whether each tile may have a weight that is not 0, for any products within the bound.

    A tile is dead if each of its scores is sure to lie far below some other in its row. So a row that is wholly masked
    keeps all its tiles. This depends only on the mask, and CSE shares it among layers.
    """
    first, *others = map(traced, ctx.node.operands[3:])
    shape = first.tracer.assume.common_shape(*(side.shape for side in (first, *others)))
    score = Enclosed(ctx["score"].name, ctx["score"])

    slope = _slope(ctx["score"])
    assert slope

    def scores_at(product: int) -> Traced:
        sides = [side.stretch(shape) for side in (first, *others)]
        products = first.tracer.full(shape, product, ctx.result.dtype)
        return products.primitive("map", *sides, to_apply=score).to(ctx.result.dtype)

    least_peak = scores_at(-slope * _PRODUCT_BOUND).reduce("maximum", [-1], keep=True)
    may_count = ~(scores_at(slope * _PRODUCT_BOUND) < least_peak - _VANISHING)  # as a NaN does
    *batch, queries, keys = shape
    down, across = tile.counts(queries, keys)
    widths = [(0, 0)] * len(batch) + [(0, down * tile.queries - queries), (0, across * tile.keys - keys)]
    tiled = may_count.pad(widths, False).reshape([*batch, down, tile.queries, across, tile.keys])
    return tiled.reduce("or", [-3, -1])


def _are_tame(query: Traced, key: Traced, value: Traced, tile: AttentionTile) -> Traced:
    """Whether all products are within the bound, and no value is a NaN or an infinity that a weight of 0 would show.

    A call with one tile of queries, as a decoder makes, has little to skip. It gets false, and its cache is not read.
    """
    later_tiles = sizes.maximum(sizes.ceiling_divide(query.shape[-2], tile.queries) - 1, 0)
    is_tested = sizes.minimum(later_tiles, 1)
    query, key, value = (x.slice(x.rank - 2, 0, x.shape[-2] * is_tested) for x in (query, key, value))
    largest = isqrt(_PRODUCT_BOUND // (2 * max(estimate(query.shape[-1]), 1)))
    tests = abs(query.widened()) <= largest, abs(key.widened()) <= largest, abs(value.widened()) < inf
    first, second, third = (test.reduce("and") for test in tests)
    return first & second & third & (query.tracer.number(is_tested) > 0)
