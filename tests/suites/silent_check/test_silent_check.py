"""torch_npu's check for silent corruption inspects what is communicated in the backward phase.

A buffer that is about to be overwritten may hold anything, and NaN there must not set it off.
"""

import os

import pytest
import torch
import torch.distributed as dist

from ci_lib import kit

pytestmark = pytest.mark.ranks

CHECKS = ["aclnnSilentCheck", "aclnnSilentCheckV2"]


@pytest.fixture(autouse=True)
def _check_is_on(world):
    # Without the variable these would be plain broadcasts, and would pass. torch_npu reads it only once.
    if world.backend == "hccl" and os.environ.get("NPU_ASD_ENABLE") != "2":
        pytest.fail("Set NPU_ASD_ENABLE=2 before the run, as `ci-lib run silent-check` does.", pytrace=False)


def broadcast_over_nan(world, dtype):
    for source in range(world.size):
        sent = (torch.arange(12.0).reshape(3, 4) + source).to(dtype)
        buffer = sent.clone() if world.rank == source else torch.full_like(sent, torch.nan)
        buffer = buffer.to(world.device)
        # Only what is sent may be inspected.
        with kit.assert_operators(ran="c10d::broadcast_", not_ran=() if world.rank == source else CHECKS):
            dist.broadcast(buffer, source)
            received = buffer.cpu()
        kit.assert_close(received, sent, rtol=0, atol=0)


def test_broadcast_from_a_gradient_hook(world):
    """The same traffic on any backend, from inside a real backward pass."""
    calls = []
    weight = torch.ones(1, requires_grad=True)
    weight.register_hook(lambda _: calls.append(broadcast_over_nan(world, torch.float32)))
    weight.sum().backward()
    assert len(calls) == 1


@pytest.mark.requires(backend="hccl")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])
def test_broadcast_while_the_check_watches(world, dtype):
    import torch_npu

    # What torch_npu's own module hooks declare when a training step reaches its backward pass.
    torch_npu._C._npu_set_module_train_state("train")
    torch_npu._C._npu_set_call_state("backward")
    try:
        broadcast_over_nan(world, dtype)
        # Without this, a check that never ran would pass for one that inspects only what is sent.
        with torch.autograd.profiler.profile() as profile:
            for source in range(world.size):
                dist.broadcast(sent := torch.ones(12, dtype=dtype).to(world.device), source)
                sent.cpu()
        ran = {event.name for event in profile.function_events}
        assert ran & set(CHECKS), "the check did not run on what this rank sent"
    finally:
        torch_npu._C._npu_set_call_state("forward")
        torch_npu._C._npu_set_module_train_state("infer")
