"""The contrib ops for attention: their projections, masks and caches of keys and values."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

from tensorglass.importers.onnx.arguments import scalar
from tensorglass.importers.onnx.contrib.attention_core import attend, equal_share, merge_heads, need_rank, split_heads
from tensorglass.importers.onnx.contrib.definition import contrib, plus_bias
from tensorglass.importers.onnx.contrib.quantised import integer_matmul_to_float
from tensorglass.importers.onnx.contrib.rotary import rotate
from tensorglass.ir import dtypes
from tensorglass.ir.errors import Error
from tensorglass.ir.sizes import Size
from tensorglass.tracing.library import indexing, linalg
from tensorglass.tracing.library.movement import need_shape
from tensorglass.tracing.tracer import Traced, concatenate, select, stack

_MASK_FILTER_VALUE = -10000.0
_PLAIN_ATTENTION = {"do_rotary": 0, "rotary_embedding_dim": 0, "past_present_share_buffer": 0}


def _split_features(x: Traced, widths: Sequence[Size], name: str) -> list[Traced]:
    """Consecutive parts of the last axis, which must add up to all of it."""
    x = need_shape(x, [*x.shape[:-1], sum(widths)], name)
    bounds: list[Size] = [0, *accumulate(widths)]
    return [x.slice(x.rank - 1, start, stop) for start, stop in pairwise(bounds)]


# Attention with a padding mask, and a cache that grows by concatenation


def _unmasked(mask: Traced, batch: Size, queries: Size, keys: Size) -> Traced:
    """Where a padding mask of any form lets a query see a key, shaped to broadcast to the scores."""
    if mask.rank == 3:
        return need_shape(mask, [batch, queries, keys], "a mask with 3 axes").unsqueeze(1) > 0
    if mask.rank == 2:
        return mask.stretch([batch, keys]).unsqueeze(1, 2) > 0
    if mask.rank != 1:
        raise Error(f"a mask with {mask.rank} axes is not supported")
    positions = mask.tracer.iota([keys], 0, mask.dtype)
    if mask.tracer.assume.equal(mask.size, batch, guess=True):
        return positions < mask.reshape([batch, 1, 1, 1])
    bounds = need_shape(mask, [2 * batch], "a mask of ends and starts").reshape([2, batch, 1, 1, 1])
    return (positions < indexing.at(bounds, 0, 0)) & (positions >= indexing.at(bounds, 0, 1))


def _appended(past: Traced, new: Traced) -> Traced:
    need_rank(past, 4, "the past keys and values")
    batch, heads, _, features = new.shape
    return concatenate([need_shape(past, [batch, heads, past.shape[2], features], "the past"), new], 2)


def _masked_attention(
    heads: Sequence[Traced],
    past: Sequence[Traced],
    mask: Traced | None,
    bias: Traced | None,
    scale: float,
    mask_filter_value: float,
    unidirectional: int,
) -> list[Traced]:
    """The output and the present keys and values, from the heads of the query, key and value, and any past two."""
    query, key, value = heads
    tracer = query.tracer
    past_length: Size = 0
    if past:
        key, value = _appended(past[0], key), _appended(past[1], value)
        past_length = past[0].shape[2]
    batch, _, queries, _ = query.shape
    keys = key.shape[2]
    if bias is not None:
        need_rank(bias, 4, "attention_bias")
    if mask is not None:
        # Padding lowers a score by a finite amount, so a row that is all padding still attends.
        penalty = select(_unmasked(mask, batch, queries, keys), query.like(0), mask_filter_value)
        bias = penalty if bias is None else bias + penalty
    visible = None
    if unidirectional and not tracer.assume.equal(queries, 1):
        if not tracer.assume.fits(keys, past_length + queries):  # ONNX Runtime would let the last query see them all
            raise Error("unidirectional is not supported with more new keys than queries")
        visible = tracer.iota([queries, keys], 1) <= tracer.iota([queries, keys], 0) + past_length
    return [merge_heads(attend(query, key, value, scale=scale, bias=bias, visible=visible)), key, value]


def _packed_attention(
    projected: Traced,
    mask: Traced | None,
    past: Traced | None,
    bias: Traced | None,
    num_heads: int,
    widths: Sequence[int],
    scale: float,
    mask_filter_value: float,
    unidirectional: int,
) -> list[Traced]:
    """Attention on a query, key and value that lie side by side. The past and the present stack keys and values."""
    need_rank(projected, 3, "the input")
    if len(widths) not in (0, 3) or min(widths, default=1) <= 0:
        raise Error("qkv_hidden_sizes must be three positive numbers")
    parts = _split_features(projected, widths or [projected.shape[2] // 3] * 3, "the projection")
    heads = [split_heads(part, num_heads) for part in parts]
    pasts = []
    if past is not None:
        past = need_shape(past, [2, *past.shape[1:]], "past")
        pasts = [indexing.at(past, 0, index) for index in range(2)]
    output, key, value = _masked_attention(heads, pasts, mask, bias, scale, mask_filter_value, unidirectional)
    return [output, stack([key, value], 0)] if key.shape == value.shape else [output]


@contrib("Attention", only=_PLAIN_ATTENTION, refused_inputs=["past_sequence_length"])
def _attention(
    x: Traced,
    weights: Traced,
    bias: Traced | None,
    mask_index: Traced | None,
    past: Traced | None,
    attention_bias: Traced | None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
    scale: float = 0,
    mask_filter_value: float = _MASK_FILTER_VALUE,
    unidirectional: int = 0,
) -> list[Traced]:
    need_rank(weights, 2, "the weights")
    projected = plus_bias(linalg.matmul(x, weights), bias)
    settings = scale, mask_filter_value, unidirectional
    return _packed_attention(projected, mask_index, past, attention_bias, num_heads, qkv_hidden_sizes, *settings)


@contrib("QAttention", typed_like=2, only=_PLAIN_ATTENTION)
def _quantised_attention(
    x: Traced,
    weights: Traced,
    bias: Traced,
    input_scale: Traced,
    weight_scale: Traced,
    mask_index: Traced | None,
    input_zero: Traced | None,
    weight_zero: Traced | None,
    past: Traced | None,
    *,
    num_heads: int,
    scale: float = 0,
    mask_filter_value: float = _MASK_FILTER_VALUE,
    unidirectional: int = 0,
) -> list[Traced]:
    need_rank(weights, 2, "the weights")
    projected = integer_matmul_to_float(x, weights, input_scale, weight_scale, input_zero, weight_zero, bias)
    return _packed_attention(projected, mask_index, past, None, num_heads, (), scale, mask_filter_value, unidirectional)


@contrib("MultiHeadAttention", refused_inputs=["past_sequence_length", "cache_indirection"])
def _multi_head_attention(
    query: Traced,
    key: Traced,
    value: Traced,
    bias: Traced | None,
    key_padding_mask: Traced | None,
    attention_bias: Traced | None,
    past_key: Traced | None,
    past_value: Traced | None,
    *,
    num_heads: int,
    scale: float = 0,
    mask_filter_value: float = _MASK_FILTER_VALUE,
    unidirectional: int = 0,
) -> list[Traced]:
    need_rank(query, 3, "the query")
    if key.rank not in (3, 4) or value.rank != key.rank:
        raise Error("the key and the value must both have 3 axes, or both 4")
    is_split = key.rank == 4  # as in cross-attention, where they come from a cache and have their biases already
    parts = [query, key, value]
    if bias is not None:
        value_width = num_heads * value.shape[3] if is_split else value.shape[2]
        biases = _split_features(bias, [query.shape[2], query.shape[2], value_width], "the bias")
        parts = [part if part.rank == 4 else plus_bias(part, own) for part, own in zip(parts, biases, strict=True)]
    heads = [part if part.rank == 4 else split_heads(part, num_heads) for part in parts]
    past = _both_or_neither(past_key, past_value, "past_key and past_value")
    if past and is_split:
        raise Error("past_key is not supported together with a key of 4 axes")
    return _masked_attention(heads, past, key_padding_mask, attention_bias, scale, mask_filter_value, unidirectional)


def _both_or_neither(first: Traced | None, second: Traced | None, names: str) -> list[Traced]:
    given = [each for each in (first, second) if each is not None]
    if len(given) == 1:
        raise Error(f"{names} must be given together")
    return given


# Grouped-query attention, in which each sequence has a length of its own and the cache may have room to spare


def _updated_cache(past: Traced | None, new: Traced, positions: Traced, capacity: Size) -> Traced:
    """A cache that has the past up to the first of each sequence's positions, and `new` at those.

    The unused rows after them are zeros, but stay as they are in a donated cache. ONNX Runtime does likewise, when the
    past and the present share a buffer.
    """
    tracer = new.tracer
    batch, heads, length, features = new.shape
    if past is None:
        cache = tracer.full([batch, heads, capacity, features], 0, new.dtype)
    else:
        cache = need_shape(past, [batch, heads, past.shape[2], features], "the past")
        missing = capacity - past.shape[2]
        if not _is_donated(past):
            padded = cache.pad([(0, 0), (0, 0), (0, missing), (0, 0)])
            cache = _zeroed_from(padded, positions.slice(1, 0, 1))
        elif missing != 0:
            cache = concatenate([cache, tracer.full([batch, heads, missing, features], 0, past.dtype)], 2)
    rows = new.move(2, 1).to(cache.dtype)
    return indexing.scatter(cache, [0, 2], [tracer.iota([batch, length]), positions], rows)


def _is_donated(past: Traced | None) -> bool:
    return past is not None and past.node.op == "parameter" and bool(past.node.attributes.get("donated"))


def _zeroed_from(cache: Traced, ends: Traced) -> Traced:
    """A cache with zeros from each sequence's end on. `ends` has the shape [batch, 1]."""
    is_used = cache.tracer.iota([cache.shape[2], 1]) < ends.unsqueeze(2, 3)
    return select(is_used, cache, 0)


