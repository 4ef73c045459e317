"""Decompositions of the fused ops for whole layers of `torch.nn` in inference, for which PyTorch has none."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tensorglass.importers.aten.registry import DECOMPOSITIONS

_MASK_OF_KEYS = 1


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    weights_in: Tensor,
    bias_in: Tensor,
    weights_out: Tensor,
    bias_out: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_attn_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    parts = zip((query, key, value), weights_in.chunk(3), bias_in.chunk(3), strict=True)
    query, key, value = (functional.linear(*part).unflatten(2, (heads, -1)).transpose(1, 2) for part in parts)
    scores = (query / math.sqrt(width // heads)) @ key.mT
    if mask is not None:
        if mask_type == _MASK_OF_KEYS:
            mask = mask[:, None, None]
        scores = scores.masked_fill(mask != 0, -math.inf)
    shares = scores.softmax(3)
    result = functional.linear((shares @ value).transpose(1, 2).flatten(2), weights_out, bias_out)
    if not need_weights:
        return result, None
    return result, shares.mean(1) if average_attn_weights else shares


def _encoder_layer(x: Tensor, width: int, heads: int, *others: Any) -> Tensor:
    projections = others[:4]
    uses_gelu, normalises_first, epsilon = others[4:7]
    # Each of these is a pair of weights and a bias.
    first_norm, second_norm = others[7:9], others[9:11]
    widening, narrowing = others[11:13], others[13:15]
    mask, mask_type = (*others[15:], None, None)[:2]

    def attend(x: Tensor) -> Tensor:
        arguments: tuple[Any, ...] = x, x, x, width, heads, *projections, mask, False, False, mask_type
        return _attention(*arguments)[0]

    def feed_forward(x: Tensor) -> Tensor:
        activation = functional.gelu if uses_gelu else functional.relu
        return functional.linear(activation(functional.linear(x, *widening)), *narrowing)

    for block, (scale, bias) in (attend, first_norm), (feed_forward, second_norm):
        if normalises_first:
            x = x + block(functional.layer_norm(x, [width], scale, bias, epsilon))
        else:
            x = functional.layer_norm(x + block(x), [width], scale, bias, epsilon)
    return x


DECOMPOSITIONS[torch.ops.aten._native_multi_head_attention.default] = _attention
DECOMPOSITIONS[torch.ops.aten._transformer_encoder_layer_fwd.default] = _encoder_layer
