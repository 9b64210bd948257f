"""`ci-lib test --watch`, with real processes. One command has many rounds, since its start costs the most."""

import os
import signal
import sys
from pathlib import Path

import pexpect
import pytest

from ci_lib.watch_mode import loop
from tests.support import PATIENCE, wait_until
from tests.watch_mode import watcher
from tests.watch_mode.watcher import Watcher

pytestmark = pytest.mark.slow

VALUE = """
    import lib

    def test_value():
        assert lib.VALUE == 1
"""
# It holds its round until the test lets it go.
HELD = """
    import json, os, time
    from pathlib import Path

    import lib

    def test_held():
        data, scratch = json.loads(Path("data.json").read_text()), Path(os.environ["SCRATCH"])
        (scratch / "running").touch()
        while (scratch / "hold").exists():
            time.sleep(0.01)
        assert (lib.VALUE, data) == (1, 1)
"""
WRITING = """
    import importlib, os, subprocess, uuid
    from pathlib import Path

    def test_writes():
        count = Path("count.txt")
        count.write_text(str(int(count.read_text()) + 1))
        Path(f"made_{uuid.uuid4().hex}.py").write_text("")
        Path("staged").mkdir()
        Path("staged/module.py").write_text("")
        os.rename("staged", f"package_{uuid.uuid4().hex}")
        subprocess.run("date +%N >> shell.log; echo X = $$ > by_shell.py", shell=True, check=True)
        Path(os.fsdecode(b"not-utf8-\\xff")).write_text("")
        importlib.invalidate_caches()
        assert importlib.import_module("by_shell").X
"""


