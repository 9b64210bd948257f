"""References as a user would give them."""

import torch

from ci_lib.emulator import reference


@reference("my_ops::scale")
def scale(x, factor):
    return x * factor


@reference("my_ops::double_")
def double(x):
    x.mul_(2)


@reference("npu_iou")
def iou(boxes, others):
    return boxes + others


@reference("npu_softmax_cross_entropy_with_logits")
def soft_loss(logits, labels):
    return -(logits.log_softmax(1) * labels).sum(1)


@reference("npu_softmax_cross_entropy_with_logits_backward")
def soft_loss_backward(grad, logits, labels):
    with torch.enable_grad():
        return torch.autograd.grad(soft_loss(logits.requires_grad_(), labels), logits, grad)[0]