@contrib(
    "GroupQueryAttention",
    only={
        "causal": 1,
        "qk_output": 0,
        "sliding_window_cache": 0,
        "k_quant_type": "NONE",
        "v_quant_type": "NONE",
        "kv_cache_bit_width": 0,
    },
    refused_inputs=["k_scale", "v_scale", "q_norm_weight", "k_norm_weight", "query_seqlens"],
    caches=[3, 4],
)
def _group_query_attention(
    query: Traced,
    key: Traced | None,
    value: Traced | None,
    past_key: Traced | None,
    past_value: Traced | None,
    seqlens_k: Traced,
    total_sequence_length: Traced,
    cos_cache: Traced | None,
    sin_cache: Traced | None,
    position_ids: Traced | None,
    attention_bias: Traced | None,
    head_sink: Traced | None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0,
    softcap: float = 0,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = -1,
) -> list[Traced]:
    tracer = query.tracer
    query, key, value = _grouped_heads(query, key, value, num_heads, kv_num_heads)
    batch, _, length, _ = query.shape
    past_length: Size = 0
    for past in _both_or_neither(past_key, past_value, "past_key and past_value"):
        need_rank(past, 4, "the past keys and values")
        past_length = past.shape[2]
    (total,) = scalar(total_sequence_length, "total_sequence_length").sizes()
    if not (tracer.assume.fits(1, length) and tracer.assume.fits(length, total)):
        raise Error("the query must have from 1 to total_sequence_length positions")
    capacity = past_length if tracer.assume.at_most(total, past_length, guess=False) else total

    # A sequence that is shorter than the query is a prompt with padding on the right.
    ends = need_shape(seqlens_k.reshape([seqlens_k.size]), [batch], "seqlens_k").to(dtypes.s64).unsqueeze(1) + 1
    is_valid = (ends >= 1) & (ends <= total) & (ends <= past_length + length)
    ends = tracer.require(ends, is_valid, "seqlens_k is negative, or beyond total_sequence_length or the cache")
    positions = (ends - length).maximum(0) + tracer.iota([length])

    if do_rotary:
        if cos_cache is None or sin_cache is None:
            raise Error("do_rotary needs cos_cache and sin_cache")
        angles = positions if position_ids is None else _given_positions(position_ids, batch, length, total)
        query, key = (rotate(x, angles, cos_cache, sin_cache, rotary_interleaved) for x in (query, key))
    key = _updated_cache(past_key, key, positions, capacity)
    value = _updated_cache(past_value, value, positions, capacity)

    visible = _causal_window(positions.minimum(ends - 1), total, local_window_size)
    if attention_bias is not None:
        need_rank(attention_bias, 4, "attention_bias")
    if head_sink is None and smooth_softmax == 1:
        head_sink = tracer.full([num_heads], 0, query.dtype)
    keys, values = key.slice(2, 0, total), value.slice(2, 0, total)
    if _is_donated(past_value) and total != length:  # or else every row is new
        # Unused rows may hold anything. The mask hides their keys, but a NaN value would survive its weight of 0.
        values = _zeroed_from(values, ends.maximum(length))
    output = attend(
        query, keys, values, scale=scale, softcap=softcap, bias=attention_bias, visible=visible, sinks=head_sink
    )
    return [merge_heads(output), key, value]


