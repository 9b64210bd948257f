"""Users' references, from conftest.py. Every test here passes."""

import subprocess
import sys

import pytest
import torch
import torch.multiprocessing as mp
import torch_npu


def refuse(*args):
    raise AssertionError("this kernel needs a chip")


# What an extension would do, and later than conftest.py.
torch.library.define("my_ops::scale", "(Tensor self, float factor=3.0, *, bool fast=False) -> Tensor")
torch.library.impl("my_ops::scale", "PrivateUse1", refuse)
torch.library.impl("my_ops::scale", "CPU", lambda x, factor=3.0: -x)
torch.library.register_autograd(
    "my_ops::scale",
    lambda ctx, grad: (torch.ops.my_ops.scale(grad, ctx.factor), None),
    setup_context=lambda ctx, inputs, output, keyword_only_inputs: setattr(ctx, "factor", inputs[1]),
)
torch.library.define("my_ops::double_", "(Tensor(a!) x) -> ()")


def scales(rank=0):
    x = torch.ones(2, device="npu", requires_grad=True)
    result = torch.ops.my_ops.scale(x)
    result.sum().backward()
    assert (result.device.type, result.tolist(), x.grad.tolist()) == ("npu", [3, 3], [3, 3])


def test_a_reference_stands_for_the_devices_kernel():
    scales()


def test_the_cpu_keeps_its_own_kernel():
    assert torch.ops.my_ops.scale(torch.ones(1)).item() == -1


def test_a_reference_may_write_to_its_argument():
    x = torch.ones(4).npu()
    torch.ops.my_ops.double_(x[1:3])
    assert x.tolist() == [1, 2, 2, 1]


def test_a_reference_fills_a_gap():
    assert torch_npu.npu_iou(torch.ones(1).npu(), torch.ones(1).npu()).item() == 2


def test_a_reference_may_use_autograd():
    logits = torch.zeros(1, 2, device="npu", requires_grad=True)
    torch_npu.npu_softmax_cross_entropy_with_logits(logits, torch.tensor([[1.0, 0.0]]).npu()).sum().backward()
    assert logits.grad.tolist() == [[-0.5, 0.5]]


@pytest.mark.ranks(2)
def test_on_marked_ranks():
    scales()


def test_on_spawned_ranks():
    mp.spawn(scales, nprocs=2)


def test_in_a_program_that_knows_nothing_of_pytest():
    program = "import torch, torch_npu; x = torch.ones(1).npu(); print(torch_npu.npu_iou(x, x).item())"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split()[-1] == "2.0"
