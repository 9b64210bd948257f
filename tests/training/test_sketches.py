"""The laws of sketches: those of any shards add up to that of the whole, and their distance follows the tensors'."""

import itertools
import math
import random

import pytest
import torch

from ci_lib.training.marks import Mark
from ci_lib.training.probes import layouts, sketches

SHAPES = [(), (1,), (13,), (48,), (5, 3), (24, 36), (1, 12, 6), (6, 4, 3, 6), (1200, 600)]


def sketch(tensor, region=None):
    [piece] = sketches.pieces([(["name"], tensor, region or layouts.whole(tuple(tensor.shape)))])
    return torch.tensor(piece.sketch)


def check(whole, parts):
    total = sum(sketch(tensor, region) for tensor, region in parts if region.elements)
    assert (total - sketch(whole)).norm() <= 1e-6 * total.norm()


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_stretches_add_up(shape):
    whole = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    cuts = [0, *sorted(random.Random(0).choices(range(whole.numel() + 1), k=3)), whole.numel()]
    flat = layouts.whole(shape)
    check(
        whole,
        [
            (whole.flatten()[start:end], flat._replace(flat=(start, end)))
            for start, end in zip(cuts, cuts[1:])
        ],
    )


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_blocks_along_any_dimension_add_up(shape):
    whole = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    for (dim, size), blocks, parts in itertools.product(enumerate(shape), (1, 3), (2, 3)):
        if size % (blocks * parts) == 0:
            split = whole.unflatten(dim, (blocks, parts, -1)).unbind(dim + 1)
            own = [
                (part.flatten(dim, dim + 1), Mark("", dim, at, parts, blocks))
                for at, part in enumerate(split)
            ]
            check(whole, [(part, layouts.region_of(part, mark)) for part, mark in own])


def test_one_element_counts_as_much_as_its_norm():
    scale = sketch(torch.randn(1200, 600, generator=torch.Generator().manual_seed(0))).norm() / math.sqrt(
        720_000
    )
    assert 0.8 < scale < 1.4
    for row, column in zip(range(0, 1200, 97), range(0, 600, 43)):
        error = torch.zeros(1200, 600)
        error[row, column] = 1
        assert 0.25 <= sketch(error).norm() <= 2.25


def test_autocast_changes_no_sketch():
    whole = torch.randn(64, 64)
    with torch.autocast("cpu", torch.bfloat16):
        inside = sketch(whole)
    assert torch.equal(inside, sketch(whole))
