"""Streams, the allocator and copies, on one emulated chip."""

import threading

import pytest
import torch

npu = torch.npu


@pytest.fixture(autouse=True)
def side():
    yield npu.Stream()
    npu.synchronize()


def ones(*shape):
    return torch.ones(*shape, device="npu")


def pinned(size):
    return torch.zeros(size).pin_memory()


def test_reused_under_another_stream(side, fixed):
    """({then}) writes reused memory that sum ({first}) may still be reading on another stream"""
    npu.empty_cache()
    scores = ones(1 << 20)
    side.wait_stream(npu.current_stream())
    with npu.stream(side):
        scores.sum()  # first
    if fixed:
        scores.record_stream(side)
    del scores
    torch.zeros(1 << 20, device="npu")  # then


def test_side_stream_starts_early(side, fixed):
    """race: sum ({then}) reads memory that mul ({first}) may still be writing on another stream"""
    gradient = ones(8) * 2  # first
    if fixed:
        side.wait_stream(npu.current_stream())
    with npu.stream(side):
        gradient.sum()  # then


def test_event_is_recorded_early(side, fixed):
    """race: sum ({then}) reads memory that add_ ({first})"""
    total, done = ones(8), npu.Event()
    side.wait_stream(npu.current_stream())
    with npu.stream(side):
        done.record()
        total.add_(1)  # first
        if fixed:
            done.record()
    done.wait()
    total.sum()  # then


def test_interleaved_columns(side, fixed):
    """({then}) writes memory that | ({first}) may still be writing on another stream"""
    table, column = ones(400, 6), ones(400)
    side.wait_stream(npu.current_stream())
    with npu.stream(side):
        table[:, 2].copy_(column)  # first
    (table[:, 1::2] if fixed else table[399, ::2]).mul_(2)  # then


@pytest.mark.parametrize("read", [torch.sum, torch.Tensor.tolist])
def test_reads_a_copy(read, fixed):
    """race: the host ({then}) reads memory that a copy ({first}) may still be writing"""
    counts = ones(8).to("cpu", non_blocking=True)  # first
    if fixed:
        npu.current_stream().synchronize()
    read(counts)  # then


def test_reads_a_copy_with_numpy(fixed):
    """race: the host ({then}) reads memory that a copy ({first}) may still be writing"""
    counts, arrived = ones(8).to("cpu", non_blocking=True).numpy(), npu.Event()  # first
    arrived.record()
    while fixed and not arrived.query():
        pass
    assert counts[5] == 1  # then


def test_refills_a_copy(fixed):
    """race: the host ({then}) writes memory that a copy ({first}) may still be reading"""
    staging, tokens = pinned(8), ones(8)
    array = staging.numpy()
    tokens.copy_(staging, non_blocking=True)  # first
    staging.sum()
    if fixed:
        tokens.sum().item()
    array[2] = 7  # then


def test_waits_for_the_wrong_stream(side, fixed):
    """race: the host ({then}) reads memory that a copy ({first})"""
    with npu.stream(side):
        counts = ones(1).to("cpu", non_blocking=True)  # first
    (side if fixed else npu.current_stream()).synchronize()
    counts.item()  # then


def test_halves_of_one_page(fixed):
    """race: the host ({then}) writes memory that a copy ({first})"""
    staging, tokens = pinned(64), ones(32)
    tokens.copy_(staging[32:], non_blocking=True)  # first
    staging[:32].fill_(1)
    staging[31 if fixed else 32] = 2  # then


def test_reads_on_another_thread(fixed):
    """race: the host ({then}) reads memory that a copy ({first})"""
    counts, arrived = ones(8).to("cpu", non_blocking=True), npu.Event()  # first
    arrived.record()

    def report():
        if fixed:
            arrived.synchronize()
        counts.sum()  # then

    thread = threading.Thread(target=report)
    thread.start()
    thread.join()


def test_pinned_blocks_are_recycled():
    addresses = set()
    for step in range(1500):
        staging = torch.full((4,), float(step)).pin_memory()
        addresses.add(staging.data_ptr())
        last = staging.to("npu", non_blocking=True)
    assert last[0] == 1499
    assert len(addresses) < 1100


def test_backward_follows_the_streams(side):
    weight = ones(8).requires_grad_()
    side.wait_stream(npu.current_stream())
    with npu.stream(side):
        hidden = (weight * 2).tanh()
    npu.current_stream().wait_stream(side)
    hidden.sum().backward()
    assert weight.grad.sum() > 0
