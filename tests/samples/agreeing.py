"""Legal programs that only look as if their ranks disagreed. None may draw an alarm."""

import functools
import gc
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from helpers import GRACE, forever, launch, mark, meet, total, wait_for
from torch.distributed import _functional_collectives as functional
from torch.nn.parallel import DistributedDataParallel

from ci_lib.model.timers import SETTLE_SECONDS

two, three = pytest.mark.ranks(2), pytest.mark.ranks(3)
KEPT = []
LONG = 2.5 * SETTLE_SECONDS  # more than an alarm takes
TIMEOUT = timedelta(seconds=5)  # it is longer still, and leaves a slow machine time to make a group


@two
def test_a_late_rank(world):
    """passed"""
    time.sleep(LONG * world.rank)
    assert total(1) == 2


@two
def test_uneven_inputs_under_join(world):
    """passed"""
    model = DistributedDataParallel(torch.nn.Linear(2, 2), find_unused_parameters=True)
    with model.join():
        for _ in range(2 + 3 * world.rank):
            model(torch.ones(2)).sum().backward()


@three
def test_objects_and_uneven_splits(world):
    """passed"""
    texts, rank = [None] * 3, world.rank
    dist.all_gather_object(texts, "x" * 100 * rank)
    dist.gather_object("x" * rank, texts if rank == 1 else None, 1)
    dist.broadcast_object_list(texts, 2)
    dist.scatter_object_list([None], texts, src=0)
    dist.all_to_all_single(torch.ones(6, 2), torch.ones(3 * (rank + 1), 2), [1, 2, 3], [rank + 1] * 3)
    dist.reduce_scatter_tensor(torch.ones(2), torch.ones(6))
    dist.all_gather_into_tensor(torch.ones(6), torch.ones(2))
    dist.monitored_barrier()


@three
def test_any_source_and_tags_out_of_order(world):
    """passed"""
    if world.rank:
        dist.send(torch.ones(world.rank), 0)
        for work in [dist.isend(torch.ones(tag), 0, tag=tag) for tag in (1, 2)]:
            work.wait()
    else:
        assert {dist.recv(torch.ones(2)), dist.recv(torch.ones(2))} == {1, 2}
        for source, tag in ((2, 2), (1, 2), (1, 1), (2, 1)):
            dist.recv(torch.ones(tag), source, tag=tag)


@two
def test_unwaited_calls_on_two_groups_in_either_order(world):
    """passed"""
    first, second = [dist.new_group(), dist.new_group()][:: 1 - 2 * world.rank]
    work = dist.all_reduce(torch.ones(1), group=first, async_op=True)
    time.sleep(LONG)
    dist.all_reduce(torch.ones(1), group=second)
    work.wait()


@two
def test_another_thread_makes_the_call(world):
    """passed"""

    def send_later():
        time.sleep(LONG)
        dist.send(torch.ones(1), 1, tag=1)

    if world.rank:
        dist.recv(torch.ones(1), 0, tag=1)
        dist.send(torch.ones(1), 0)
    else:
        threading.Thread(target=send_later).start()
        dist.recv(torch.ones(1), 1)


def echo(group=None):
    value = torch.zeros(1)
    dist.recv(value, 0, group)
    dist.send(value, 0, group)


@two
@pytest.mark.parametrize("waiter", ["future", "timer", "executor"])
def test_an_early_receive_and_then_another_wait(world, waiter):
    """passed"""
    if world.rank:
        return echo()
    work, future = dist.irecv(torch.zeros(1), 1), torch.futures.Future()
    if waiter == "future":
        threading.Timer(LONG, future.set_result, [torch.ones(1)]).start()
        dist.send(future.wait(), 1)
    elif waiter == "timer":
        threading.Timer(LONG, dist.send, [torch.ones(1), 1]).start()
    else:  # no frame of this thread is the user's
        executor = ThreadPoolExecutor(1)
        executor.submit(time.sleep, LONG)
        executor.submit(dist.send, torch.ones(1), 1)
    work.wait()
    return None


