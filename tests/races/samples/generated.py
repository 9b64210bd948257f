"""Seeded programs of streams, events, calls and copies. Each is legal, or else lacks exactly one wait that it needs.

The generator knows the order from a model of its own: sets of elements, and sets of the steps that are over.
"""

import contextlib
import functools
import os
import random

import numpy
import pytest
import torch
import torch.distributed as dist

pytestmark = pytest.mark.ranks(2)
HOST, ROWS, COLUMNS, STEPS = "host", 6, 8, 60
NUMBERS = numpy.arange(ROWS * COLUMNS).reshape(ROWS, COLUMNS)


@functools.cache
def queues(device):
    """They are made once, since torch_npu hands its few streams out in turn, to groups too."""
    groups = [dist.new_group([0, 1]) for _ in range(2)]
    if device.type == "cpu":
        return [HOST], groups
    return [torch.npu.current_stream(), torch.npu.Stream(), torch.npu.Stream()], groups


class Program:
    def __init__(self, seed, device, may_spoil):
        self.random, self.may_spoil, self.is_spoiled = random.Random(seed), may_spoil, False
        self.on_chip = device.type == "npu"
        self.streams, self.groups = queues(device)
        self.table = torch.ones(ROWS, COLUMNS, device=device)
        self.pinned = torch.ones(ROWS, COLUMNS).pin_memory() if self.on_chip else None
        # The steps that come before each queue's next one.
        self.known = {queue: set() for queue in (HOST, *self.streams, *self.groups)}
        self.steps = []  # each one's queue, reads and writes
        self.marks = {}  # by step: its work or event, and the steps that this covers
        self.finish()

    def run(self):
        kinds = [self.compute, self.compute, self.reduce] + [self.copy, self.use_pinned] * self.on_chip
        while len(self.steps) < STEPS or (self.may_spoil and not self.is_spoiled):
            self.random.choice(kinds)(self.random.choice(self.streams))
        self.finish()

    def finish(self):
        for mark, _ in self.marks.values():
            mark.wait()
        if self.on_chip:
            torch.npu.synchronize()

    def compute(self, stream):
        source, target = self.view(), self.view()
        with self.step(stream, stream, self.elements(source), self.elements(target)):
            self.table[target].mul_(self.table[source].sum() * 0)

    def reduce(self, stream):
        row, group = self.row(), self.random.choice(self.groups)
        self.known[group] |= self.known[stream]
        with self.step(group, stream, set(), self.elements(row)) as number:
            work = dist.all_reduce(self.table[row], group=group, async_op=True)
        self.marks[number] = work, set(self.known[group])

    def copy(self, stream):
        row = self.row()
        sides = [(self.table[row], self.elements(row)), (self.pinned[row], self.elements(row, "pinned"))]
        (target, writes), (source, reads) = self.random.sample(sides, 2)
        with self.step(stream, stream, reads, writes):
            target.copy_(source, non_blocking=True)

    def use_pinned(self, _stream):
        place, is_write = (
            (self.random.randrange(ROWS), self.random.randrange(COLUMNS)),
            self.random.random() < 0.5,
        )
        elements = self.elements(place, "pinned")
        with self.step(HOST, HOST, elements, elements if is_write else set()):
            self.pinned[place].fill_(1) if is_write else self.pinned.numpy()[place]

    @contextlib.contextmanager
    def step(self, queue, issuer, reads, writes):
        for number, (_, read, written) in reversed(list(enumerate(self.steps))):
            if number not in self.known[queue] | self.known[HOST] and (
                written & (reads | writes) or read & writes
            ):
                if self.may_spoil and not self.is_spoiled and len(self.steps) > STEPS // 2:
                    self.is_spoiled = True
                    break
                self.wait(issuer, number)
                self.known[queue] |= self.known[issuer]
        number = len(self.steps)
        self.steps.append((queue, reads, writes))
        self.known[queue].add(number)
        with self.on(issuer):
            yield number
        if queue is not HOST and queue in self.streams and self.random.random() < 0.5:
            self.marks[number] = queue.record_event(), set(self.known[queue])

    def wait(self, waiter, number):
        """Put that step before the waiter's next, in one of the many ways that there are."""
        through = (
            waiter if waiter is not HOST and self.random.random() < 0.7 else self.random.choice(self.streams)
        )
        marks = [(mark, covered) for mark, covered in self.marks.values() if number in covered]
        streams = [stream for stream in self.streams if number in self.known[stream]]
        if marks and (not streams or self.random.random() < 0.6):
            mark, covered = self.random.choice(marks)
            with self.on(through):
                mark.wait()
        else:
            through.wait_stream(stream := self.random.choice(streams))
            covered = self.known[stream]
        self.known[through] |= covered
        if through is not waiter and waiter is not HOST and self.random.random() < 0.7:
            waiter.wait_stream(through)
            self.known[waiter] |= self.known[through]
        elif through is not waiter:
            self.random.choice([through, through.record_event()]).synchronize()
            self.known[HOST] |= self.known[through]

    def on(self, stream):
        return contextlib.nullcontext() if stream is HOST else torch.npu.stream(stream)

    def view(self):
        return tuple(
            slice(self.random.randrange(size), None, self.random.randint(2, size)) for size in (ROWS, COLUMNS)
        )

    def row(self):
        start = self.random.randrange(COLUMNS)
        return self.random.randrange(ROWS), slice(start, self.random.randint(start + 1, COLUMNS))

    def elements(self, index, buffer="table"):
        return {(buffer, number) for number in NUMBERS[index].flat}


@pytest.mark.parametrize("seed", range(int(os.environ.get("SEEDS", "1"))))
def test_generated(world, seed, fixed):
    """race: | may still be"""
    Program(seed, world.device, may_spoil=not fixed).run()
