"""Frozen processes of ours, full disks and low limits end a run with exit code 3, and blame no test."""

import json
import os
import resource
import subprocess

import pytest

from tests.support import missing, wait_until

pytestmark = pytest.mark.slow

IMPATIENT = {"CI_LIB_ANSWER_TIMEOUT": "8"}
FREEZING = """
    import os, signal
    from ci_lib.linux import processes

    def supervisor(pid):
        is_it = "ci_lib.supervisor.main" in processes.command_line(pid)
        return pid if is_it else supervisor(processes.look_up(pid).parent)

    def test_first(): pass
    def test_freezes(): os.kill({victim}, signal.SIGSTOP)
"""
FILLING = """
    import contextlib, multiprocessing, os

    def fill(folder):
        with contextlib.suppress(OSError), open(folder + "/filling", "wb", buffering=0) as file:
            while True:
                file.write(bytes(4096))
"""


def on_small_disk(project, folder):
    folder.mkdir(exist_ok=True)
    under = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=4m tmpfs "$0" && exec "$@"', str(folder)]
    if subprocess.run([*under, "true"], check=False).returncode:
        missing("the kernel refuses user namespaces")
    return under


@pytest.mark.parametrize(
    ("victim", "said"), [("os.getppid()", "gave no answer"), ("supervisor(os.getpid())", "no sign of life")]
)
def test_a_frozen_process(project, victim, said):
    project.write("test_a.py", FREEZING.format(victim=victim))
    ran = project.run("test", ".", "--grace", "1", env=IMPATIENT)
    assert (ran.code, said in ran.output) == (3, True)
    wait_until(lambda: not project.processes())


def test_a_frozen_keeper_is_no_command_that_hangs(project):
    project.write("pipelines/ci.yml", "version: 1\nsuites: {s: {command: kill -STOP $PPID, timeout: 2}}")
    assert project.run("run", "s", env=IMPATIENT).code == 3


def test_a_death_that_cannot_be_recorded_is_an_error(project):
    test = """
    def test_a():
        fill(os.environ["TMPDIR"])
        child = multiprocessing.get_context("fork").Process(target=os.abort)
        child.start()
        child.join()
        os.remove(os.environ["TMPDIR"] + "/filling")
    """
    project.write("test_a.py", FILLING + test)
    folder = project.scratch / "tmp"
    ran = project.run("test", ".", env={"TMPDIR": str(folder)}, under=on_small_disk(project, folder))
    assert (ran.code, ran.outcomes) == (3, {"test_a": "error"})
    assert "could not record" in ran.cases["test_a"].message


def test_a_full_results_disk(project):
    folder = project.scratch / "results"
    project.write(
        "test_a.py", FILLING + f"\n    def test_a(): fill('{folder}'); print('x' * 100_000, flush=True)"
    )
    ran = project.run("test", ".", "--results", folder, under=on_small_disk(project, folder))
    assert (ran.code, "is full" in ran.output) == (3, True)


@pytest.mark.parametrize("files", [7, 12, 16, 20])
def test_a_low_limit_on_files(project, files):
    project.write("test_a.py", "import pytest\n@pytest.mark.ranks(8)\ndef test_a(world): pass")
    ran = project.run(
        "test", ".", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (files, files))
    )
    assert (ran.code, "open files" in ran.output) == (3, True)


def test_a_keeper_that_cannot_fork(project):
    # `ulimit -u` does not bind root, so the kernel's refusal is raised in its place.
    refusal = """
        import os
        def refuse(): raise BlockingIOError(11, "Resource temporarily unavailable")
        os.fork = refuse
    """
    project.write("conftest.py", refusal)
    project.write("test_a.py", "def test_a(world): pass")
    ran = project.run("test", ".")
    assert (ran.code, "ulimit -u" in ran.output) == (3, True)


def test_a_report_from_a_read_only_folder(project):
    project.write("test_a.py", "def test_a(): 1 / 0")
    project.run("test", ".")
    script = 'mount --bind ci-results ci-results && mount -o remount,bind,ro ci-results && exec "$@"'
    on_small_disk(project, project.scratch / "probe")
    flags = ("--out", "out", "--junit", "out/all.xml")
    assert project.run("report", *flags, under=["unshare", "-rm", "sh", "-c", script, "-"]).code == 1
    assert (
        "could not be rebuilt" in json.loads((project.folder / "out/report.json").read_text())["notices"][0]
    )
    assert "ZeroDivisionError" in (project.folder / "out/all.xml").read_text()


def test_a_closed_standard_output(project):
    project.write("test_a.py", "def test_a(): pass")
    ran = project.run("test", ".", preexec_fn=lambda: os.close(1))
    assert (ran.code, ran.output) == (0, "warning: standard output is closed, so nothing is shown.\n")


@pytest.mark.parametrize(
    "value", ["NaN", "Infinity", "-1", "1" * 400, "[" * 100_000], ids=lambda text: text[:9]
)
def test_absurd_durations(project, value):
    project.write("test_a.py", "def test_a(): pass")
    project.write("d.json", '{"suites": {"test": {"a": ' + value + "}}}")
    ran = project.run("test", ".", "--durations", "d.json")
    assert (ran.code, ran.output.startswith("error: d.json is not a file of durations")) == (2, True)


def test_a_killed_build_holds_up_no_other(project):
    tests = """
        import os, threading, pytest, torch.distributed as dist
        from torch.utils.file_baton import FileBaton

        def take(name): return FileBaton(os.environ["SCRATCH"] + name).try_acquire()

        def test_a(world):
            if world.rank == 0:
                assert take("/lock")
            dist.barrier()
            assert world.rank == 1 or not take("/lock")
            assert world.rank == 0
            threading.Event().wait()

        def test_b():
            if not os.fork():
                take("/other")
                os._exit(0)
            os.wait()
            assert take("/other")
    """
    project.write("test_a.py", tests)
    assert project.run("test", ".").outcomes == {"test_a": "failure", "test_b": "passed"}
    assert not (project.scratch / "lock").exists()


def test_a_pipe_hides_no_failure_of_a_command(project):
    project.write("pipelines/ci.yml", "version: 1\nsuites: {s: {command: ['false | cat', 'false; true']}}")
    assert set(project.run("run", "s").outcomes.values()) == {"failure"}
