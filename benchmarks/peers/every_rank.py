import pytest
import torch.distributed as dist
from work import COUNT, all_reduce


@pytest.fixture(scope="session", autouse=True)
def group():
    dist.init_process_group("gloo")
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize("number", range(COUNT))
def test_all_reduce(number):
    all_reduce()
