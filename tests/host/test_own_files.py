"""On the host, ci-lib replaces and removes only what it has made."""

import os
import tarfile

import pytest

from ci_lib.cli import main
from ci_lib.execution.cancellation import Cancellation
from ci_lib.host import artifacts
from ci_lib.linux import artifacts as packing
from ci_lib.linux import build_locks
from ci_lib.model.job_spec import JobSpec
from ci_lib.model.suite import Suite
from tests.reports.nights import passed, write_job

OUTPUTS = ("report.html", "report.md", "report.json", "durations.json", "all.xml")
MINE = (
    "my notes\n",
    "# Report\n\n**Mine.**\n",
    '{"format": 1, "mine": 2}',
    "<!doctype html>\n<html>",
    "<project/>",
)


@pytest.fixture
def report(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_job(tmp_path / "results", [passed("a")])
    return lambda *flags: main(["report", "results", "--out", ".", "--junit", "all.xml", *flags])


@pytest.mark.parametrize("name", OUTPUTS)
def test_a_report_replaces_its_own_files_and_no_other(report, tmp_path, capsys, name):
    assert (report(), report(), capsys.readouterr().err) == (0, 0, "")
    for text in MINE:
        (tmp_path / name).write_text(text)
        assert report() == (0 if name == "durations.json" else 2)
        assert (tmp_path / name).read_text() == text
        assert f"{name} " in capsys.readouterr().err


def test_a_damaged_previous_report_is_replaced(report, tmp_path):
    (tmp_path / "report.json").write_bytes(bytes(100))
    assert report("--previous", "report.json") == 0
    assert "Nothing is compared" in (tmp_path / "report.json").read_text()


def test_junit_is_rebuilt_only_in_a_folder_of_ours(report, tmp_path):
    (tmp_path / "results/tool").mkdir()
    (tmp_path / "results/tool/journal.jsonl").write_text("{}")
    theirs, [ours] = tmp_path / "results/tool/junit.xml", tmp_path.glob("results/1/*")
    for path in (theirs, ours / "junit.xml"):
        path.write_text("<testsuite/>")
    report()
    assert (theirs.read_text(), "testcase" in (ours / "junit.xml").read_text()) == ("<testsuite/>", True)


def test_a_run_keeps_the_users_files_and_links(project):
    test = project.write("test_a.py", "def test_a(): pass")
    assert project.call("test", "--junit", "test_a.py", ".").code == 2
    mine = [project.write(name, "mine") for name in ("imports.json", "durations.json", ".gitignore")]
    (project.folder / "link.xml").symlink_to(project.write("kept/junit.xml", "<testsuites/>"))
    assert project.call("test", ".", "--results", ".", "--junit", "link.xml").code == 0
    assert [path.read_text() for path in (test, *mine)] == ["def test_a(): pass", *["mine"] * 3]
    assert "test_a" in (project.folder / "kept/junit.xml").read_text()


def test_a_link_to_standard_output_stays_where_that_is_a_file(project):
    project.write("test_a.py", "def test_a(): pass")
    (project.folder / "stdout").symlink_to("/proc/self/fd/1")
    ran = project.run("test", ".", "--junit", "stdout")
    assert (ran.code, "</testsuites>" in ran.output, "1 passed" in ran.output) == (0, True, True)
    assert (project.folder / "stdout").is_symlink()


def tree(folder):
    return {path.name: path.read_text() for path in folder.rglob("*") if path.is_file()}


def packed(project, **files):
    """Leaves the archive that a container with these files would."""
    inside = project.scratch.with_name("inside")
    (inside / "dist").mkdir(parents=True)
    for name, text in files.items():
        (inside / "dist" / name).write_text(text)
    packing.pack(str(inside), str(project.scratch), ["dist"])
    return project.scratch / packing.ARCHIVE


@pytest.mark.parametrize("is_per_cell", [False, True])
def test_artifacts_spare_what_the_user_saves_meanwhile(project, monkeypatch, is_per_cell):
    def job(*_):
        packed(project, wheel="built", notes="old")
        project.write("dist/notes", "edited")
        project.write("dist/new", "saved")
        return ()

    monkeypatch.setenv("GITLAB_CI", "true")
    spec = JobSpec(Suite("s"), str(project.folder), str(project.scratch), 1)
    [note] = artifacts.run_and_keep(["dist"], is_per_cell, job, spec, Cancellation())
    assert "dist/notes has changed" in note.text
    assert tree(project.folder) == {
        "notes": "edited",
        "new": "saved",
        **({} if is_per_cell else {"wheel": "built"}),
    }
    with tarfile.open(project.scratch / packing.ARCHIVE) as archive:
        assert archive.getnames() == ["dist/notes", "dist/wheel"]


def test_a_cells_artifacts_leave_the_tree_as_it_was(project):
    project.write("dist/notes", "mine")
    with artifacts.unpacked([packed(project, wheel="built", notes="the cell's")], project.folder):
        assert tree(project.folder) == {"wheel": "built", "notes": "the cell's"}
    assert tree(project.folder) == {"notes": "mine"}


def test_a_build_lock_goes_only_if_we_marked_it_and_its_builder_is_gone(tmp_path):
    lock = tmp_path / "lock"
    for text in ("mine", ""):
        lock.write_text(text)
        assert (build_locks.remove_if_abandoned(str(lock)), lock.read_text()) == (False, text)
    held = build_locks.hold(str(lock))
    assert (build_locks.remove_if_abandoned(str(lock)), lock.exists()) == (False, True)
    os.close(held)
    assert (build_locks.remove_if_abandoned(str(lock)), lock.exists()) == (True, False)
