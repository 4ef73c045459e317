"""The fused LSTM and GRU cells that PyTorch uses on a GPU, and their gradients, as plain ops.

The products with the weights have been taken already. The last result of a cell is the workspace for its gradient.
"""

import torch
from torch import Tensor

from tensorglass.importers.aten.registry import DECOMPOSITIONS


def _widened(x: Tensor) -> Tensor:
    """A tensor in f32 or wider, so that half precision rounds only once, as in PyTorch's kernels."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _with_bias(gates: Tensor, bias: Tensor | None) -> Tensor:
    return _widened(gates) if bias is None else _widened(gates) + bias


def _lstm_cell(
    from_input: Tensor,
    from_hidden: Tensor,
    cell: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, ...]:
    gates = _with_bias(from_input, input_bias) + _with_bias(from_hidden, hidden_bias)
    admit, forget, candidate, emit = gates.chunk(4, 1)
    admit, forget, candidate, emit = admit.sigmoid(), forget.sigmoid(), candidate.tanh(), emit.sigmoid()
    new_cell = forget * cell + admit * candidate
    new_hidden = emit * new_cell.tanh()
    workspace = torch.cat([admit, forget, candidate, emit], 1)
    return tuple(x.to(cell.dtype).contiguous() for x in (new_hidden, new_cell, workspace))


def _lstm_cell_backward(
    for_hidden: Tensor | None,
    for_new_cell: Tensor | None,
    cell: Tensor,
    new_cell: Tensor,
    workspace: Tensor,
    has_bias: bool,
) -> tuple[Tensor | None, ...]:
    """The gradients of the gates, of the old cell and of the bias."""
    if for_hidden is None and for_new_cell is None:
        return None, None, None
    admit, forget, candidate, emit = _widened(workspace).chunk(4, 1)
    squashed = _widened(new_cell).tanh()
    for_hidden = torch.zeros_like(squashed) if for_hidden is None else for_hidden
    total = for_hidden * emit * (1 - squashed * squashed)
    if for_new_cell is not None:
        total = total + for_new_cell
    for_each_gate = [
        total * candidate * admit * (1 - admit),
        total * cell * forget * (1 - forget),
        total * admit * (1 - candidate * candidate),
        for_hidden * squashed * emit * (1 - emit),
    ]
    for_gates = torch.cat(for_each_gate, 1).to(cell.dtype)
    for_cell = (total * forget).to(cell.dtype).contiguous()
    return for_gates, for_cell, for_gates.sum(0) if has_bias else None


def _gru_cell(
    from_input: Tensor,
    from_hidden: Tensor,
    hidden: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, ...]:
    input_reset, input_update, input_candidate = _with_bias(from_input, input_bias).chunk(3, 1)
    hidden_reset, hidden_update, hidden_candidate = _with_bias(from_hidden, hidden_bias).chunk(3, 1)
    reset = (input_reset + hidden_reset).sigmoid()
    update = (input_update + hidden_update).sigmoid()
    candidate = (input_candidate + reset * hidden_candidate).tanh()
    new_hidden = candidate + update * (hidden - candidate)
    workspace = torch.cat([reset, update, candidate, hidden, hidden_candidate], 1)
    return tuple(x.to(hidden.dtype).contiguous() for x in (new_hidden, workspace))


def _gru_cell_backward(gradient: Tensor, workspace: Tensor, has_bias: bool) -> tuple[Tensor | None, ...]:
    """The gradients of the cell's five arguments."""
    reset, update, candidate, hidden, hidden_candidate = _widened(workspace).chunk(5, 1)
    for_candidate = gradient * (1 - update) * (1 - candidate * candidate)
    for_update = gradient * (hidden - candidate) * update * (1 - update)
    for_reset = for_candidate * hidden_candidate * reset * (1 - reset)
    for_input_gates = torch.cat([for_reset, for_update, for_candidate], 1).to(workspace.dtype)
    for_hidden_gates = torch.cat([for_reset, for_update, for_candidate * reset], 1).to(workspace.dtype)
    for_hidden = (gradient * update).to(workspace.dtype).contiguous()
    for_biases = (for_input_gates.sum(0), for_hidden_gates.sum(0)) if has_bias else (None, None)
    return for_input_gates, for_hidden_gates, for_hidden, *for_biases


DECOMPOSITIONS[torch.ops.aten._thnn_fused_lstm_cell.default] = _lstm_cell
DECOMPOSITIONS[torch.ops.aten._thnn_fused_lstm_cell_backward_impl.default] = _lstm_cell_backward
DECOMPOSITIONS[torch.ops.aten._thnn_fused_gru_cell.default] = _gru_cell
DECOMPOSITIONS[torch.ops.aten._thnn_fused_gru_cell_backward.default] = _gru_cell_backward
