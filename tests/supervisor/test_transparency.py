"""Workers patch parts of the standard library. CPython's own tests of those parts must not notice."""

import re
import subprocess

import pytest

from tests.support import PATIENCE, PYTHON, missing

MULTIPROCESSING = """
    from test._test_multiprocessing import install_tests_in_module_dict
    install_tests_in_module_dict(globals(), "spawn")
"""
LEFT_OUT = (
    "ScandirThreadingTest",  # a race that can crash CPython 3.14 under plain pytest too
    "test_empty_env",  # finds the variables through which a Python child is watched
    "test_stderr_flush",  # lets a child die, and never looks
    "test_pass_fds_redirected",  # finds the descriptor through which ci-lib asks for a stack
    "WithThreads",  # these two repeat the tests of `multiprocessing`, and start no processes of their own
    "WithManager",
)


@pytest.mark.compat
@pytest.mark.exhaustive
def test_cpythons_tests_pass(project):
    if subprocess.run([PYTHON, "-c", "import test.test_wait3"], cwd=project.folder, check=False).returncode:
        missing("this Python has no `test` package")
    for name in ("subprocess", "os", "wait3", "wait4", "signal"):
        project.write(f"test_of_{name}.py", f"from test.test_{name} import *")
    project.write("test_of_socket.py", "from test.test_socket import BasicTCPTest, CreateServerTest")
    project.write("test_of_multiprocessing.py", MULTIPROCESSING)
    choice = f"not ({' or '.join(LEFT_OUT)})"
    ran = project.finish(
        project.start("test", ".", "--python", PYTHON, "--jobs", "4", "--", "-k", choice), 1800
    )
    assert ran.output.count("PASS ") > 500

    # CPython's tests are written for its own runner and build, so a few fail under plain pytest too.
    failed = sorted(set(re.findall(r"^(?:FAIL|ERROR) +[\d.]+s  (.*)$", ran.output, re.MULTILINE)))
    assert ran.code == bool(failed)
    assert len(failed) < 60
    for test in failed:
        command = [PYTHON, "-m", "pytest", "-q", test]
        plain = subprocess.run(command, cwd=project.folder, env=project.env, timeout=PATIENCE, check=False)
        assert plain.returncode == 1 or plain.returncode < 0, f"{test} fails only under ci-lib"
