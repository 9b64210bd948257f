"""Files that run at once see the project's own folder, and keep out of each other's files and ports."""

import subprocess
import sys

import pytest

from tests.support import missing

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


@pytest.fixture
def namespaces():
    if subprocess.run(["unshare", "-rm", "true"], check=False).returncode:
        missing("the kernel refuses user namespaces")


@pytest.fixture
def refusing(namespaces):
    """The limit is the new user namespace's own, so the rest of the machine does not notice it."""
    return ["unshare", "-r", "sh", "-c", 'echo 0 > /proc/sys/user/max_mnt_namespaces && exec "$@"', "-"]


SAME_NAME = """
    import os, pathlib
    from meeting import meet
    def test_{me}(pytestconfig):
        assert pathlib.Path.cwd() == pytestconfig.rootpath == pathlib.Path(__file__).parent
        assert [str(path) for path in pathlib.Path().rglob("*.bin") if "ci-results" not in str(path)] == ["data/a.bin"]
        try:
            os.mkdir("output")
        finally:
            meet("{me}", "{other}")
        pathlib.Path("output/{me}").touch()
        pathlib.Path("data/{me}").touch()
"""


@pytest.mark.parametrize("is_refused", [False, True], ids=["covers", "no-namespaces"])
def test_new_entries_stay_apart_and_go_to_the_results(project, refusing, is_refused):
    project.write("data/a.bin", "")
    write_pair(project, SAME_NAME)
    ran = project.run("test", ".", "--jobs", "2", under=refusing if is_refused else ())
    assert ran.outcomes == {"test_a": "passed", "test_b": "passed"}
    assert sorted(path.name for path in project.folder.glob("ci-results/*/test/files/*/output/*")) == [
        "a",
        "b",
    ]
    assert sorted(path.name for path in project.folder.glob("data/*")) == ["a", "a.bin", "b"]
    assert not (project.folder / "output").exists()
    assert ("files now run one at a time" in ran.output, "runs again alone" in ran.output) == (
        is_refused,
    ) * 2


def test_a_pass_on_a_neighbours_file_is_not_silent(project, refusing):
    body = """
        import pathlib
        from meeting import meet
        def test_{me}():
            pathlib.Path("{me}.out").touch()
            meet("{me}", "{other}")
            assert pathlib.Path("{other}.out").exists()
    """
    write_pair(project, body)
    assert (
        "may have seen each other's files" in project.run("test", ".", "--jobs", "2", under=refusing).output
    )


def test_what_a_cover_forbids_is_done_alone(project, namespaces):
    project.write("data/old", "")
    project.write(
        "test_a.py", "import os\ndef test_a(): open('new', 'w').close(); os.rename('new', 'data/new')"
    )
    project.write("test_b.py", "def test_b(): pass")
    assert project.run("test", ".", "--jobs", "2").code == 0
    assert (project.folder / "data/new").exists()


def test_a_cover_gives_no_privileges(project, namespaces):
    body = """
        import os, pytest
        def test_{me}(tmp_path):
            assert os.path.ismount(".") or "cover" in open("/proc/self/mountinfo").read()
            (tmp_path / "secret").touch(0)
            with pytest.raises(PermissionError): open(tmp_path / "secret")
    """
    write_pair(project, body)
    assert (
        project.run("test", ".", "--jobs", "2", under=["unshare", "--map-user=1000", "--map-group=1000"]).code
        == 0
    )


def test_reports_of_plugins_stay_in_the_project(project):
    project.write(
        "conftest.py",
        """
        def pytest_configure(): open("started.txt", "w").close()
        def pytest_unconfigure(): open("report.txt", "w").close()
        """,
    )
    project.write("test_a.py", "def test_a(): open('left.txt', 'w').close()")
    assert project.run("test", ".").code == 0
    assert sorted(path.name for path in project.folder.glob("*.txt")) == ["report.txt", "started.txt"]


def test_two_runs_in_one_folder_keep_apart(project, namespaces):
    write_pair(project, SAME_NAME)
    project.write("data/a.bin", "")
    runs = [project.start("test", f"test_{name}.py") for name in "ab"]
    assert [project.finish(run).code for run in runs] == [0, 0]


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


def test_a_server_that_we_cannot_move_runs_alone(project):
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
    assert ran.code == 0
    assert "runs again alone, since tests beside it may have used its port" in ran.output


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


@pytest.mark.parametrize(
    "move",
    [
        "shutil.move(a, b)",
        "subprocess.run(['mv', a, b], check=True)",
        "subprocess.run(f'{sys.executable} -c \"import shutil; shutil.move(*%r)\"' % [a, b], shell=True, check=True)",
    ],
    ids=["python", "mv", "child"],
)
def test_a_folder_of_the_project_can_be_moved_away_and_back(project, namespaces, move):
    project.write("data/precious", "kept")
    project.write("test_b.py", "def test_b(): pass")
    project.write(
        "test_a.py",
        f"""
        import os, shutil, subprocess, sys
        def move(a, b): {move}
        def test_a(tmp_path):
            move("data", f"{{tmp_path}}/data")
            assert not os.path.exists("data")
            move(f"{{tmp_path}}/data", "data")
        """,
    )
    assert project.run("test", ".", "--jobs", "2").code == 0
    assert (project.folder / "data/precious").read_text() == "kept"


def test_a_removal_whose_error_is_ignored_still_happens(project, namespaces):
    project.write("result.txt", "stale")
    project.write("test_b.py", "def test_b(): pass")
    project.write(
        "test_a.py",
        """
        import contextlib, pathlib
        def test_a():
            with contextlib.suppress(Exception):
                pathlib.Path("result.txt").unlink()
            assert pathlib.Path("result.txt").exists()
        """,
    )
    assert project.run("test", ".", "--jobs", "2").outcomes == {"test_a": "failure", "test_b": "passed"}
