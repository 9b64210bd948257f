import os

import torch
import torch.distributed as dist

COUNT = int(os.environ.get("TESTS", "100"))


def all_reduce():
    tensor = torch.tensor([dist.get_rank() + 1.0])
    dist.all_reduce(tensor)
    assert tensor.item() == 3