def _grouped_heads(query: Traced, key: Traced | None, value: Traced | None, heads: int, kv_heads: int) -> list[Traced]:
    """The heads of the query, the key and the value. Without the last two, the query holds all three."""
    need_rank(query, 3, "the query")
    counts = [heads, kv_heads, kv_heads]
    equal_share(query, heads, kv_heads)
    parts = [query, *_both_or_neither(key, value, "the key and the value")]
    if len(parts) == 1:
        features = equal_share(query, query.shape[2], sum(counts))
        parts = _split_features(query, [count * features for count in counts], "a packed query")
    query, key, value = map(split_heads, parts, counts)
    batch, _, length, features = query.shape
    shape = [batch, kv_heads, length, features]
    return [query, need_shape(key, shape, "the key's heads"), need_shape(value, shape, "the value's heads")]


def _given_positions(position_ids: Traced, batch: Size, length: Size, total: Size) -> Traced:
    """The positions by which to rotate. A first prompt counts on from the first element of `position_ids`."""
    position_ids = need_shape(position_ids, [batch, length], "position_ids").to(dtypes.s64)
    if not position_ids.tracer.assume.equal(length, total):
        return position_ids
    return position_ids.slice(0, 0, 1).slice(1, 0, 1) + position_ids.tracer.iota([length])


def _causal_window(positions: Traced, keys: Size, window: int) -> Traced:
    """Whether the query at each position sees each key: itself and those before it, up to `window` in all."""
    if window == 0 or window < -1:
        raise Error("local_window_size must be positive, or -1")
    distances = positions.unsqueeze(1, 3) - positions.tracer.iota([keys])
    return distances >= 0 if window == -1 else (distances >= 0) & (distances < window)
