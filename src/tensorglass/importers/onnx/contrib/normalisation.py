"""Layer norm and RMS norm, fused with a residual sum or with the embeddings of a transformer."""

from tensorglass.importers.onnx.contrib.attention_core import need_rank
from tensorglass.importers.onnx.contrib.definition import contrib, plus_bias
from tensorglass.importers.onnx.contrib.quantised import dequantised
from tensorglass.importers.onnx.registry import standard
from tensorglass.ir import dtypes
from tensorglass.ir.errors import Error
from tensorglass.tracing.library import indexing, normalisation
from tensorglass.tracing.library.maths import wide_float
from tensorglass.tracing.library.movement import need_shape
from tensorglass.tracing.tracer import Traced

_EPSILON = 1e-12


def _inverse_rms(x: Traced, axis: int, epsilon: float) -> Traced:
    wide = wide_float(x)
    mean_square = (wide * wide).mean(range(x.axis(axis), x.rank), keep=True)
    return normalisation.inverse_deviation(mean_square, epsilon).to(dtypes.f32)


@contrib("onnx.SimplifiedLayerNormalization", typed_like=1, statistics=[1])
def _rms_norm(x: Traced, scale: Traced, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> list[Traced]:
    """RMS norm, which ONNX Runtime writes in the main domain although the standard lacks the name."""
    result = standard("RMSNormalization")(x, scale, axis=axis, epsilon=epsilon, stash_type=stash_type)
    return [result, _inverse_rms(x, axis, epsilon)]


@contrib("SkipLayerNormalization", statistics=[1, 2])
def _skip_layer_norm(
    x: Traced, skip: Traced, gamma: Traced, beta: Traced | None, bias: Traced | None, *, epsilon: float = _EPSILON
) -> list[Traced]:
    total = plus_bias(plus_bias(x, skip), bias)
    axes = [total.axis(-1)]
    statistics = [each.to(dtypes.f32) for each in normalisation.statistics(total, axes, epsilon)]
    return [normalisation.layer_norm(total, axes, gamma, beta, epsilon), *statistics, total]


@contrib("SkipSimplifiedLayerNormalization", statistics=[1, 2])
def _skip_rms_norm(
    x: Traced, skip: Traced, gamma: Traced, bias: Traced | None, *, epsilon: float = _EPSILON
) -> list[Traced]:
    total = plus_bias(plus_bias(x, skip), bias)
    inverse = _inverse_rms(total, -1, epsilon)
    mean = x.tracer.full(inverse.shape, 0, inverse.dtype)  # what RMS norm subtracts
    return [normalisation.rms_norm(total, [total.axis(-1)], gamma, epsilon), mean, inverse, total]


def _rows(table: Traced, ids: Traced) -> Traced:
    need_rank(table, 2, "a table of embeddings")
    return indexing.take(table, ids, 0, from_end=False)


def _default_positions(input_ids: Traced) -> Traced:
    need_rank(input_ids, 2, "input_ids")
    return input_ids.tracer.iota([input_ids.shape[1]])


def _mask_index(mask: Traced | None, input_ids: Traced) -> Traced:
    """The number of ones in each row of the mask, which attention takes as the length of that sequence."""
    if mask is None:
        return input_ids.tracer.full(input_ids.shape[:1], 0, dtypes.s32)
    return need_shape(mask, input_ids.shape, "the mask").equals(1).to(dtypes.s32).sum([1])


@contrib("EmbedLayerNormalization", typed_like=2)
def _embed_layer_norm(
    input_ids: Traced,
    segment_ids: Traced | None,
    words: Traced,
    positions: Traced,
    segments: Traced | None,
    gamma: Traced,
    beta: Traced,
    mask: Traced | None,
    position_ids: Traced | None,
    *,
    epsilon: float = _EPSILON,
    mask_index_type: int = 1,
) -> list[Traced]:
    """The attribute `mask_index_type` only tells shape inference whether the second output is used."""
    in_order = _default_positions(input_ids)
    total = plus_bias(_rows(words, input_ids), _rows(positions, in_order if position_ids is None else position_ids))
    if (segment_ids is None) != (segments is None):
        raise Error("segment_ids and their embeddings must be given together")
    if segment_ids is not None and segments is not None:
        total = plus_bias(total, _rows(segments, segment_ids))
    return [normalisation.layer_norm(total, [2], gamma, beta, epsilon), _mask_index(mask, input_ids), total]


@contrib("QEmbedLayerNormalization", typed_like=8)
def _quantised_embed_layer_norm(
    input_ids: Traced,
    segment_ids: Traced | None,
    words: Traced,
    positions: Traced,
    segments: Traced | None,
    gamma: Traced,
    beta: Traced,
    mask: Traced | None,
    word_scale: Traced,
    position_scale: Traced,
    segment_scale: Traced | None,
    gamma_scale: Traced,
    beta_scale: Traced,
    word_zero: Traced,
    position_zero: Traced,
    segment_zero: Traced | None,
    gamma_zero: Traced,
    beta_zero: Traced,
    *,
    epsilon: float = _EPSILON,
) -> list[Traced]:
    position_rows = dequantised(_rows(positions, _default_positions(input_ids)), position_scale, position_zero)
    total = plus_bias(dequantised(_rows(words, input_ids), word_scale, word_zero), position_rows)
    if segment_ids is not None:
        if segments is None or segment_scale is None:
            raise Error("segment_ids need their embeddings and a scale")
        total = plus_bias(total, dequantised(_rows(segments, segment_ids), segment_scale, segment_zero))
    gamma = dequantised(gamma, gamma_scale, gamma_zero)
    beta = dequantised(beta, beta_scale, beta_zero)
    return [normalisation.layer_norm(total, [2], gamma, beta, epsilon), _mask_index(mask, input_ids)]
