"""Runs every collective through torch_npu, on forked ranks: `python every_collective.py RANKS STORE_FILE`."""

import functools
import itertools
import math
import sys

import torch
import torch.distributed as dist

DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.int32, torch.int64, torch.int8)
SHAPES = ((1,), (3, 5))
REDUCTIONS = {
    dist.ReduceOp.SUM: torch.add,
    dist.ReduceOp.PRODUCT: torch.mul,
    dist.ReduceOp.MAX: torch.maximum,
    dist.ReduceOp.MIN: torch.minimum,
}


def same(on_chip, expected):
    torch.testing.assert_close(on_chip.cpu(), expected, rtol=0, atol=0)


def check_collectives(rank, size, dtype, shape):
    # Every rank draws the same table: what each rank has for each other rank.
    table = (torch.randn(size, size, *shape) * 3).to(dtype)
    mine, right, left = table[rank], (rank + 1) % size, (rank - 1) % size

    def blank(like):
        return torch.zeros_like(like).npu()

    for reduction, fold in REDUCTIONS.items():
        if (reduction, dtype) == (dist.ReduceOp.PRODUCT, torch.bfloat16):
            continue  # the chips have none
        folded = functools.reduce(fold, table)  # in the order of the ranks, and rounded at each step
        dist.all_reduce(out := mine.npu(), reduction)
        same(out, folded)
        dist.reduce(out := mine.npu(), size - 1, reduction)
        same(out, folded if rank == size - 1 else mine)
        dist.reduce_scatter(out := blank(mine[0]), [part.npu() for part in mine], reduction)
        same(out, folded[rank])
        dist.reduce_scatter_tensor(out := blank(mine[:1]), mine.npu(), reduction)
        same(out, folded[rank : rank + 1])

    dist.broadcast(out := mine.npu(), size - 1)
    same(out, table[-1])
    dist.scatter(out := blank(mine[0]), [part.npu() for part in mine] if rank == 0 else None, 0)
    same(out, table[0, rank])
    dist.all_gather(outs := [blank(mine) for _ in table], mine.npu())
    same(torch.stack([out.cpu() for out in outs]), table)
    dist.all_gather_into_tensor(out := blank(table), mine.npu())
    same(out, table)
    dist.all_to_all_single(out := blank(mine), mine.npu())
    same(out, table[:, rank])
    dist.all_to_all(outs := [blank(part) for part in mine], [part.npu() for part in mine])
    same(torch.stack([out.cpu() for out in outs]), table[:, rank])

    out = blank(mine)
    ring = [dist.P2POp(dist.isend, mine.npu(), right), dist.P2POp(dist.irecv, out, left)]
    for work in dist.batch_isend_irecv(ring):
        work.wait()
    same(out, table[left])
    if rank == 0:
        dist.send(mine.npu(), size - 1)
    if rank == size - 1:
        dist.recv(out := blank(mine), 0)
        same(out, table[0])


def check_the_rest(rank, size):
    sent = torch.cat([torch.full((peer + 1,), rank) for peer in range(size)])
    out = torch.zeros(size * (rank + 1), dtype=torch.int64).npu()
    dist.all_to_all_single(out, sent.npu(), [rank + 1] * size, list(range(1, size + 1)))
    same(out, torch.arange(size).repeat_interleave(rank + 1))

    several_chunks = torch.arange(size * 300_000 + 1, dtype=torch.int32)
    dist.all_reduce(out := (several_chunks + rank).npu())
    same(out, several_chunks * size + sum(range(size)))

    uneven = [torch.arange(peer + 2.0) + peer for peer in range(size)]
    dist.all_gather(outs := [torch.zeros_like(part).npu() for part in uneven], uneven[rank].npu())
    for out, part in zip(outs, uneven):
        same(out, part)
    dist.reduce_scatter(out := torch.zeros(rank + 2).npu(), [part.npu() for part in uneven])
    same(out, uneven[rank] * size)

    dist.all_reduce(out := torch.tensor([rank + 1.0]).npu(), dist.ReduceOp.AVG)
    same(out, torch.tensor([(size + 1) / 2]))

    ends = dist.new_group([0, size - 1])
    if rank in (0, size - 1):
        dist.all_reduce(out := torch.tensor([rank + 1]).npu(), group=ends)
        same(out, torch.tensor([size + 1]))

    # The emulator codes the 16-bit floats itself, so compare its rounding with torch's.
    edges = torch.tensor([0.0, -0.0, 1e-40, 3e-8, 6.1e-5, 1.00049, 2049, 65519, 65520, 3.4e38, -math.inf])
    for dtype in (torch.float16, torch.bfloat16):
        same(edges.npu().to(dtype).to(torch.float32), edges.to(dtype).float())


def run_rank(rank, size, store):
    torch.set_num_threads(1)
    torch.npu.set_device(rank)
    dist.init_process_group("hccl", f"file://{store}", rank=rank, world_size=size)
    torch.manual_seed(0)
    for dtype, shape in itertools.product(DTYPES, SHAPES):
        check_collectives(rank, size, dtype, shape)
    check_the_rest(rank, size)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    size, store = int(sys.argv[1]), sys.argv[2]
    # It ends the other ranks when one fails. As on a chip, they would wait for that one for half an hour.
    torch.multiprocessing.start_processes(run_rank, (size, store), size, start_method="fork")
