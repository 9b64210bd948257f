"""The least that fresh ranks can cost: import torch once, then fork, meet, reduce and exit."""

import gc
import os
import socket

import torch.distributed as dist
from work import COUNT, all_reduce


def rank_main(rank, listener):
    store = dist.TCPStore(
        "127.0.0.1",
        listener.getsockname()[1],
        is_master=rank == 0,
        wait_for_workers=False,
        master_listen_fd=listener.fileno() if rank == 0 else None,
    )
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
    all_reduce()
    os._exit(0)


gc.freeze()
for _ in range(COUNT):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        pids = [os.fork() or rank_main(rank, listener) for rank in range(2)]
    assert [os.waitpid(pid, 0)[1] for pid in pids] == [0, 0]
print(f"{COUNT} passed", flush=True)
os._exit(0)
