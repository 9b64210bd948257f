"""The command's surroundings: interpreters, terminals, locales and results folders."""

import os
import pty
import re
import resource
import select
import shlex
import subprocess
import sys
import venv

import pytest

from tests.support import PATIENCE, missing

pytestmark = pytest.mark.slow

PASSING = "import pytest\n@pytest.mark.ranks(2)\ndef test_a(): pass"


def test_interpreter_without_torch_is_named(project):
    venv.create(project.scratch / "bare")
    project.write("test_a.py", PASSING)
    ran = project.call("test", "test_a.py", "--python", project.scratch / "bare/bin/python")
    assert ran.code == 2
    assert "bare/bin/python has no torch and no pytest" in ran.output
    assert ran.outcomes == {"(job)": "error"}


def test_an_interpreter_that_was_found_on_the_path_is_named(project, monkeypatch):
    python = project.write("bin/python3", f'#!/bin/sh\nexec {sys.executable} "$@"')
    python.chmod(0o755)
    project.write("test_a.py", "def test_a(): pass")
    monkeypatch.setitem(sys.modules, "torch", None)  # as where ci-lib is installed apart
    ran = project.call("test", "test_a.py", env={"PATH": f"{python.parent}:{os.defpath}"})
    assert (ran.code, f"the tests run in {python}, the first Python on PATH" in ran.output) == (0, True)


def test_backend_without_devices_never_falls_back(project):
    project.write("test_a.py", PASSING)
    ran = project.call("test", "test_a.py", "--backend", "hccl", env={"ASCEND_RT_VISIBLE_DEVICES": ""})
    assert (ran.code, ran.outcomes) == (3, {"(job)": "error"})


def test_the_printed_command_reproduces_a_failure(project):
    project.write("sub dir/pytest.ini", "")
    project.write(
        "sub dir/test_luck.py",
        """
        import random, pytest
        @pytest.mark.ranks(1, 2)
        @pytest.mark.parametrize("text", ["it's $HOME"])
        def test_luck(world, text):
            assert world.rank == 0, f"{random.random()} {hash(text)}"
        """,
    )
    first = project.run("test", "sub dir")
    [command] = [
        line.partition("To reproduce: ")[2] for line in first.output.splitlines() if "To reproduce" in line
    ]
    again = project.run(*shlex.split(command)[1:])
    [(name, case)] = again.cases.items()
    assert (name, case.outcome) == ("test_luck[ranks2-it's $HOME]", "failure")
    assert case.message == first.cases[name].message


def test_whole_output_is_kept_and_the_report_is_bounded(project):
    project.write(
        "test_loud.py",
        r"""
        import os
        def test_quiet_first(): print("not mine")
        def test_loud():
            os.write(1, b"first words " + b"x" * 30_000_000 + b"\x1b[31m last\x00 words\xff")
            open("evidence.txt", "w").close()
            raise ValueError("中文")
        """,
    )
    ran = project.run(
        "test", "test_loud.py", env={"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    )
    assert ran.code == 1
    assert "Traceback" not in ran.output
    assert ran.junit.stat().st_size < 100_000
    text = ran.cases["test_loud"].text
    assert "first words" in text
    assert r" last\x00 words\xff" in text
    assert "not mine" not in text
    [log] = project.folder.glob("ci-results/*/test/logs/*test_loud.py.log")
    assert log.stat().st_size > 30_000_000
    assert (project.folder / "evidence.txt").exists()


def test_results_folder_that_cannot_be_made(project):
    project.write("test_a.py", PASSING)
    ran = project.call("test", "test_a.py", "--results", "test_a.py/results")
    assert ran.code == 3
    assert "Name another folder with --results" in ran.output


def test_read_only_checkout(project):
    project.write("test_a.py", PASSING)
    # Permissions would not bind root. The mount is the new namespace's own.
    script = 'mount --bind "$PWD" "$PWD" && mount -o remount,bind,ro "$PWD" && cd "$PWD" && exec "$@"'
    read_only = ["unshare", "-rm", "sh", "-c", script, "-"]
    if subprocess.run([*read_only, "true"], cwd=project.folder, check=False).returncode:
        missing("the kernel refuses user namespaces")
    refused = project.run("test", "test_a.py", under=read_only)
    assert refused.code == 3
    assert "Read-only file system. Name another folder with --results" in refused.output
    ran = project.run("test", "test_a.py", "--results", project.scratch / "results", under=read_only)
    assert (ran.code, ran.outcomes) == (0, {"test_a": "passed"})


def test_ranks_ask_no_name_server_but_tests_still_can(project):
    project.write(
        "test_a.py",
        """
        import contextlib, socket, pytest, torch.distributed as dist, torch.multiprocessing as mp

        def look_up(name):
            with contextlib.suppress(OSError):
                socket.getaddrinfo(f"{name}.invalid", 0)

        def rank_main(rank):
            dist.init_process_group("gloo", "tcp://localhost:29500", rank=rank, world_size=2)
            dist.barrier()
            look_up("spawned")

        @pytest.mark.ranks(2)
        def test_marked(): look_up("marked")

        def test_spawning(): mp.spawn(rank_main, nprocs=2)
        """,
    )
    name_server = project.write(
        "name_server.py",
        """
        import socket, subprocess, sys, threading
        server = socket.socket(type=socket.SOCK_DGRAM)
        server.bind(("127.0.0.1", 53))

        def refuse():
            while True:
                query, asker = server.recvfrom(512)
                print("asked:", query[13 : 13 + query[12]].decode(), flush=True)
                server.sendto(query[:2] + b"\\x81\\x83" + query[4:], asker)

        threading.Thread(target=refuse, daemon=True).start()
        sys.exit(subprocess.call(sys.argv[1:]))
        """,
    )
    project.write("resolv.conf", "nameserver 127.0.0.1\n")
    script = 'ip link set lo up && mount --bind resolv.conf /etc/resolv.conf && exec "$@"'
    apart = ["unshare", "-rmn", "sh", "-c", script, "-"]
    if subprocess.run([*apart, "true"], cwd=project.folder, check=False).returncode:
        missing("this user cannot make namespaces, or has no `ip`")
    ran = project.run("test", "test_a.py", under=[*apart, sys.executable, name_server])
    assert ran.code == 0
    assert set(re.findall(r"asked: (\w+)", ran.output)) == {"marked", "spawned"}


def test_full_disk_is_never_green(project):
    project.write(
        "test_many.py", "import pytest\n@pytest.mark.parametrize('n', range(60))\ndef test_n(n): pass"
    )
    limit = 6000  # bytes in any one file: room for part of the journal
    process = project.start(
        "test",
        "test_many.py",
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env={"PYTHONDONTWRITEBYTECODE": "1"},
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit)),
    )
    output = process.communicate(timeout=PATIENCE)[0].decode()
    assert process.returncode == 3
    assert "cannot write the journal" in output
    assert "Traceback" not in output
    report = project.run("report", "ci-results")
    assert report.code == 3
    assert " passed" in report.output


