"""The cells from which torch builds an LSTM or a GRU on a device."""

from __future__ import annotations

import torch

from ci_lib.emulator.operators.formulas.table import Tensor, formula, widen


def _biased(gates: Tensor, bias: Tensor) -> Tensor:
    return widen(gates) if bias is None else widen(gates) + bias


@formula("aten::_thnn_fused_lstm_cell")
def lstm_cell(
    input_gates: Tensor, hidden_gates: Tensor, cx: Tensor, input_bias: Tensor, hidden_bias: Tensor
) -> tuple[Tensor, ...]:
    """The third result has the four gates, for the backward pass."""
    i, f, g, o = (_biased(input_gates, input_bias) + _biased(hidden_gates, hidden_bias)).chunk(4, 1)
    i, f, g, o = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
    cy = f * cx + i * g
    return tuple(tensor.to(cx.dtype) for tensor in (o * cy.tanh(), cy, torch.cat([i, f, g, o], 1)))


@formula("aten::_thnn_fused_lstm_cell_backward_impl")
def lstm_cell_backward(
    grad_hy: Tensor, grad_cy: Tensor, cx: Tensor, cy: Tensor, workspace: Tensor, has_bias: bool
) -> tuple[Tensor, ...]:
    i, f, g, o = widen(workspace).chunk(4, 1)
    d_hy, d_cy = (torch.zeros_like(i) if grad is None else widen(grad) for grad in (grad_hy, grad_cy))
    squashed = widen(cy).tanh()
    d_cy = d_cy + d_hy * o * (1 - squashed.square())
    parts = [
        d_cy * g * i * (1 - i),
        d_cy * cx * f * (1 - f),
        d_cy * i * (1 - g * g),
        d_hy * squashed * o * (1 - o),
    ]
    d_gates = torch.cat(parts, 1).to(cx.dtype)
    return d_gates, (d_cy * f).to(cx.dtype), d_gates.sum(0) if has_bias else None


@formula("aten::_thnn_fused_gru_cell")
def gru_cell(
    input_gates: Tensor, hidden_gates: Tensor, hx: Tensor, input_bias: Tensor, hidden_bias: Tensor
) -> tuple[Tensor, Tensor]:
    input_r, input_z, input_n = _biased(input_gates, input_bias).chunk(3, 1)
    hidden_r, hidden_z, hidden_n = _biased(hidden_gates, hidden_bias).chunk(3, 1)
    r, z = (input_r + hidden_r).sigmoid(), (input_z + hidden_z).sigmoid()
    n = (input_n + r * hidden_n).tanh()
    return (n + z * (hx - n)).to(hx.dtype), torch.cat([r, z, n, widen(hx), hidden_n], 1).to(hx.dtype)


@formula("aten::_thnn_fused_gru_cell_backward")
def gru_cell_backward(grad_hy: Tensor, workspace: Tensor, has_bias: bool) -> tuple[Tensor, ...]:
    r, z, n, hx, hidden_n = widen(workspace).chunk(5, 1)
    d_n = grad_hy * (1 - z) * (1 - n * n)
    d_r, d_z = d_n * hidden_n * r * (1 - r), grad_hy * (hx - n) * z * (1 - z)
    d_input, d_hidden = (torch.cat([d_r, d_z, last], 1).to(grad_hy.dtype) for last in (d_n, d_n * r))
    biases = (d_input.sum(0), d_hidden.sum(0)) if has_bias else (None, None)
    return d_input, d_hidden, (grad_hy * z).to(grad_hy.dtype), *biases