@pytest.fixture
def own_tmpdir(project):
    folder = project.scratch / "t"
    folder.mkdir()
    project.env.update(TMPDIR=str(folder), PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    project.env.pop("PYTHONDONTWRITEBYTECODE", None)
    return folder


def hold_a_round(project, trigger):
    (project.scratch / "hold").touch()
    (project.scratch / "running").unlink()
    trigger.touch()
    wait_until((project.scratch / "running").exists, "the test to run")


def test_each_way_of_saving_gives_the_new_verdict(project, own_tmpdir):
    lib, test = project.write("lib.py", "VALUE = 1\n"), project.write("test_value.py", VALUE)
    watch = Watcher(project, ".")
    assert watch.wait() == {"test_value": "passed"}
    for number, save in enumerate([*watcher.SAVES, watcher.in_the_same_second]):
        save(lib, f"VALUE = {number % 2}\n")
        assert watch.wait() == {"test_value": "passed" if number % 2 else "failure"}, save.__name__
    watcher.in_the_same_second(test, test.read_text().replace("== 1", "== 0"))
    assert watch.wait() == {"test_value": "passed"}

    watcher.by_rename(lib, "VALUE = (\n")
    assert list(watch.wait().values()) == ["error"]
    assert "SyntaxError" in watch.output
    for name in (".lib.py.swp", "lib.py~", "#lib.py#"):
        project.write(name, "")
    lib.write_text("VALUE = 0\n")
    assert watch.wait() == {"test_value": "passed"}
    assert set(watch.causes) == {"lib.py"}

    moved = project.scratch / "more"
    moved.mkdir()
    (moved / "test_more.py").write_text("def test_more(): pass")
    moved.rename(project.folder / "more")
    assert watch.wait() == {"test_value": "passed", "test_more": "passed"}
    (project.folder / "more/test_more.py").unlink()
    assert watch.wait() == {"test_value": "passed"}

    assert len(list(project.folder.glob("ci-results/*/*"))) == 1
    watch.process.send_signal(signal.SIGINT)
    assert project.finish(watch.process).code == 128 + signal.SIGINT
    assert not project.processes()
    assert not list(own_tmpdir.glob("ci-lib-*"))


def test_a_save_during_a_round_counts_and_the_tests_own_writes_do_not(project, own_tmpdir):
    lib, data = project.write("lib.py", "VALUE = 1\n"), project.write("data.json", "1")
    count, trigger = project.write("count.txt", "0"), project.write("notes.txt", "")
    project.write("test_held.py", HELD)
    project.write("test_writing.py", WRITING)
    watch = Watcher(project, ".")
    assert watch.wait() == {"test_held": "passed", "test_writes": "passed"}
    assert watch.causes == []
    for file, wrong, right in ((lib, "VALUE = 2\n", "VALUE = 1\n"), (data, "2", "1")):
        hold_a_round(project, trigger)
        watcher.in_the_same_second(file, wrong)
        (project.scratch / "hold").unlink()
        assert watch.wait()["test_held"] == "failure"
        assert watch.causes == ["notes.txt", file.name]
        watcher.by_rename(file, right)
        assert watch.wait()["test_held"] == "passed"
    assert count.read_text() == "7"

    hold_a_round(project, trigger)
    watch.process.kill()
    wait_until(lambda: not project.processes(), "every process to end")
    assert not list(own_tmpdir.glob("ci-lib-*"))


def test_failures_come_first_and_affected_leaves_the_rest_out(project, own_tmpdir):
    noting = "import os\ndef note(name):\n    with open(os.environ['SCRATCH'] + '/order', 'a') as f: f.write(name)\n"
    project.write("noting.py", noting)
    data, order = project.write("data.txt", "1"), project.scratch / "order"
    project.write(
        "test_a.py", "from noting import note\ndef test_a():\n    note('a')\n    open('data.txt').read()"
    )
    project.write(
        "test_z.py",
        """
        from noting import note

        state = []

        def test_y():
            note("y")
            state.append(1)

        def test_z():
            note("z")
            assert state and open("z.txt").read() == "good"
        """,
    )
    z = project.write("z.txt", "bad")
    durations = project.write("durations.json", '{"suites": {"test": {"test_z.py::test_y": 1000}}}')
    watch = Watcher(project, ".", "--affected", "--durations", durations)

    def after(file, text):
        order.write_text("")
        watcher.by_rename(file, text)
        return "".join(outcome[0] for _, outcome in sorted(watch.wait().items())), order.read_text()

    watch.wait()
    assert order.read_text() == "ayz"
    assert after(data, "2") == ("ppf", "zyza")
    assert after(z, "good") == ("spp", "zyz")  # alone it still fails, which must not decide
    assert "preview: test_z.py::test_z by itself: failed" in watch.output
    assert after(data, "3") == ("pss", "a")
    assert after(project.folder / "notes.txt", "") == ("sss", "")


def test_libraries_stay_imported_until_they_change(project, own_tmpdir):
    packages = project.scratch / "site-packages"
    packages.mkdir()
    logging = "import os\nwith open(os.environ['SCRATCH'] + '/imports', 'a') as log: log.write({!r})\n"
    library = packages / "library.py"
    library.write_text(
        logging.format("L") + "try:\n    from extra import VALUE\nexcept ImportError:\n    VALUE = 0\n"
    )
    own = project.write("own.py", logging.format("o"))
    project.write("test_it.py", "import library, own\ndef test_it():\n    assert library.VALUE == 1\n")
    flags = ("--preload", "library", "--preload", "own")
    watch = Watcher(project, ".", *flags, env={"PYTHONPATH": str(packages)})

    def after_a_save():
        (project.scratch / "imports").write_text("")
        own.touch()
        return watch.wait()["test_it"], (project.scratch / "imports").read_text()

    assert watch.wait() == {"test_it": "failure"}
    assert after_a_save() == ("failure", "o")
    (packages / "extra.py").write_text("VALUE = 1\n")
    assert after_a_save() == ("passed", "Lo")
    assert "extra.py has changed, so the libraries are imported again" in watch.output
    (packages / "extra.py").write_text("VALUE = 22\n")
    assert after_a_save() == ("failure", "Lo")
    for pid in set(project.processes()) - {watch.process.pid}:  # as for lack of memory
        if b"library_parent" in Path(f"/proc/{pid}/cmdline").read_bytes():
            os.kill(pid, signal.SIGKILL)
    assert after_a_save() == ("failure", "Lo")


def test_what_cannot_be_watched_is_refused(project):
    project.write("test_it.py", "")
    ran = project.call("test", ".", "--watch", "--image", "any")
    assert (ran.code, "--watch starts no container" in ran.output) == (2, True)


def test_old_results_go_but_for_one_copy_of_each_file_that_a_test_has_left(tmp_path):
    folder, kept = tmp_path / "test", {}

    def end_round(text):
        (folder / "files/1").mkdir(parents=True)
        (folder / "journal.jsonl").write_text(text)
        (folder / "files/1/data").write_text(text)
        os.utime(folder / "files/1/data", (1, 1))
        (folder / "files/1/link").symlink_to("nowhere")
        loop._remove_results(folder, kept)
        return sorted(path.read_text() for path in tmp_path.rglob("*") if path.is_file())

    assert [end_round(text) for text in "aaba"] == [["a"], ["a"], ["a", "b"], ["a", "b"]]
    assert len(list(tmp_path.iterdir())) == 2
    assert len([path for path in tmp_path.rglob("*") if path.is_symlink()]) == 1
    for path in list(tmp_path.rglob("data")):  # the user has tidied up
        path.unlink()
    assert end_round("a") == ["a"]


def test_on_a_terminal_enter_starts_a_round_and_ctrl_c_ends_the_command(project, own_tmpdir):
    project.write("test_it.py", "def test_it(): pass")
    command = ["-m", "ci_lib", "test", "--watch"]
    with pexpect.spawn(
        sys.executable, command, cwd=project.folder, env=project.env, timeout=PATIENCE
    ) as terminal:
        for press in (terminal.sendline, terminal.sendintr):
            terminal.expect("1 passed")
            terminal.expect("Enter runs the tests again")
            press()
        terminal.expect(pexpect.EOF)
        assert terminal.wait() == 128 + signal.SIGINT
