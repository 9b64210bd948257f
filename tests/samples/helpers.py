import contextlib
import os
import signal
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing as mp

from ci_lib.model.timers import TICK_SECONDS

GRACE = 2  # seconds, as test_samples.py sets it
PAST_THE_GRACE = GRACE + 3 * TICK_SECONDS  # by then ci-lib would have given up, if it were going to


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


def state_of(pid):
    """Return the kernel's letter for what the process's main thread is doing. One that has gone is a zombie."""
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0]
    return "Z"


def is_running(pid):
    return state_of(pid) != "Z"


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
