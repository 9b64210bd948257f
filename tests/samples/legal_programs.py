"""Generated programs with threads, asynchronous calls and late ranks. The sums prove that each one is legal.

All ranks follow one order of operations, so that none can wait for ever. Each picks its own way to make a call.
`SEEDS` names the programs. With `SPOILED`, one rank changes one reduce op, which the check must find.
"""

import functools
import os
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

from ci_lib.model.timers import SETTLE_SECONDS, TICK_SECONDS

SIZE, STEPS = 3, 16
MEMBERS = [(0, 1, 2), (2, 1, 0), (0, 1), (1, 2)]
BRIEF = 1.2 * TICK_SECONDS  # more than the supervisor's pause between readings
LONG = 1.75 * SETTLE_SECONDS  # more than an alarm takes
KINDS = ("all_reduce", "all_reduce", "broadcast", "all_gather") * 3 + ("message", "message", "barrier")


def prepare(world, step, kind, members, group):
    """Return a function that makes the call and returns its work, the call's output, and the right value."""
    first, second = members[:2]
    value = torch.full((step + 1,), float(world.rank)).to(world.device)
    options = {"group": group, "async_op": True}
    if kind == "all_reduce":
        return functools.partial(dist.all_reduce, value, **options), value, sum(members)
    if kind == "broadcast":
        return functools.partial(dist.broadcast, value, first, **options), value, first
    if kind == "all_gather":
        values = [torch.zeros(step + 1).to(world.device) for _ in members]
        return functools.partial(dist.all_gather, values, value, **options), values[-1], max(members)
    if kind == "barrier" or world.rank not in (first, second):
        return functools.partial(dist.barrier, **options) if kind == "barrier" else None, value, world.rank
    call, peer = (dist.isend, second) if world.rank == first else (dist.irecv, first)
    return functools.partial(call, value, peer, group, tag=step), value, first


def in_backward(world, call):
    """On a device, autograd has a thread of its own."""
    works, (leaf, output, gradient) = [], (torch.ones(1).to(world.device) for _ in range(3))

    class Call(torch.autograd.Function):
        @staticmethod
        def forward(context, value):
            return output

        @staticmethod
        def backward(context, gradient):
            works.append(call())

    Call.apply(leaf.requires_grad_()).backward(gradient)
    return works[0]


@pytest.mark.ranks(SIZE)
@pytest.mark.parametrize("seed", os.environ.get("SEEDS", "0").split())
def test_program(world, seed):
    """passed"""
    shared, own = random.Random(seed), random.Random(f"{seed} {world.rank}")
    groups = [dist.new_group(sorted(members)) for members in MEMBERS]
    on_host, pool = world.device.type == "cpu", ThreadPoolExecutor(1)
    long_step, ends, results = shared.randrange(STEPS // 2), [], []

    def open_device():
        if not on_host:
            torch.npu.set_device(world.device)

    pool.submit(open_device).result()
    for members, group in zip(MEMBERS, groups):  # a device connects on first use, and no rank gets ahead then
        if world.rank in members:
            dist.all_reduce(torch.ones(1).to(world.device), group=group)
    for step in range(STEPS):
        index = shared.choice([0, 0, 0, 0, 1, 2, 3])
        kind = "message" if step == long_step and on_host else shared.choice(KINDS)
        members = shared.sample(MEMBERS[index], len(MEMBERS[index]))
        delay = LONG if step == long_step else shared.choice([0, 0, 0, 0, 0, BRIEF])
        if world.rank not in members:
            continue
        delay = delay if world.rank == members[0] else 0
        call, output, expected = prepare(world, step, kind, members, groups[index])
        if call is None:
            continue
        results.append((output, expected))
        if kind == "message" and on_host and world.rank == members[0]:  # its tag lets it come at any time
            timer = threading.Timer(delay, lambda call=call: call().wait())
            timer.start()
            ends.append(timer.join)
            continue
        if kind != "message" and own.random() < 0.6:
            time.sleep(delay)
            call(async_op=False)
            continue
        way = own.choice(["main", "pool", "backward"])
        if way == "pool":
            pool.submit(time.sleep, delay)
            work = pool.submit(call).result()
        else:
            time.sleep(delay)
            work = call() if way == "main" else in_backward(world, call)
        ends.append(work.get_future().wait if kind == "all_reduce" and own.random() < 0.3 else work.wait)
        for _ in range(own.randint(0, len(ends))):
            ends.pop(own.randrange(len(ends)))()
    for end in ends:
        end()
    pool.shutdown()
    assert [output.cpu().unique().item() for output, _ in results] == [expected for _, expected in results]
    is_spoiled = os.environ.get("SPOILED") == seed and world.rank == 1
    dist.all_reduce(torch.ones(1).to(world.device), dist.ReduceOp.MAX if is_spoiled else dist.ReduceOp.SUM)
