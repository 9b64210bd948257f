"""Each test's docstring is its verdict: the outcome, and then what its headline says."""

import atexit
import contextlib
import dataclasses
import functools
import os
import random
import signal
import socket
import subprocess
import threading
import time
import warnings

import pytest
import slow_module
import torch
import torch.distributed as dist

from ci_lib import kit

DRAWN_ON_IMPORT = torch.rand(1).item()
HAS_SUPERVISOR = "CI_LIB_GANG" in os.environ
supervised = pytest.mark.skipif(not HAS_SUPERVISOR, reason="needs the supervisor")


@dataclasses.dataclass
class Facts:
    place: tuple
    total: float
    on_import: float
    draws: tuple
    ports: tuple
    workdir: object
    hashed: int


def tell_facts(world, scale):
    total = torch.tensor([scale * (world.rank + 1.0)]).to(world.device)
    dist.all_reduce(total, group=world.group(range(world.size)))
    world.assert_same(total)
    socket.create_server(("127.0.0.1", world.ports[world.rank])).close()
    (world.workdir / f"from{world.rank}").touch()
    place = (
        world.rank,
        world.size,
        *(int(os.environ[name]) for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE")),
    )
    draws = (random.random(), torch.rand(1).item())
    return Facts(place, total.item(), DRAWN_ON_IMPORT, draws, world.ports, world.workdir, hash("text"))


def test_ranks_get_what_marked_ranks_get():
    """passed"""
    first, second = kit.launch(functools.partial(tell_facts, scale=2), ranks=2)
    assert (first.place, second.place, first.total) == ((0, 2, 0, 0, 2), (1, 2, 1, 1, 2), 6)
    assert (first.on_import, first.ports, first.hashed) == (second.on_import, second.ports, second.hashed)
    assert sorted(path.name for path in first.workdir.iterdir()) == ["from0", "from1"]
    seed = int(os.environ.get("CI_LIB_SEED", 0))
    for rank, facts in enumerate((first, second)):
        kit.seed(seed + rank)
        assert facts.draws == (random.random(), torch.rand(1).item())
    kit.seed(seed)
    assert first.on_import == torch.rand(1).item()


def tell_importer(world):
    return slow_module.IMPORTED_BY


def test_warm_ranks_share_their_imports():
    """passed"""
    importers = {*kit.launch(tell_importer, ranks=2), *kit.launch(tell_importer, ranks=1)}
    assert len(importers) == (1 if os.environ.get("IS_WARM") else 3)


def give_tensors(world, given):
    large = torch.arange(5_000_000).to(world.device)
    return {
        "large": large,
        "view": large[:3],
        "layer": torch.nn.Linear(2, 2).to(world.device),
        "given": given,
    }


def test_tensors_come_back_on_the_cpu():
    """passed"""
    [found] = kit.launch(give_tensors, torch.ones(2), ranks=1)
    assert torch.equal(found["large"], torch.arange(5_000_000))
    assert (found["view"].tolist(), found["view"].untyped_storage().nbytes()) == ([0, 1, 2], 24)
    assert (type(found["layer"].weight), found["layer"].weight.device.type) == (torch.nn.Parameter, "cpu")
    assert found["given"].tolist() == [1, 1]


def on_rank_one(world, action, *args):
    if world.rank == 1:
        action(*args)
    dist.barrier()


def compare(left, right):
    assert left == right


def die(number):
    os.kill(os.getpid(), number)


def test_an_assertion_shows_its_values():
    """failure | rank 1: AssertionError: assert 2 == 3"""
    kit.launch(on_rank_one, compare, 2, 3, ranks=2)


def test_a_crash_shows_its_line():
    """failure | rank 1: killed by SIGSEGV in die (launching.py:"""
    kit.launch(on_rank_one, die, signal.SIGSEGV, ranks=3)


def test_an_exit_is_no_result():
    """failure | rank 1: exited with code 0 before it finished"""
    kit.launch(on_rank_one, os._exit, 0, ranks=2)


def test_an_expected_death_and_an_expected_failure():
    """passed"""
    with pytest.raises(kit.RankFailed, match="rank 1: killed by SIGKILL") as caught:
        kit.launch(on_rank_one, die, signal.SIGKILL, ranks=2)
    assert caught.value.rank == 1
    with pytest.raises(kit.RankFailed, match="rank 1: ValueError"):
        kit.launch(on_rank_one, int, "one", ranks=2)


def test_an_expected_death_explains_no_later_failure():
    """failure | !SIGKILL | the weights differ"""
    with pytest.raises(kit.RankFailed):
        kit.launch(on_rank_one, die, signal.SIGKILL, ranks=2)
    raise AssertionError("the weights differ")


def return_early(world):
    if world.rank == 0:
        dist.barrier()


def test_an_early_return():
    """failure | rank 1 | finished"""
    kit.launch(return_early, ranks=2)


def crash_at_exit(world):
    atexit.register(die, signal.SIGABRT)


def test_a_crash_after_the_function():
    """failure | rank 0: killed by SIGABRT after it had finished"""
    kit.launch(crash_at_exit, ranks=1)


def skip_on_rank_one(world):
    if world.rank == 1:
        pytest.skip("no such chip")


def test_a_skip_skips():
    """skipped | rank 1: no such chip"""
    kit.launch(skip_on_rank_one, ranks=2)


def skip_before_a_group(world):
    skip_on_rank_one(world)
    world.group([0, 1])


def test_a_skip_leaves_nobody_waiting_for_ever():
    """failure | out of step"""
    kit.launch(skip_before_a_group, ranks=2)


def warn(world):
    warnings.warn("take care", DeprecationWarning, stacklevel=1)


@pytest.mark.filterwarnings("error")
def test_the_filters_of_warnings_apply():
    """failure | rank 0: DeprecationWarning: take care"""
    with pytest.warns(DeprecationWarning, match="take care"):
        kit.launch(warn, ranks=1)
    kit.launch(warn, ranks=1)


def give_a_lock(world):
    return threading.Lock()


def test_a_result_that_cannot_be_sent():
    """failure | rank 0: TypeError: its result cannot be sent to the test: cannot pickle '_thread.lock'"""
    kit.launch(give_a_lock, ranks=1)


def test_a_local_function():
    """failure | cannot send the function or its arguments | <lambda> is not defined at the top level"""
    kit.launch(lambda world: None, ranks=2)


def launch_again(world):
    kit.launch(warn, ranks=1)


def test_a_rank_cannot_launch():
    """failure | kit.launch was called on a rank"""
    kit.launch(launch_again, ranks=1)


def leave_a_process(world):
    return os.getpid(), subprocess.Popen(["sleep", "600"]).pid


def is_running(pid):
    with contextlib.suppress(OSError), open(f"/proc/{pid}/cmdline") as file:
        return bool(file.read())
    return False


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_nothing_is_left():
    """passed"""
    [(rank, its_child)] = kit.launch(leave_a_process, ranks=1)
    assert not os.path.exists(f"/proc/{rank}")
    while is_running(its_child):
        time.sleep(0.01)


def interrupt_the_test(world):
    os.kill(os.getppid(), signal.SIGUSR1)
    time.sleep(600)


def test_an_interruption_shows_the_stacks_and_ends_the_ranks(capsys):
    """passed"""
    earlier = signal.signal(signal.SIGUSR1, lambda *_: pytest.fail("as pytest-timeout does"))
    with pytest.raises(pytest.fail.Exception):
        kit.launch(interrupt_the_test, ranks=1)
    signal.signal(signal.SIGUSR1, earlier)
    assert "in interrupt_the_test" in capsys.readouterr().err


def disagree(world):
    dist.all_reduce(torch.ones(2).to(world.device), [dist.ReduceOp.SUM, dist.ReduceOp.MAX][world.rank])


@supervised
def test_the_collectives_are_checked():
    """failure | all_reduce | rank 1 has max"""
    kit.launch(disagree, ranks=2)


def wait_for_each_other(world):
    dist.recv(torch.ones(1).to(world.device), 1 - world.rank)


@supervised
def test_a_deadlock():
    """failure | deadlock"""
    kit.launch(wait_for_each_other, ranks=2)


@supervised
@pytest.mark.timeout(5 if os.environ.get("IS_WARM") else 60)  # cold ranks import torch within the limit
def test_a_timeout_leads_with_the_awaited_rank():
    """error | rank 1 | timed out in sleep_for_ever (launching.py:"""
    kit.launch(on_rank_one, sleep_for_ever, ranks=2)


def sleep_for_ever():
    time.sleep(600)
