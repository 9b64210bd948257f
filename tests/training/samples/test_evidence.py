"""Nothing passes for lack of evidence. A docstring is "passed", or the start of the headline."""

import os
import random

import pytest
import torch
from torch import nn

one_rank = pytest.mark.trains_like(ranks=1)


def fit(model=None, steps=2, scale=1.0):
    torch.manual_seed(0)
    model = model or nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(steps):
        optimizer.zero_grad()
        (model(torch.ones(4)).square().sum() * scale).backward()
        optimizer.step()


@pytest.mark.ranks(2, 3, reuse=True)
@one_rank
def test_sizes_share_a_reference(world):
    """passed"""
    with open(os.path.join(os.environ["SCRATCH"], "sizes"), "a") as file:
        file.write(str(world.size) if world.rank == 0 else "")
    fit()


@one_rank
def test_no_step(world):
    """the test made no optimizer step"""
    fit(steps=world.size % 2)


@one_rank
def test_one_rank_stops_early(world):
    """step 2: rank 1 made 1 step, and rank 0 made 2"""
    fit(steps=2 - world.rank)


@one_rank
def test_the_reference_fails(world):
    """cannot compare with the run on 1 rank, which has failed: rank 0: ZeroDivisionError"""
    fit(steps=1 // (world.size - 1))


@one_rank
def test_the_reference_skips(world):
    """cannot compare with the run on 1 rank: it gave no result (needs two)"""
    if world.size < 2:
        pytest.skip("needs two")
    fit()


@one_rank
def test_the_reference_is_random(world):
    """cannot compare with the run on 1 rank: the reference is not repeatable: at step 1"""
    fit(scale=2 ** random.SystemRandom().uniform(-30, 3))


@pytest.mark.xfail(strict=True, reason="known")
@one_rank
def test_an_expected_difference(world):
    """expected failure: known"""
    fit(scale=world.size)
