"""The fused cross entropy."""

from __future__ import annotations

import torch

from ci_lib.emulator.operators.formulas.table import Tensor, formula, gradients, require, widen


def _loss(
    x: Tensor, target: Tensor, weight: Tensor, reduction: str, ignore_index: int, smoothing: float
) -> Tensor:
    weight = None if weight is None else weight.to(x.dtype)
    loss = torch.nn.functional.cross_entropy(
        x, target.long(), weight, ignore_index=ignore_index, reduction=reduction, label_smoothing=smoothing
    )
    return loss.reshape(-1)  # a sum or a mean has one dimension too


@formula("npu::npu_cross_entropy_loss")
def cross_entropy(
    x: Tensor, target: Tensor, weight: Tensor, reduction: str, ignore_index: int, label_smoothing: float
) -> tuple[Tensor, ...]:
    require(
        x.dim() == 2 and target.shape == x.shape[:1], "The shapes of input and target must be [N, C] and [N]"
    )
    loss = _loss(widen(x), target, weight, reduction, ignore_index, label_smoothing)
    return loss.to(x.dtype), widen(x).log_softmax(1).to(x.dtype), x.new_empty(0), x.new_empty(0)


@formula("npu::npu_cross_entropy_loss_backward")
def cross_entropy_backward(
    grad_loss: Tensor,
    log_prob: Tensor,
    target: Tensor,
    weight: Tensor,
    grad_zloss: Tensor,
    lse_for_zloss: Tensor,
    reduction: str,
    ignore_index: int,
    label_smoothing: float,
) -> Tensor:
    """The two tensors of the z-loss count only with its scale, which is a gap."""

    def loss(x: Tensor) -> Tensor:
        return _loss(x, target, weight, reduction, ignore_index, label_smoothing)

    # Each row of log_prob is that of the input less a constant, and that changes no gradient.
    return gradients(loss, [log_prob], grad_loss.reshape(-1))[0]
