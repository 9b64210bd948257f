"""The base is imported early on our word that no program can tell. This checks that word."""

import pytest

from ci_lib.imports import kinds

PROGRAM = """
    import atexit, json, logging, os, random, signal, sys, threading, warnings

    def state():
        return {
            "modules": sorted(name for name in sys.modules if name.partition(".")[0] in PACKAGES),
            "variables": {name: os.environ.get(name) for name in set(os.environ) ^ set(START)},
            "filters": sorted({repr(entry) for entry in warnings.filters}),
            "root logger": [logging.root.level, len(logging.root.handlers), logging.root.manager.disable],
            "handlers": [repr(signal.getsignal(number)) for number in range(1, 32)],
            "process": [os.umask(0o022), sys.getrecursionlimit(), threading.active_count(), os.getcwd()],
        }

    PACKAGES, START = ("torch", "numpy", "sympy", "pytest"), dict(os.environ)
    states = [state()]
    is_warm = "libtorch" in open("/proc/self/maps").read()
    import torch
    states.append(state())
    torch.optim.SGD([torch.ones(1, requires_grad=True)], lr=1).step()
    states.append({**state(), "torch": [repr(torch.get_default_dtype()), torch.is_grad_enabled()]})
    import sympy
    print(json.dumps([is_warm, sympy.randprime(2, 2**60), states]))
"""
TESTS = """
    import json, subprocess, sys

    def test_a():
        program = [sys.executable, "program.py"]
        cold = json.loads(subprocess.check_output(program, close_fds=False))
        warm = [json.loads(subprocess.check_output(program)) for _ in range(3)]
        assert [run[0] for run in (cold, *warm)] == [False, True, True, True]
        assert len({run[1] for run in warm}) == 3
        for theirs, ours in zip(cold[2], warm[-1][2]):
            assert ours == theirs
"""


@pytest.mark.slow
def test_a_program_finds_torch_and_its_compiler_as_it_would_cold(project):
    project.write("program.py", PROGRAM)
    project.write("test_a.py", TESTS)
    assert project.run("test", "test_a.py", "--", "-vv").code == 0


@pytest.mark.parametrize("module", ["torch._dynamo.test_case", "torch._inductor.test_case"])
def test_the_compilers_test_cases_are_not_of_the_base(module):
    """They import torch's test utilities, which freeze its backends' flags."""
    assert kinds.is_base(module.rpartition(".")[0])
    assert not kinds.is_base(module)