@three
def test_an_early_receive_and_a_late_peer_in_new_group(world):
    """passed"""
    if world.rank == 1:
        return echo()
    work = dist.irecv(torch.zeros(1), 1) if world.rank == 0 else time.sleep(LONG)
    dist.new_group([0, 2], use_local_synchronization=True)
    if world.rank == 0:
        dist.send(torch.ones(1), 1)
        work.wait()
    return None


@three
def test_a_callback_makes_the_call(world):
    """passed"""
    pair = dist.new_group([0, 2])
    if world.rank == 0:
        future = dist.all_reduce(torch.ones(1), group=pair, async_op=True).get_future()
        sent = future.then(lambda _: dist.send(torch.ones(1), 1))
        dist.recv(torch.ones(1), 1)
        sent.wait()
    elif world.rank == 1:
        echo()
    else:
        time.sleep(LONG)
        dist.all_reduce(torch.ones(1), group=pair)


@two
def test_a_refused_call_takes_no_place(world):
    """passed"""
    if world.rank:
        with pytest.raises(RuntimeError, match="invalid root rank"):
            dist.group.WORLD.broadcast(torch.ones(1), 7)
    assert total(1) == 2


@two
def test_one_rank_calls_the_backend_itself(world):
    """passed"""
    backend, value = dist.group.WORLD._get_backend(torch.device("cpu")), torch.ones(1)
    backend.allreduce([value]).wait() if world.rank else dist.all_reduce(value)
    backend.broadcast(value, 0).wait() if world.rank else dist.broadcast(value, 0)
    backend.recv([value], 0, 3).wait() if world.rank else dist.send(value, 1, tag=3)


@two
def test_a_work_of_the_programs_own(world):
    """passed"""

    class Done(dist.Work):
        def get_future(self):
            future = torch.futures.Future()
            future.set_result(world.rank)
            return future

    assert Done().get_future().then(lambda future: future.value() + 1).wait() == world.rank + 1


@two
def test_a_receive_that_nobody_waits_for(world):
    """passed"""
    KEPT.append(dist.irecv(torch.ones(1), 1 - world.rank))


@two
def test_a_provoked_mismatch(world):
    """passed"""
    group = dist.new_group(timeout=TIMEOUT)
    with pytest.raises(RuntimeError):
        dist.barrier(group) if world.rank else total(1, group=group)
    assert total(1) == 2


@two
def test_a_provoked_timeout_after_the_peer_has_finished(world):
    """passed"""
    group = dist.new_group(timeout=TIMEOUT)
    if world.rank:
        with pytest.raises(RuntimeError, match="Timed out"):
            total(1, group=group)


@two
def test_a_long_provoked_timeout(world):
    """passed"""
    try:
        dist.irecv(torch.ones(1), 1 - world.rank, dist.new_group()).wait(timedelta(seconds=11))
    except RuntimeError:
        return
    raise AssertionError


@two
def test_a_provoked_timeout_in_native_code(world):
    """passed"""
    group = dist.new_group(timeout=TIMEOUT)
    if world.rank:
        with pytest.raises(RuntimeError):
            DistributedDataParallel(torch.nn.Linear(2, 2), process_group=group)
    dist.barrier()


@two
def test_an_error_from_a_future(world):
    """passed"""
    group = dist.new_group(timeout=timedelta(seconds=100))
    if world.rank:
        future = dist.all_reduce(torch.ones(1), group=group, async_op=True).get_future()
        dist.barrier()
        with pytest.raises(RuntimeError):
            future.wait()
    else:
        dist.barrier()
        dist.destroy_process_group(group)


@two
def test_a_monitored_barrier_names_the_absent_rank(world):
    """passed"""
    group = dist.new_group()
    if world.rank == 0:
        with pytest.raises(RuntimeError, match="Rank 1"):
            dist.monitored_barrier(group, TIMEOUT)
    dist.barrier()


@two
def test_torchs_own_check_catches_it(world):
    """passed"""
    dist.set_debug_level(dist.DebugLevel.DETAIL)
    with pytest.raises(RuntimeError, match="mismatch"):
        dist.all_reduce(torch.ones(1 + world.rank), group=dist.new_group())


@pytest.mark.ranks(2, reuse=True)
def test_a_slow_backward_pass_is_not_stranded(world):
    """passed"""
    value = torch.ones(1, requires_grad=True)
    if world.rank:
        value.register_hook(
            functools.partial(next, map(time.sleep, [LONG + GRACE]))
        )  # it has no Python frame
    (value * 2).backward()