def test_two_runs_of_one_name_keep_apart(project):
    project.write("test_a.py", PASSING)
    processes = [project.start("test", "test_a.py", env={"CI_PIPELINE_ID": "7"}) for _ in range(2)]
    assert [project.finish(process).code for process in processes] == [0, 0]
    assert sorted(path.parent.name for path in project.folder.glob("ci-results/7/*/junit.xml")) == [
        "test",
        "test.2",
    ]


class Terminal:
    def __init__(self, project, *args, **env):
        self._ours, theirs = pty.openpty()
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
        self.process = project.start(*args, env={"TERM": "xterm", **env}, **streams)
        os.close(theirs)
        self.screen = ""

    def read_until(self, text):
        while text not in self.screen:
            assert select.select([self._ours], [], [], PATIENCE)[0], self.screen
            try:
                self.screen += os.read(self._ours, 65536).decode(errors="replace")
            except OSError:
                pytest.fail(f"no {text!r} in:\n{self.screen}")

    def type(self, line):
        os.write(self._ours, line.encode() + b"\n")


def test_terminal_shows_progress_and_a_failure_at_once(project):
    project.write(
        "test_a.py",
        """
        import os, time
        def test_fails(): raise ValueError("[bold]early")
        def test_waits():
            while not os.path.exists(os.environ["SCRATCH"] + "/go"): time.sleep(0.01)
        """,
    )
    terminal = Terminal(project, "test", "test_a.py", NO_COLOR="1", COLUMNS="40")
    for text in ("ValueError: [bold]early", "1/2", "1 failed", "test_a.py::test_waits"):
        terminal.read_until(text)
    (project.scratch / "go").touch()
    terminal.read_until("results: ")
    assert terminal.process.wait(PATIENCE) == 1
    assert "\x1b[31m" not in terminal.screen


def test_breakpoint_in_one_rank_outlasts_the_timeout(project):
    project.write(
        "test_a.py",
        """
        import pytest, torch
        @pytest.mark.ranks(2)
        def test_a(world):
            print("hello from", world.rank)
            breakpoint()
            torch.distributed.barrier()
        """,
    )
    terminal = Terminal(project, "test", "test_a.py", "--debug-rank", "1", "--timeout", "0.1")
    terminal.read_until("(Pdb)")
    terminal.read_until("[rank 0] hello from 0")
    terminal.type("p 'rank is %d' % world.rank")
    terminal.read_until("rank is 1")
    terminal.type("c")
    terminal.read_until("results: ")
    assert terminal.process.wait(PATIENCE) == 0


def test_post_mortem_in_one_rank(project):
    project.write("test_a.py", "import pytest\n@pytest.mark.ranks(2)\ndef test_a(world): 1 / 0")
    terminal = Terminal(project, "test", "test_a.py", "--debug-rank", "1", "--", "--pdb")
    terminal.read_until("(Pdb)")
    terminal.type("p 'rank is %d' % world.rank")
    terminal.read_until("rank is 1")
    terminal.type("c")
    terminal.read_until("results: ")
    assert terminal.process.wait(PATIENCE) == 1


@pytest.mark.parametrize("command", ["test", "run", "plan", "build", "gitlab", "report", "doctor", "init"])
def test_every_command_has_help_with_an_example(project, command):
    ran = project.call(command, "--help")
    assert ran.code == 0
    assert f"example: ci-lib {command}" in ran.output


@pytest.mark.parametrize(
    ("module", "unwanted"),
    [
        ("ci_lib.cli", {"rich", "pydantic", "docker", "torch"}),
        ("ci_lib.cli.test", {"pydantic", "docker", "torch"}),
    ],
)
def test_help_and_test_import_nothing_heavy(module, unwanted):
    script = f"import sys, {module}; print(*sys.modules)"
    assert unwanted.isdisjoint(subprocess.check_output([sys.executable, "-c", script], text=True).split())
