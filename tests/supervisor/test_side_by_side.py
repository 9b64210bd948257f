"""Files run one at a time unless `--jobs` says otherwise. Side by side, they keep out of each other's ports."""

import os
import shutil
import sys

import pytest

from tests.support import wait_until

pytestmark = pytest.mark.slow

MEET = """
import os, pathlib, time
def meet(me, other):
    pathlib.Path(os.environ["SCRATCH"], me).touch()
    while not os.path.exists(os.environ["SCRATCH"] + "/" + other): time.sleep(0.01)
"""


def write_pair(project, body):
    project.write("meeting.py", MEET)
    for me, other in ("ab", "ba"):
        project.write(f"test_{me}.py", body.format(me=me, other=other))


def test_files_keep_pytests_order_and_the_callers_tmpdir(project):
    body = """
        import os, pytest
        def note(name):
            with open("order", "a") as file:
                file.write(name)
        def test_{name}():
            assert os.environ["TMPDIR"] == os.environ["SCRATCH"]
            note("{name}")
        @pytest.mark.ranks(1)
        def test_marked_{name}():
            note("{name}".upper())
    """
    for name in "abc":
        project.write(f"test_{name}.py", body.format(name=name))
    for _ in range(2):  # the second run knows durations, which must not change the order
        assert project.run("test", ".", env={"TMPDIR": str(project.scratch)}).code == 0
    assert (project.folder / "order").read_text() == "aAbBcC" * 2


@pytest.mark.parametrize("jobs", ["2", "auto"])
def test_a_failure_beside_a_neighbour_counts_and_gets_a_hint(project, jobs):
    if jobs == "auto" and len(os.sched_getaffinity(0)) < 2:
        pytest.skip("one core has room for one file")
    body = """
        import os
        from meeting import meet
        def test_{me}():
            try:
                os.mkdir("output")
            finally:
                print("Address already in use")
                meet("{me}", "{other}")
    """
    write_pair(project, body)
    ran = project.run("test", ".", "--jobs", jobs)
    assert sorted(ran.outcomes.values()) == ["failure", "passed"]
    [failed] = (case for case in ran.cases.values() if case.outcome == "failure")
    assert "It ran beside tests of test_" in failed.text
    assert (project.folder / "output").is_dir()


def test_a_stopped_test_loses_nothing_that_it_had_moved_to_its_tmpdir(project):
    project.write("data/weights", "trained")
    project.write("test_b.py", "def test_b(): pass")
    project.write(
        "test_a.py",
        """
        import os, shutil
        def test_a(tmp_path):
            shutil.move("data", tmp_path)
            os.kill(os.getpid(), 9)
        """,
    )
    ran = project.run("test", ".", "--jobs", "2", env={"TMPDIR": str(project.scratch)})
    [weights] = project.scratch.glob("*/pytest-of-*/pytest-0/test_a0/data/weights")
    assert weights.read_text() == "trained"
    assert f"{weights.parents[4]} is not removed" in ran.output
    shutil.rmtree(weights.parents[4])


def test_servers_on_one_port_each_answer_their_own(project):
    body = """
        import socket
        from meeting import meet
        def test_{me}():
            with socket.create_server(("127.0.0.1", 18732)) as server:
                meet("{me}", "{other}")
                with socket.create_connection(("localhost", 18732)) as client, server.accept()[0] as peer:
                    peer.sendall(b"{me}")
                    assert client.recv(1) == b"{me}"
                    assert server.getsockname()[1] == client.getpeername()[1] == 18732
                meet("{me}2", "{other}2")
    """
    write_pair(project, body)
    ran = project.run("test", ".", "--jobs", "2")
    assert ran.code == 0
    assert "use port 18732" in ran.output


@pytest.mark.parametrize("first", "ab")
def test_a_fixed_port_may_lie_within_another_gangs_lease(project, first):
    body = f"""
        import os, pathlib, socket
        from meeting import meet
        def test_{{me}}():
            chosen = pathlib.Path(os.environ["SCRATCH"], "port")
            if "{{me}}" == "a":
                chosen.write_text(os.environ["MASTER_PORT"])
            meet("{{me}}", "{{other}}")
            address = "127.0.0.1", int(chosen.read_text())
            if "{{me}}" != "{first}":
                meet("{{me}}2", "{{other}}2")
            with socket.create_server(address) as server:
                meet("{{me}}2", "{{other}}2")
                with socket.create_connection(address) as client, server.accept()[0] as peer:
                    peer.sendall(b"{{me}}")
                    assert client.recv(1) == b"{{me}}"
                meet("{{me}}3", "{{other}}3")
    """
    write_pair(project, body)
    assert project.run("test", ".", "--jobs", "2").code == 0


def test_a_server_that_we_cannot_move_fails_with_a_hint(project):
    body = f"""
        import subprocess
        from meeting import meet
        CODE = "import socket; server = socket.create_server(('127.0.0.1', 18733)); print(flush=True); input()"
        def test_{{me}}():
            with subprocess.Popen([{sys.executable!r}, "-I", "-c", CODE], stdin=-1, stdout=-1) as server:
                is_up = server.stdout.readline()
                meet("{{me}}", "{{other}}")
                server.communicate(b"\\n")
            assert is_up
    """
    write_pair(project, body)
    ran = project.run("test", ".", "--jobs", "2")
    assert sorted(ran.outcomes.values()) == ["failure", "passed"]
    assert "try --jobs 1" in ran.output


def test_a_socket_that_only_just_fits(project):
    project.write(
        "test_a.py",
        """
        import os, socket, tempfile
        def test_a():
            path = f"{tempfile.gettempdir()}/{os.getpid():x<102}"
            socket.socket(socket.AF_UNIX).bind(path)
            os.unlink(path)
        """,
    )
    assert project.run("test", ".", env={"TMPDIR": "/tmp"}).code == 0


def test_by_default_servers_take_turns_on_a_port_and_keep_it(project):
    project.write(
        "test_a.py",
        """
        import os, pathlib, socket, time
        def test_serves():
            with socket.create_server(("127.0.0.1", 18735)) as server:
                assert socket.SocketType.getsockname(server)[1] == 18735  # where other programs look for it
                pathlib.Path(os.environ["SCRATCH"], "up").touch()
                while not os.path.exists(os.environ["SCRATCH"] + "/go"): time.sleep(0.01)
        """,
    )
    first = project.start("test", ".")
    wait_until((project.scratch / "up").exists)
    second = project.start("test", ".")
    wait_until(
        lambda: (
            second.poll() is not None
            or any(
                "waiting for port 18735" in log.read_text()
                for log in project.folder.glob("ci-results/**/*.log")
            )
        )
    )
    (project.scratch / "go").touch()
    assert [project.finish(run).code for run in (first, second)] == [0, 0]
