"""A rank for the samples in hidden_ranks.py. Its argument says how rank 1 goes wrong."""

import ctypes
import os
import sys

import torch.distributed as dist

rank, fault = int(os.environ["RANK"]), sys.argv[1]
if rank == 1 and fault == "early":
    raise KeyError("no such " + "shard")
dist.init_process_group("gloo")
dist.barrier()
if fault == "waits":
    print("ready", flush=True)
    sys.stdin.read()
dist.destroy_process_group()
if rank == 1 and fault == "raises":
    raise ValueError("weights " + "differ")
if rank == 1 and fault == "exits":
    try:
        raise ValueError("caught")
    except ValueError:
        sys.exit(1)
if rank == 1 and fault == "crashes":
    ctypes.string_at(0)
if rank == 1 and fault == "shows":
    try:
        raise ValueError("harmless")
    except ValueError:
        sys.excepthook(*sys.exc_info())
