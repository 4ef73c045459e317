"""Rotary position embeddings (RoPE), from tables of cosines and sines."""

from tensorglass.importers.onnx.contrib.attention_core import equal_share, merge_heads, need_rank, split_heads
from tensorglass.importers.onnx.contrib.definition import contrib
from tensorglass.ir import dtypes
from tensorglass.ir.errors import Error
from tensorglass.tracing.library import indexing
from tensorglass.tracing.library.movement import need_shape
from tensorglass.tracing.tracer import Traced, concatenate, stack


def rotate(x: Traced, positions: Traced, cos_cache: Traced, sin_cache: Traced, interleaved: int) -> Traced:
    """Rotate pairs of features of [batch, heads, positions, features], one pair for each column of the tables.

    A pair is two neighbours if `interleaved`, and otherwise one feature from each half of those that are rotated.
    """
    batch, heads, length, features = x.shape
    need_rank(cos_cache, 2, "cos_cache")
    sin_cache = need_shape(sin_cache, cos_cache.shape, "sin_cache")
    pairs = cos_cache.shape[1]
    if not x.tracer.assume.fits(2 * pairs, features):
        raise Error(f"cos_cache rotates {2 * pairs} features, but a head has only {features}")
    positions = positions.stretch([batch, length])
    cos, sin = (indexing.take(table, positions, 0, from_end=False).unsqueeze(1) for table in (cos_cache, sin_cache))

    pair_axis = 4 if interleaved else 3
    paired = x.slice(3, 0, 2 * pairs).reshape([batch, heads, length, *([pairs, 2] if interleaved else [2, pairs])])
    real, imaginary = (indexing.at(paired, pair_axis, index) for index in range(2))
    rotated = stack([real * cos - imaginary * sin, imaginary * cos + real * sin], pair_axis)
    rotated = rotated.reshape([batch, heads, length, 2 * pairs])
    if features == 2 * pairs:
        return rotated
    return concatenate([rotated, x.slice(3, 2 * pairs, features)], 3)


@contrib("RotaryEmbedding", only={"is_packed_batching": 0, "scale": 1})
def _rotary_embedding(
    x: Traced,
    position_ids: Traced,
    cos_cache: Traced,
    sin_cache: Traced,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Traced:
    need_rank(cos_cache, 2, "cos_cache")
    if x.rank not in (3, 4):
        raise Error("the input must have 3 or 4 axes")
    if x.rank == 4:
        heads = x
    elif rotary_embedding_dim:
        heads = split_heads(x, num_heads)
    else:
        heads = split_heads(x, equal_share(x, x.shape[2], 2 * cos_cache.shape[1]))
    _, _, length, features = heads.shape
    cos_cache = need_shape(cos_cache, [cos_cache.shape[0], (rotary_embedding_dim or features) // 2], "cos_cache")
    positions = position_ids
    if position_ids.rank < 2:  # just the first position
        first = need_shape(position_ids.reshape([position_ids.size]), [1], "position_ids with one axis")
        positions = x.tracer.iota([length]) + first.to(dtypes.s64)
    rotated = rotate(heads, positions, cos_cache, sin_cache, interleaved)
    return rotated if x.rank == 4 else merge_heads(rotated)
