"""Workers patch parts of the standard library. CPython's own tests of those parts must not notice."""

import re
import subprocess

import pytest

from ci_lib.model.results.records import Outcome
from ci_lib.reports import journals
from tests.support import PATIENCE, PYTHON, missing

MULTIPROCESSING = """
    from test._test_multiprocessing import install_tests_in_module_dict
    install_tests_in_module_dict(globals(), "spawn")
"""
LEFT_OUT = (
    "ScandirThreadingTest",  # a race that can crash CPython 3.14 under plain pytest too
    "WithThreads",  # these two repeat the tests of `multiprocessing`, and start no processes of their own
    "WithManager",
)
# These pass under plain pytest, and may notice ci-lib. Each must fail for its known reason, or not at all.
NOTICE_US = {
    "test_empty_env": "CI_LIB_GANG",  # finds the variables through which a Python child is watched
    "test_stderr_flush": "ZeroDivisionError",  # lets a child die, and never looks
    "test_pass_fds_redirected": "Items in the",  # finds the descriptor through which ci-lib asks for a stack
}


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
    ran = project.finish(project.start("test", ".", "--python", PYTHON, "--", "-k", choice), 1800)
    [journal] = project.folder.glob("ci-results/*/*/journal.jsonl")
    verdicts = journals.read(journal).verdicts()
    assert sum(verdict.outcome is Outcome.PASSED for verdict in verdicts) > 500
    failures = [verdict for verdict in verdicts if verdict.outcome.is_bad]
    assert ran.code == bool(failures)
    assert len(failures) < 60
    for failure in failures:
        if reason := NOTICE_US.get(failure.test.rpartition("::")[2]):
            assert any(reason in rank.raised for rank in failure.ranks), failure.message
        else:
            assert fails_alike_under_pytest(project, failure), f"{failure.test}: {failure.message}"


def fails_alike_under_pytest(project, failure):
    """CPython's tests are written for its own runner and build, so a few fail under plain pytest too."""
    command = [PYTHON, "-m", "pytest", "-q", failure.test]
    plain = subprocess.run(
        command, cwd=project.folder, env=project.env, timeout=PATIENCE, capture_output=True, check=False
    )
    if plain.returncode < 0:
        return failure.signal == -plain.returncode
    theirs = set(re.findall(r"^E +([\w.]+)", plain.stdout.decode(errors="replace"), re.MULTILINE))
    ours = {word for rank in failure.ranks for word in re.findall(r"[\w.]+", rank.raised)}
    return plain.returncode == 1 and not theirs.isdisjoint(ours)
