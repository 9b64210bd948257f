"""What `spawn` promises, which a warm start must keep."""

import atexit
import os
import random
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.multiprocessing as mp
from helpers import launch_and_join

SPAWN = mp.get_context("spawn")
state = []


def evaluate(queue, expression):
    queue.put(eval(expression))


def in_child(expression):
    queue = SPAWN.SimpleQueue()
    child = SPAWN.Process(target=evaluate, args=(queue, expression))
    child.start()
    answer = queue.get()
    child.join()
    assert child.exitcode == 0
    return answer


def test_is_warm_unless_asked_not_to_be(monkeypatch):
    """passed"""
    monkeypatch.setenv("PYTORCH_TESTING_DEVICE_FOR_CUSTOM", "privateuse1")  # as torch_npu.testing does
    assert in_child("'--multiprocessing-fork' in Path('/proc/self/cmdline').read_text()") == (
        "COLD" in os.environ
    )


def test_has_none_of_the_parents_state():
    """passed"""
    state.append(1)
    with torch.no_grad():
        assert in_child("state, torch.is_grad_enabled()") == ([], True)


def test_is_the_parents_own_child():
    """passed"""
    assert in_child("os.getppid(), os.getpgrp()") == (os.getpid(), os.getpgrp())


def test_has_the_current_environment_and_folder(monkeypatch, tmp_path):
    """passed"""
    monkeypatch.setenv("ADDED", "é")
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.delenv("SCRATCH")
    monkeypatch.chdir(tmp_path)
    found = in_child("os.environ['ADDED'], 'SCRATCH' in os.environ, os.getcwd(), tempfile.gettempdir()")
    assert found == ("é", False, str(tmp_path), str(tmp_path))


def test_has_the_current_output(capfd):
    """passed"""
    in_child("print('out'), print('err', file=sys.stderr)")
    assert capfd.readouterr() == ("out\n", "err\n")


def test_has_its_own_randomness():
    """passed"""
    draws = "random.random(), np.random.rand(), torch.rand(1).item()"
    assert all(one != other for one, other in zip(in_child(draws), in_child(draws)))


@pytest.mark.parametrize(
    ("name", "value", "expression", "expected"),
    [
        ("OMP_NUM_THREADS", "2", "torch.get_num_threads()", min(2, os.cpu_count())),
        ("PYTORCH_JIT", "0", "bool(torch.jit._state._enabled)", False),
        ("PYTHONOPTIMIZE", "1", "sys.flags.optimize", 1),
    ],
    ids=["native", "torch", "interpreter"],
)
def test_variable_read_on_import(monkeypatch, name, value, expression, expected):
    """passed"""
    monkeypatch.setenv(name, value)
    assert in_child(expression) == expected


def test_inherits_the_umask():
    """passed"""
    before = os.umask(0o027)
    try:
        assert in_child("os.umask(0)") == 0o027
    finally:
        os.umask(before)


def leaves_things_to_the_exit(rank):
    atexit.register(Path("at exit").touch)
    state.append(open("never closed", "w"))  # noqa: SIM115
    state[0].write("flushed")
    sys.exit(7)


def test_exits_as_an_interpreter_does():
    """passed"""
    assert launch_and_join(leaves_things_to_the_exit, count=1)[0].exitcode == 7
    assert Path("at exit").exists()
    assert Path("never closed").read_text() == "flushed"


# For the expressions above.
__all__ = ["np", "random", "tempfile"]
