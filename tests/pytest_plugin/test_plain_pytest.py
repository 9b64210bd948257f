"""The markers under plain pytest, alone and under launchers."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support import PATIENCE, missing, read_junit

SUITE = """
    import os, signal, unittest
    import pytest, torch, torch.distributed as dist

    def total():
        tensor = torch.ones(1)
        dist.all_reduce(tensor)
        return tensor.item()

    @pytest.mark.ranks(2, 3)
    def test_sizes(world): assert total() == world.size

    @pytest.mark.ranks(2)
    class Unit(unittest.TestCase):
        def test_method(self): assert total() == 2

    @pytest.mark.ranks(2)
    def test_second_fails(world):
        assert world.rank == 0, "wrong here"
        total()

    @pytest.mark.ranks(2)
    def test_innocent(): assert total() == 2

    @pytest.mark.ranks(2)
    @pytest.mark.xfail
    def test_expected(world): assert world.rank == 0

    @pytest.mark.requires(torch=">=99")
    def test_gated(): pass

    def test_plain(): assert not dist.is_initialized()
"""
LAUNCHED = {
    "test_sizes[ranks2]": "passed",
    "test_sizes[ranks3]": "skipped",
    "test_method": "passed",
    "test_second_fails": "failure",
    "test_innocent": "passed",
    "test_expected": "skipped",
    "test_gated": "skipped",
    "test_plain": "passed",
}
PYTEST = [sys.executable, "-m", "pytest"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]


def start(project, *command, **env):
    return subprocess.Popen(command, cwd=project.folder, env={**project.env, **env}, stdin=subprocess.DEVNULL)


def assert_merged(project):
    assert project.run("report", "ci-results").code == 1
    [junit] = project.folder.glob("ci-results/*/pytest/junit.xml")
    cases = read_junit(junit)
    assert {name: case.outcome for name, case in cases.items()} == LAUNCHED
    assert cases["test_second_fails"].message == "rank 1: AssertionError: wrong here (test_a.py:18)"
    assert "rank 0: lost its peer" in cases["test_second_fails"].text


def test_plain_pytest_runs_real_ranks(project):
    crash = "\n    @pytest.mark.ranks(2)\n    @pytest.mark.xfail\n    def test_crash(): os.abort()"
    project.write("test_a.py", SUITE + crash)
    assert start(project, *PYTEST, "--junitxml=out.xml").wait(PATIENCE) == 1
    cases = read_junit(project.folder / "out.xml")
    expected = {**LAUNCHED, "test_sizes[ranks3]": "passed", "test_crash": "failure"}
    assert {name: case.outcome for name, case in cases.items()} == expected
    assert "rank 1: AssertionError: wrong here" in cases["test_second_fails"].text


@pytest.mark.slow
def test_an_editor_can_run_one_size_of_one_test(project):
    project.write("test_a.py", SUITE)
    assert start(project, *PYTEST, "test_a.py::test_sizes[ranks3]", "--junitxml=out.xml").wait(PATIENCE) == 0
    assert list(read_junit(project.folder / "out.xml")) == ["test_sizes[ranks3]"]


@pytest.mark.slow
def test_an_options_value_may_be_a_path_too(project):
    project.write("unit/conftest.py", "def pytest_addoption(parser): parser.addoption('--size')")
    project.write("unit/test_a.py", "import pytest\n@pytest.mark.ranks(2)\ndef test_unit(): pass")
    project.write("other/test_b.py", "import pytest\n@pytest.mark.ranks(1)\ndef test_unit_too(): pass")
    assert project.run_pytest("-k", "unit", "unit", "other", "--size=2").code == 0


@pytest.mark.slow
def test_a_plugins_rerun_under_torchrun_keeps_the_failed_attempt(project):
    body = """
        import pytest
        turns = []
        @pytest.mark.ranks(2)
        def test_a():
            turns.append(1)
            assert len(turns) == 2, "the first time"
    """
    project.write("test_a.py", body)
    launcher = [*TORCHRUN, "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    process = start(
        project, *launcher, "--local-addr=127.0.0.1", "-m", "pytest", "--reruns=1", GLOO_SOCKET_IFNAME="lo"
    )
    assert process.wait(PATIENCE) == 0
    assert project.run("report", "ci-results").code == 0
    case = read_junit(next(project.folder.glob("ci-results/*/pytest/junit.xml")))["test_a"]
    assert "the first time" in case.element.find("flakyFailure").get("message")
    assert "(a plugin ran it again)" in case.text


@pytest.mark.slow
def test_under_torchrun(project):
    project.write("test_a.py", SUITE)
    launcher = [*TORCHRUN, "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    process = start(project, *launcher, "--local-addr=127.0.0.1", "-m", "pytest", GLOO_SOCKET_IFNAME="lo")
    assert process.wait(PATIENCE) == 1
    assert_merged(project)

    shutil.rmtree(next(project.folder.glob("ci-results/*/pytest/rank1")))
    assert project.run("report", "ci-results").code != 0
    cases = read_junit(next(project.folder.glob("ci-results/*/pytest/junit.xml")))
    assert cases["test_innocent"].message == "rank 1: left no journal and gave no result"


@pytest.mark.slow
def test_under_open_mpi(project):
    if not shutil.which("mpirun"):
        missing("Open MPI is not installed")
    project.write("test_a.py", SUITE)
    launcher = [
        "mpirun",
        "--allow-run-as-root",
        "--oversubscribe",
        "--mca",
        "oob_tcp_if_include",
        "lo",
        "-n",
        "2",
    ]
    assert start(project, *launcher, *PYTEST, GLOO_SOCKET_IFNAME="lo").wait(PATIENCE) == 1
    assert_merged(project)


@pytest.fixture
def two_hosts():
    """Two network namespaces, joined by a cable and by nothing else."""
    names = [f"ci-lib-{os.getpid()}-{side}" for side in (0, 1)]
    if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", names[0]], check=False).returncode:
        missing("network namespaces need root and iproute2")
    try:
        commands = [
            f"netns add {names[1]}",
            f"-n {names[0]} link add cable type veth peer cable netns {names[1]}",
        ]
        for side, name in enumerate(names):
            commands += [f"-n {name} addr add 192.0.2.{side + 1}/24 dev cable"]
            commands += [f"-n {name} link set {link} up" for link in ("lo", "cable")]
        for command in commands:
            subprocess.run(["ip", *command.split()], check=True)
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], check=False)


@pytest.mark.slow
def test_under_torchrun_across_two_hosts(project, two_hosts):
    project.write("test_a.py", SUITE)
    launcher = [*TORCHRUN, "--nnodes=2", "--master-addr=192.0.2.1", "--master-port=29500"]
    nodes = [
        start(
            project,
            *("ip", "netns", "exec", host, *launcher, f"--node-rank={node}", "-m", "pytest"),
            GLOO_SOCKET_IFNAME="cable",
        )
        for node, host in enumerate(two_hosts)
    ]
    assert [node.wait(PATIENCE) for node in nodes] == [1, 1]
    assert_merged(project)