@two
def test_recording_keeps_nothing_alive_and_cannot_be_seen(world):
    """passed"""
    seen = []

    class Mode(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **(kwargs or {}))

    tensor, group = torch.ones(4), dist.new_group()
    with Mode():
        work = group.allreduce([tensor])
    work.wait()
    assert not seen
    references = [weakref.ref(one) for one in (tensor, group)]
    dist.barrier()
    dist.destroy_process_group(group)
    del tensor, group, work
    gc.collect()
    assert [reference() for reference in references] == [None, None]


@two
def test_compiled_graphs_are_whole_and_no_more(world):
    """passed"""
    graphs = []

    def step(value):
        value = functional.all_reduce(value * 2, "sum", dist.group.WORLD)
        dist.all_reduce(value)
        return value + 1

    def with_a_break(value):
        value = value * 2
        dist.all_reduce(value, async_op=True).wait()
        return value + 1

    def backend(graph, _):
        graphs.append(graph)
        return graph

    assert torch.compile(step, backend=backend, fullgraph=True)(torch.ones(1)) == 9
    assert torch.compile(with_a_break, backend=backend)(torch.ones(1)) == 5
    assert len(graphs) == 3
    assert not [
        code for code in torch._dynamo.convert_frame.input_codes.seen if "ci_lib" in code().co_filename
    ]


@two
def test_fsdp_and_dtensor(world):
    """passed"""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    mesh = init_device_mesh("cpu", (2,))
    model = torch.nn.Sequential(torch.nn.Linear(5, 3), torch.nn.Linear(3, 1))
    for part in (*model, model):
        fully_shard(part, mesh=mesh)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(3):
        model(torch.ones(2, 5)).sum().backward()
        optimizer.step()
    uneven = distribute_tensor(torch.arange(15.0).reshape(5, 3), mesh, [Shard(0)])
    assert (uneven.T @ uneven).redistribute(mesh, [Replicate()]).to_local().shape == (3, 3)
    assert uneven.redistribute(mesh, [Shard(1)]).full_tensor().sum() == 105


def aborts(rank):
    meet(rank)
    dist.all_reduce(torch.ones(4 + 400 * rank))


def waits(rank, ready):
    meet(rank)
    ready.wait()
    forever() if rank else total(1)


def renews_its_world(rank):
    for turn in range(3):
        meet(rank, 29500 + turn)
        dist.all_reduce(torch.ones(1 + turn))
        DistributedDataParallel(torch.nn.Linear(2, 2))  # gloo's threads free its tensors while the group goes
        dist.destroy_process_group()


def meets_at(rank, port):
    meet(rank, port)
    dist.all_reduce(torch.ones(port))


def test_an_abort_that_the_test_expects():
    """passed"""
    with pytest.raises((mp.ProcessExitedException, mp.ProcessRaisedException)):
        mp.spawn(aborts, nprocs=2)


def test_ranks_that_the_test_ends():
    """passed"""
    ready = mp.get_context("spawn").Barrier(3)
    children = launch(waits, ready)
    ready.wait()
    for child in children:
        child.kill()
        child.join()


def test_worlds_one_after_another():
    """passed"""
    mp.spawn(renews_its_world, nprocs=2)


def test_worlds_side_by_side():
    """passed"""
    children = [*launch(meets_at, 29501), *launch(meets_at, 29502)]
    for child in children:
        child.join()
    assert [child.exitcode for child in children] == [0] * 4


def deadlocks(rank):
    meet(rank)
    mark(f"met {rank}").touch()
    dist.recv(torch.ones(1), 1 - rank)


def test_a_deadlock_that_the_test_times_out():
    """passed"""
    code = "import agreeing, sys; agreeing.deadlocks(int(sys.argv[1]))"
    programs = [subprocess.Popen([sys.executable, "-c", code, str(rank)]) for rank in range(2)]
    wait_for(lambda: mark("met 0").exists() and mark("met 1").exists())
    with pytest.raises(subprocess.TimeoutExpired):
        programs[0].wait(2 * LONG)
    for program in programs:
        program.kill()
        program.wait()
