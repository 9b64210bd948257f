import torch.distributed as dist
from torch.testing._internal import common_distributed
from work import COUNT, all_reduce


class Fresh(common_distributed.MultiProcessTestCase):
    world_size = 2

    def setUp(self):
        super().setUp()
        self._spawn_processes()

    def all_reduce(self):
        store = dist.FileStore(self.file_name, self.world_size)
        dist.init_process_group("gloo", store=store, rank=self.rank, world_size=self.world_size)
        all_reduce()


for number in range(COUNT):
    setattr(Fresh, f"test_{number}", Fresh.all_reduce)
