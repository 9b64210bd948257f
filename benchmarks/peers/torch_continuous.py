from torch.testing._internal import common_distributed
from work import COUNT, all_reduce


class Continuous(common_distributed.MultiProcContinuousTest):
    world_size = 2

    @classmethod
    def backend_str(cls):
        return "gloo"


for number in range(COUNT):
    setattr(Continuous, f"test_{number}", lambda self: all_reduce())
