"""torch RPC on a leased port, beside the process group."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed import rpc

pytestmark = [
    pytest.mark.ranks(1, 2, 4, 8),
    pytest.mark.skipif(not rpc.is_available(), reason="this torch was built without RPC"),
]


def stamped(tensor):
    return tensor + 100 * dist.get_rank()


def test_calls_and_collectives_go_side_by_side(world):
    options = rpc.TensorPipeRpcBackendOptions(
        init_method=f"tcp://127.0.0.1:{world.ports[0]}", num_worker_threads=4
    )
    # Left to guess the backend from the options, torch trips over those that torch_npu registers.
    rpc.init_rpc(f"rank{world.rank}", rpc.BackendType.TENSORPIPE, world.rank, world.size, options)
    following = (world.rank + 1) % world.size
    answer = rpc.rpc_async(f"rank{following}", stamped, args=(torch.tensor([float(world.rank)]),))
    count = torch.ones(1).to(world.device)
    dist.all_reduce(count)

    assert answer.wait().item() == world.rank + 100 * following
    assert count.cpu().item() == world.size
    assert rpc.remote("rank0", stamped, args=(torch.ones(1),)).to_here().item() == 1
    rpc.shutdown()  # it waits for every rank, so it has no place in a teardown after a failure
