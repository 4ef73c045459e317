"""Losses whose decompositions in PyTorch give other values than their eager kernels."""

from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import _reduction, functional

from tensorglass.importers.aten.registry import DECOMPOSITIONS

_MEAN, _SUM = 1, 2


def _multilabel_margin_loss(input: Tensor, target: Tensor, reduction: int = _MEAN) -> Tensor:
    """The loss in which a row's labels end at its first -1. PyTorch's decomposition takes later ones as the class 0."""
    scores, labels = torch.atleast_2d(input), torch.atleast_2d(target)
    classes = scores.shape[1]
    in_range = (labels >= -1) & (labels < classes)
    torch.ops.aten._assert_async.msg(in_range.all(), "a target of multilabel_margin_loss is out of range")

    # The axes of a margin are the row, the label and the class that it competes with.
    is_label = ((labels < 0).cumsum(1) == 0).unsqueeze(2)
    one_hot = labels.unsqueeze(2) == torch.arange(classes, device=labels.device)
    is_chosen = (is_label & one_hot).any(1, keepdim=True)
    margins = 1 - scores.gather(1, labels.clamp_min(0)).unsqueeze(2) + scores.unsqueeze(1)
    losses = torch.where(is_label & ~is_chosen & (margins > 0), margins, 0).sum((1, 2)) / classes
    if reduction == _MEAN:
        return losses.mean()
    return losses.sum() if reduction == _SUM else losses.reshape(input.shape[:-1])


def _functional_multilabel_margin_loss(
    input: Tensor, target: Tensor, size_average: Any = None, reduce: Any = None, reduction: str = "mean"
) -> Tensor:
    if size_average is not None or reduce is not None:
        reduction = _reduction.legacy_get_string(size_average, reduce)
    return _multilabel_margin_loss(input, target, _reduction.get_enum(reduction))


DECOMPOSITIONS[torch.ops.aten.multilabel_margin_loss.default] = _multilabel_margin_loss
_REPLACEMENTS = {
    functional.multilabel_margin_loss: _functional_multilabel_margin_loss,
    torch._C._nn.multilabel_margin_loss: _multilabel_margin_loss,
}


def replace_losses(traced: fx.GraphModule) -> None:
    """Put our losses into one of Dynamo's graphs, since PyTorch would expand its own before it looks in our table."""
    for node in traced.graph.nodes:
        for theirs, ours in _REPLACEMENTS.items():
            if node.target is theirs:
                node.target = ours
                traced.recompile()
