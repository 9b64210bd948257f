import math
import os
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st

from ci_lib.host import reporting
from ci_lib.host.clean import old_results
from ci_lib.host.results import OTHER_NODE
from tests.reports.nights import failed, passed, skipped, write_job
from tests.reports.test_reruns import commands, write


def test_clean_shows_first_and_removes_only_old_results(project):
    base, elsewhere = project.folder / "ci-results", project.scratch / "elsewhere"
    for folder, run in (
        (base, "old"),
        (base, "mixed"),
        (elsewhere, "linked"),
        (base, "recent"),
        (base, "last"),
    ):
        write_job(folder, [], run=run)
    write_job(base, [], run="only", suite="rare")
    (base / "link").symlink_to(elsewhere / "linked")
    project.write("ci-results/mixed/notes.txt", "mine")
    project.write("ci-results/other/tool/journal.jsonl", "{}")
    project.write("ci-results/durations.json", "{}")
    for journal in (*base.glob("*/*/journal.jsonl"), *elsewhere.glob("*/*/journal.jsonl")):
        if "recent" not in journal.parts:
            os.utime(journal, (0, 0))
    project.env["DOCKER_HOST"] = f"unix://{project.scratch}/none"

    def files():
        return {path for folder in (base, elsewhere) for path in folder.rglob("*")}

    before, shown = files(), project.call("clean")
    assert (shown.code, files()) == (0, before)
    named = sorted(line.split()[-1].split("/")[1] for line in shown.output.splitlines() if " MB " in line)
    assert named == ["mixed", "old"]

    assert project.call("clean", "--yes").code == 0
    gone = {path.relative_to(base).parts[0] for path in before - files()}
    assert gone == {"mixed", "old"}
    assert not (base / "old").exists()
    assert [path.name for path in (base / "mixed").iterdir()] == ["notes.txt"]


def test_trials_and_other_nodes_leave_nothing_that_stays(tmp_path):
    write_job(tmp_path, [], run="last")
    write_job(tmp_path / "bisect", [], run="trial")
    for name in ("unit.node1", "mine.node1"):
        (tmp_path / "far" / name).mkdir(parents=True)
    (tmp_path / "far/unit.node1" / OTHER_NODE).touch()
    for leftover in old_results(tmp_path, before=math.inf):
        leftover.remove()
    assert [path.name for path in tmp_path.glob("[bf]*/*") if path.is_dir()] == ["mine.node1"]
    assert list(tmp_path.glob("last/*/journal.jsonl"))


def said(base):
    """All that the report says of its jobs."""
    report, documents = reporting.gather([base], None, None, strict=False)
    return replace(report, notices=()), list(documents)


def clean(base, before=math.inf):
    for leftover in old_results(base, before):
        leftover.remove()


@settings(max_examples=60)
@given(st.lists(st.tuples(commands(), st.integers(0, 4), st.booleans()), min_size=2, max_size=6))
def test_the_report_says_the_same_afterwards(history):
    with tempfile.TemporaryDirectory() as folder:
        for number, (command, run, is_old) in enumerate(history):
            write(folder, number, str(run), command)
            os.utime(f"{folder}/{run}/{number}/journal.jsonl", (0, 0 if is_old else 2))
        before = said(Path(folder))
        clean(Path(folder), before=1)
        assert said(Path(folder)) == before


def test_a_failure_stays_for_as_long_as_it_stands(tmp_path):
    for run, verdict in enumerate((failed, skipped)):
        write_job(tmp_path, [verdict("a.py::a"), passed("a.py::b")], run=str(run), commit="same")
    clean(tmp_path)
    assert said(tmp_path)[0].exit_code == 1
    write_job(tmp_path, [passed("a.py::a"), passed("a.py::b")], run="2", commit="same")
    clean(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["2"]


def test_a_folder_of_the_users_that_has_a_copy_of_a_journal_stays(tmp_path):
    shutil.copytree(write_job(tmp_path, [passed("a")], run="old"), tmp_path / "notes/bug")
    write_job(tmp_path, [passed("a")], run="new")
    clean(tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["new", "notes"]
