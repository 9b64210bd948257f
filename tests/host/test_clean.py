import math
import os

from ci_lib.host.cleaning import old_results
from ci_lib.host.results import OTHER_NODE
from tests.reports.nights import write_job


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

    before, shown = files(), project.run("clean")
    assert (shown.code, files()) == (0, before)
    named = sorted(line.split()[-1].split("/")[1] for line in shown.output.splitlines() if " MB " in line)
    assert named == ["mixed", "old"]

    assert project.run("clean", "--yes").code == 0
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
