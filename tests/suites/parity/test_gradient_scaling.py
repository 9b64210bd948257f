"""Training with a gradient scaler ends where training without one does."""

import copy

import pytest
import torch

from ci_lib import kit

pytestmark = pytest.mark.ranks(1, reuse=True)

STEPS, OVERFLOWING_STEP = 6, 3
FIRST_SCALE = 256.0


def make_scaler(device):
    settings = {"init_scale": FIRST_SCALE, "growth_interval": 2}
    if device.type == "npu":
        return torch.npu.amp.GradScaler(**settings)
    if hasattr(torch.amp, "GradScaler"):
        return torch.amp.GradScaler(device.type, **settings)
    if device.type == "cpu":
        pytest.skip("torch has a gradient scaler for the CPU from 2.3")
    return torch.cuda.amp.GradScaler(**settings)


@pytest.mark.parametrize(
    "make_optimizer",
    [
        pytest.param(lambda weights: torch.optim.SGD(weights, lr=0.05, momentum=0.9), id="SGD"),
        pytest.param(lambda weights: torch.optim.Adam(weights, lr=0.05), id="Adam"),
    ],
)
def test_scaled_run_matches_its_control(world, make_optimizer):
    scaler = make_scaler(world.device)
    untrained = torch.nn.Sequential(torch.nn.Linear(6, 12), torch.nn.Tanh(), torch.nn.Linear(12, 3))
    scaled, control = (copy.deepcopy(untrained).to(world.device) for _ in range(2))
    optimizer, control_optimizer = make_optimizer(scaled.parameters()), make_optimizer(control.parameters())
    scales = []

    for step in range(STEPS):
        inputs, targets = torch.randn(16, 6).to(world.device), torch.randn(16, 3).to(world.device)
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(scaled(inputs), targets)
        scaler.scale(loss * torch.inf if step == OVERFLOWING_STEP else loss).backward()
        scaler.step(optimizer)
        scaler.update()
        scales.append(scaler.get_scale() / FIRST_SCALE)
        if step != OVERFLOWING_STEP:  # which the scaler must have left out
            control_optimizer.zero_grad()
            torch.nn.functional.mse_loss(control(inputs), targets).backward()
            control_optimizer.step()

    assert scales == [1, 2, 2, 1, 1, 2]  # doubled after two clean steps, halved by the overflow
    for weights, expected, initial in zip(scaled.parameters(), control.parameters(), untrained.parameters()):
        kit.assert_close(weights, expected)
        assert not torch.equal(weights.cpu(), initial)
