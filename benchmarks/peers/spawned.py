import pytest
import torch.distributed as dist
import torch.multiprocessing as mp
from work import COUNT, all_reduce


def rank_main(rank):
    dist.init_process_group("gloo", "tcp://127.0.0.1:29500", rank=rank, world_size=2)
    all_reduce()
    dist.destroy_process_group()


@pytest.mark.parametrize("number", range(COUNT))
def test_all_reduce(number):
    mp.spawn(rank_main, nprocs=2)
