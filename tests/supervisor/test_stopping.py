"""Whatever ends a run, nothing is left behind and the report tells the truth."""

import contextlib
import os
import signal
from pathlib import Path

import pytest

from tests.support import read_junit, wait_until

STUCK = """
    import os, subprocess, threading
    from pathlib import Path
    import pytest

    pytestmark = pytest.mark.ranks(2)

    def test_before(): pass

    def test_stuck(world):
        subprocess.Popen(["sleep", "600"], start_new_session=True)
        print("so far so good")
        (world.workdir / f"left{world.rank}").touch()
        Path(os.environ["SCRATCH"], f"stuck{world.rank}").write_text(os.environ["CI_LIB_GANG"])
        threading.Event().wait()

    def test_after(): pass
"""


def start_stuck(project, *args):
    project.write("test_stuck.py", STUCK)
    process = project.start("test", "test_stuck.py", "--jobs", "1", *args)
    for rank in (0, 1):
        wait_until(lambda rank=rank: (mark := project.scratch / f"stuck{rank}").exists() and mark.read_text())
    return process


def runner_of(project):
    command_lines = {pid: Path(f"/proc/{pid}/cmdline").read_bytes() for pid in project.processes()}
    [pid] = [pid for pid, line in command_lines.items() if b"ci_lib.supervisor.main" in line]
    return pid


def assert_nothing_is_left(project):
    wait_until(lambda: not project.processes(), "every process to end")
    assert not Path((project.scratch / "stuck0").read_text()).parent.exists()
    kept = project.folder.glob("ci-results/*/test/files/*test_stuck/*")
    assert sorted(path.name for path in kept) == ["left0", "left1"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_signal_stops_everything_and_still_reports(project, number):
    process = start_stuck(project)
    process.send_signal(number)
    ran = project.finish(process)
    assert ran.code == 128 + number
    assert not project.processes()
    assert ran.outcomes == {"test_before": "passed", "test_stuck": "error", "test_after": "error"}
    assert "in test_stuck" in ran.cases["test_stuck"].text
    assert "so far so good" in ran.cases["test_stuck"].text
    assert ran.cases["test_after"].message == f"did not run: stopped by {number.name}"
    assert_nothing_is_left(project)


def test_after_sigkill_the_report_is_rebuilt_from_the_journal(project):
    stale = project.write("junit.xml", "<testsuites/>")
    process = start_stuck(project, "--junit", stale)
    process.kill()
    assert_nothing_is_left(project)
    assert not stale.exists()
    [journal] = project.folder.glob("ci-results/*/test/journal.jsonl")
    with journal.open("a") as file:
        file.write('{"type":"Verdict","test":"test_stuck.py::test_stuck","outco')

    assert project.run("report", "ci-results").code == 3
    cases = read_junit(journal.with_name("junit.xml"))
    assert cases["test_before"].outcome == "passed"
    assert (cases["test_stuck"].outcome, cases["test_after"].outcome) == ("error", "error")
    assert cases["test_stuck"].message.startswith("did not finish")


def test_killed_runner_is_a_fault_of_the_infrastructure(project):
    process = start_stuck(project)
    os.kill(runner_of(project), signal.SIGKILL)
    ran = project.finish(process)
    assert ran.code == 3
    assert ran.cases["test_stuck"].message == "did not finish: ci-lib's supervisor was killed by SIGKILL"
    assert_nothing_is_left(project)


def test_cancelled_container_signals_every_process_children_first(project):
    process = start_stuck(project)
    for pid in sorted(project.processes(), reverse=True):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGTERM)
    ran = project.finish(process)
    assert ran.code == 143
    assert (ran.outcomes["test_before"], ran.outcomes["test_stuck"]) == ("passed", "error")
    assert_nothing_is_left(project)


def test_deadline_ends_the_run_with_a_report(project):
    project.write("test_stuck.py", STUCK)
    ran = project.run("test", "test_stuck.py::test_stuck", "--deadline", "4")
    assert ran.code == 1
    assert "the deadline of 4 s has passed" in ran.output
    assert set(ran.outcomes.values()) == {"error"}
    assert not project.processes()


def test_leaks_are_ended_and_reported_and_verdicts_stand(project):
    project.write(
        "test_daemon.py",
        """
        import subprocess
        def test_daemon():
            subprocess.run("setsid env -i sleep 654 & echo $! > $SCRATCH/pid", shell=True)
        """,
    )
    project.write(
        "test_thread.py",
        """
        import threading
        def test_thread():
            threading.Thread(target=threading.Event().wait).start()
        """,
    )
    ran = project.run("test", ".", "--grace", "2")
    assert (ran.code, ran.outcomes) == (0, {"test_daemon": "passed", "test_thread": "passed"})
    assert "leak: test_daemon.py::test_daemon left running" in ran.output
    assert "was still exiting after 2 s" in ran.junit.read_text()
    assert not Path("/proc", (project.scratch / "pid").read_text().strip()).exists()


def test_a_test_can_wait_for_all_its_children(project):
    for number, call in enumerate(["wait", "wait3, 0", "waitpid, -1, 0", "waitid, os.P_ALL, 0, os.WEXITED"]):
        body = f"pytest.raises(ChildProcessError, os.{call})"
        project.write(f"test_{number}.py", f"import os, pytest\ndef test_{number}(): {body}")
    assert project.run("test", ".", "--timeout", "60").code == 0


def test_crash_at_exit_is_not_green(project):
    project.write("test_exit.py", "import atexit, os\ndef test_fine(): atexit.register(os.abort)")
    ran = project.run("test", "test_exit.py")
    assert (ran.code, ran.outcomes) == (1, {"test_fine": "passed", "test_fine (exit)": "error"})
    assert "SIGABRT" in ran.cases["test_fine (exit)"].message


@pytest.mark.slow
@pytest.mark.parametrize("runs", [6, pytest.param(20, marks=pytest.mark.exhaustive)])
def test_many_runs_at_once(project, runs):
    project.write(
        "test_ports.py",
        """
        import os, socket
        import pytest, torch, torch.distributed as dist, torch.multiprocessing as mp

        @pytest.mark.ranks(2)
        @pytest.mark.parametrize("turn", range(3))
        def test_marked(turn):
            dist.destroy_process_group()
            dist.init_process_group("gloo")
            dist.barrier()

        def rank_main(rank, token):
            dist.init_process_group("gloo", "tcp://127.0.0.1:29500", rank=rank, world_size=2)
            tokens = [None, None]
            dist.all_gather_object(tokens, token)
            assert tokens == [token, token]

        def test_fixed_port():
            mp.spawn(rank_main, (os.getpid(),), nprocs=2)
        """,
    )
    processes = [project.start("test", "test_ports.py") for _ in range(runs)]
    for process in processes:
        ran = project.finish(process)
        assert (ran.code, list(ran.outcomes.values())) == (0, ["passed"] * 4)
    assert not project.processes()
    assert len(list(project.folder.glob("ci-results/*/*/junit.xml"))) == runs
