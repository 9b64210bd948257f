import contextlib
import os
import signal
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing as mp


def forever():
    threading.Event().wait()


def wait_for(condition):
    while not condition():
        time.sleep(0.01)


def mark(name):
    """A file that outlives the gang."""
    return Path(os.environ["SCRATCH"], name)


def die(number=signal.SIGKILL):
    os.kill(os.getpid(), number)


def is_running(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    return False


# Old torch can hang in `destroy_process_group` if one of gloo's threads is the last to hold a tensor.
_TENSORS = []


def total(value, **options):
    tensor = torch.tensor([value])
    _TENSORS.append(tensor)
    dist.all_reduce(tensor, **options)
    return tensor.item()


def launch(target, *args, method="spawn", count=2):
    context = mp.get_context(method)
    children = [context.Process(target=target, args=(rank, *args)) for rank in range(count)]
    for child in children:
        child.start()
    return children


def launch_and_join(target, *args, **options):
    children = launch(target, *args, **options)
    for child in children:
        child.join()
    return children


def meet(rank, port=29500):
    os.environ.update(MASTER_ADDR="localhost", MASTER_PORT=str(port))
    dist.init_process_group("gloo", rank=rank, world_size=2)
