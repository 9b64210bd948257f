"""A compiled graph with a collective in it: a cold start writes the cache, and new processes hit it.

Neither may make a process group: a rank that did so while its peers hit the cache would wait for ever.
Each test needs two generations of ranks, so it starts them itself. The torchair cases have not run on
hardware.
"""

import importlib
import json
import os
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp

from ci_lib import kit

RANKS = 2


def held_by(rank):
    return torch.arange(4.0).reshape(2, 2) + rank


class AllReduce(torch.nn.Module):
    def step(self, mine):
        squared = mine @ mine  # Inductor needs no C++ compiler for a product
        dist.all_reduce(squared)
        return squared

    def expected(self):
        return sum(held_by(rank) @ held_by(rank) for rank in range(RANKS))


class SendRecv(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.rank, self.group = dist.get_rank(), dist.new_group([0, 1])

    def step(self, mine):
        if self.rank == 0:
            dist.send(mine, 1, group=self.group)
        else:
            dist.recv(mine, 0, group=self.group)
        return mine + mine

    def expected(self):
        return 2 * held_by(0)


class Torchair:
    backend = "hccl"

    def open(self, rank):
        importlib.import_module("torch_npu").npu.set_device(rank)
        return torch.device("npu", rank)

    def compile(self, model, cache):
        import torchair  # there is such a module only once torch_npu has been imported

        if torch.__version__ < "2.3.1":  # torch compares these as versions
            torchair.patch_for_hcom()
        config = torchair.CompilerConfig()
        return torchair.inference.cache_compile(
            model.step, config=config, dynamic=False, cache_dir=str(cache)
        )

    def entries(self, cache):
        return cache.rglob("compiled_module")

    def was_hit(self, counters):
        return counters["stats"]["unique_graphs"] == 0  # a hit bypasses Dynamo altogether


class Inductor:
    backend = "gloo"

    def open(self, rank):
        return torch.device("cpu")

    def compile(self, model, cache):
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache)
        # Trying out each of the CPU's vector extensions would take longer than all the rest.
        options = {"fx_graph_cache": True, "compile_threads": 1, "cpp.vec_isa_ok": False}
        importlib.import_module("torch._inductor.config").load_config(options)
        return torch.compile(model.step, fullgraph=True, dynamic=False)

    def entries(self, cache):
        return cache.glob("fxgraph/*/*/*")

    def was_hit(self, counters):
        inductor = counters["inductor"]
        return inductor["fxgraph_cache_hit"] > 0 and inductor["fxgraph_cache_miss"] == 0


def run_rank(rank, compiler, model_class, folder, start):
    from torch._dynamo.utils import counters

    device, cache = compiler.open(rank), folder / f"cache{rank}"
    dist.init_process_group(compiler.backend, f"file://{folder}/{start}.store", rank=rank, world_size=RANKS)
    dist.new_group()  # a bystander with the same ranks, which the graph must not take for its own
    model = model_class()
    # Every way to make a group ends in this function.
    c10d = dist.distributed_c10d
    with mock.patch.object(c10d, "_new_process_group_helper", wraps=c10d._new_process_group_helper) as make:
        result = compiler.compile(model, cache)(held_by(rank).to(device))
        kit.assert_close(result, model.expected())
    assert make.call_count == 0, f"the {start} start made a process group"
    entries = {str(path): path.stat().st_mtime_ns for path in compiler.entries(cache)}
    Path(folder, f"{start}{rank}.json").write_text(json.dumps([compiler.was_hit(counters), entries]))
    dist.barrier()
    dist.destroy_process_group()


def start_ranks(compiler, model_class, folder, start):
    """For each rank: whether it hit the cache, and when each entry was written."""
    mp.spawn(run_rank, (compiler, model_class, folder, start), RANKS)
    return [json.loads(Path(folder, f"{start}{rank}.json").read_text()) for rank in range(RANKS)]


def check_cold_then_warm(compiler, model_class, folder):
    cold = start_ranks(compiler, model_class, folder, "cold")
    for rank, (was_hit, entries) in enumerate(cold):
        assert not was_hit, f"rank {rank} hit a cache that should have been empty"
        assert entries, f"rank {rank} wrote no cache"
    for rank, (was_hit, entries) in enumerate(start_ranks(compiler, model_class, folder, "warm")):
        assert was_hit, f"rank {rank} compiled again"
        assert entries == cold[rank][1], f"rank {rank} rewrote its cache"


@pytest.mark.requires(backend="gloo", torch=">=2.3")
def test_all_reduce_through_torch_compile(tmp_path):
    check_cold_then_warm(Inductor(), AllReduce, tmp_path)


@pytest.mark.requires(backend="hccl", devices=RANKS)
def test_all_reduce_through_torchair(tmp_path):
    check_cold_then_warm(Torchair(), AllReduce, tmp_path)


@pytest.mark.requires(backend="hccl", devices=RANKS, cann=">=8.6.0", torch=">=2.3.1")
def test_send_and_receive_through_torchair(tmp_path):
    check_cold_then_warm(Torchair(), SendRecv, tmp_path)
