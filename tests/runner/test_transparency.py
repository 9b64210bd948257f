"""Workers patch parts of the standard library. CPython's own tests of those parts must not notice."""

import importlib.util

import pytest

from tests.support import missing

MULTIPROCESSING = """
    from test._test_multiprocessing import install_tests_in_module_dict
    install_tests_in_module_dict(globals(), "spawn", only_type="processes")
"""
KNOWN = (
    "test_stderr_flush",  # lets a child die, and never looks
    "test_pass_fds_redirected",  # finds the descriptor through which the runner asks for a stack
)


@pytest.mark.exhaustive
def test_cpythons_tests_pass(project):
    if not importlib.util.find_spec("test.test_subprocess"):
        missing("this Python has no `test` package")
    for name in ("subprocess", "os", "wait3", "wait4", "signal"):
        project.write(f"test_of_{name}.py", f"from test.test_{name} import *")
    project.write("test_of_socket.py", "from test.test_socket import BasicTCPTest, CreateServerTest")
    project.write("test_of_multiprocessing.py", MULTIPROCESSING)
    ran = project.run("test", ".", "--jobs", "4", "--", "-k", f"not ({' or '.join(KNOWN)})")
    assert ran.code == 0
    assert ran.output.count("PASS ") > 500
