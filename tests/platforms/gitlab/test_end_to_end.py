"""gitlab-ci-local runs a generated pipeline, whose jobs install and use the real ci-lib."""

import json
import os
import shutil
import sys
from dataclasses import replace

import pytest

from ci_lib.cli import main
from tests.installing import build_wheel, call, commit, offline
from tests.reports.nights import failed, passed, write_job
from tests.support import missing, read_junit

pytestmark = pytest.mark.slow

PIPELINE = """
    version: 1
    gitlab: {install: ./%s}
    matrices:
      checks: {axes: {NPU_ASD_ENABLE: [0, 2]}}
    suites:
      "it's $X": {tests: tests, ranks: 2, shards: 2, fallback_packages: []}
    workflows:
      nightly:
        when: schedule
        stages:
          build: {name: wheel, run: mkdir dist && echo built > dist/wheel, artifacts: dist}
          test: {suite: "it's $X", matrix: checks}
"""
TESTS = """
    import os, pathlib, pytest, torch

    @pytest.mark.ranks
    def test_seeded(world):
        torch.distributed.barrier()
        if world.rank == 1 and os.environ["NPU_ASD_ENABLE"] == "2":
            raise RuntimeError("seeded fault")

    @pytest.mark.ranks
    def test_sum(world):
        total = torch.ones(1)
        torch.distributed.all_reduce(total)
        assert total.item() == 2

    def test_artifact():
        assert pathlib.Path("dist/wheel").read_text() == "built\\n"
"""


def test_two_cells_of_two_shards_give_a_report_that_names_the_axis(project):
    tool = shutil.which("gitlab-ci-local") or missing("gitlab-ci-local, which `. .ci/tools` installs")
    wheel = build_wheel(project.folder)
    project.write("pipelines/ci.yml", PIPELINE % wheel.name)
    project.write("tests/test_it.py", TESTS)
    assert project.run("gitlab").code == 0
    commit(project.folder)
    # What an earlier night left in the cache.
    cache = ".gitlab-ci-local/cache/ci-lib-nightly-main/ci-report"
    for value, verdict in (("0", failed), ("2", passed)):
        verdicts = [
            passed("tests/test_it.py::test_seeded"),
            replace(verdict("tests/test_it.py::test_sum"), seconds=90),
        ]
        write_job(project.scratch / "earlier", verdicts, {"NPU_ASD_ENABLE": value}, "0", "it's $X")
    main(["report", str(project.scratch / "earlier"), "--out", str(project.folder / cache)])

    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])  # as an image has torch
    flags = ("--force-shell-executor", "--shell-isolation", "--variable", "CI_PIPELINE_SOURCE=schedule")
    env = {**project.env, **offline(), "PATH": path}
    print(call(tool, *flags, "--home", project.scratch, cwd=project.folder, env=env, code=1))

    report = json.loads((project.folder / "ci-report/report.json").read_text())
    [suite], [cause] = report["suites"], report["causes"]
    assert suite["tests"] == {
        "tests/test_it.py::test_seeded": ".F",
        "tests/test_it.py::test_sum": "..",
        "tests/test_it.py::test_artifact": "..",
    }
    assert [(job["state"], job["problems"]) for job in suite["jobs"]] == [("passed", []), ("failed", [])]
    assert cause["message"] == "RuntimeError: seeded fault"
    assert cause["blame"] == "fails in the one cell with NPU_ASD_ENABLE 2, passes in the other"
    assert cause["blame"] in (project.folder / "ci-report/report.html").read_text()
    assert (cause["new"], report["fixed"][0]["test"]) == (True, "tests/test_it.py::test_sum")
    assert json.loads((project.folder / cache / "report.json").read_text()) == report

    shards = sorted(sorted(read_junit(path)) for path in project.folder.glob("ci-results/*/*/junit.xml"))
    assert shards == [["test_artifact", "test_seeded"]] * 2 + [["test_sum"]] * 2  # by the durations
