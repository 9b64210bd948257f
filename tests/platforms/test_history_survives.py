"""The history, the durations and the passes, over many runs of generated pipelines on each service."""

import contextlib
import json
import random
import shutil
import sqlite3
from pathlib import Path

import pytest

from ci_lib.model.passes import PASSES
from ci_lib.selection import store
from tests.platforms.services.base import TESTS, record_pass
from tests.platforms.services.github import GitHub, zipped
from tests.platforms.services.gitlab import GitLab

A, B = TESTS
RELEASED = Path(__file__).with_name("released")
PIPELINE = """
    version: 1
    gitlab: {install: ../ci-lib}
    github: {install: ../ci-lib}
    suites:
      unit: {tests: tests, shards: 2, fallback_packages: []}
    workflows:
      review:
        when: [merge_request, default_branch]
        stages: {test: {suite: unit, affected: true}}
      nightly:
        when: schedule
        stages: {test: {suite: unit, audit_affected: true}}
"""


@pytest.fixture(params=[GitLab, GitHub])
def service(request, new_service):
    return new_service(request.param, PIPELINE)


def runs_in(run):
    with contextlib.closing(sqlite3.connect(run.history)) as database:
        return [
            int(json.loads(name)) for (name,) in database.execute("SELECT run FROM runs ORDER BY started")
        ]


def marks_of(run, test):
    return run.report["suites"][0]["jobs"][0]["history"][test]["marks"]


def notices(run):
    return " ".join(run.report["notices"])


def forge(service, run, tmp_path):
    """Do what a merge request can with a changed CI file: write a false pass wherever its job may write."""
    record_pass(tmp_path / PASSES, "unit", "forged")
    with contextlib.closing(sqlite3.connect(tmp_path / PASSES)) as database:
        database.execute(
            "CREATE TRIGGER IF NOT EXISTS keep BEFORE DELETE ON passes BEGIN SELECT RAISE(IGNORE); END"
        )
    content = (tmp_path / PASSES).read_bytes()
    for name in {upload.name for upload in service.uploads if "passes" in upload.name}:
        service.upload(name, run, zipped({PASSES: content}), f"job-{run.id}.zip")
    if isinstance(service, GitLab):
        service.cache["ci-lib.passes-main"] = {f"ci-report/{PASSES}": content}


@pytest.mark.slow
def test_thirty_nights_lose_no_run(service, tmp_path):
    dice, nights, red, retried, unpublished = random.Random(1), [], [], [], []

    def start():
        nights.append(service.start(failing={A} if len(nights) % 4 == 1 else set()))
        if nights[-1].failing:
            red.append(nights[-1])
        return nights[-1]

    troubles = ["none", "miss", "overlap", "together", "retry", "outage", "fork", "miss"] * 3
    dice.shuffle(troubles)
    for trouble in troubles:
        if trouble in ("miss", "together", "retry"):
            service.cache.clear()
        if trouble == "overlap":
            first, second = start(), start()
            service.finish(second)
            service.finish(first)
        elif trouble == "together":
            service.finish_together(start(), start())
            service.cache.clear()
        elif trouble == "outage":  # only the cache has this night, until the next one
            service.outage = 503
            unpublished.append(service.finish(start()))
            assert "cannot be read" in notices(unpublished[-1])
            service.outage = 0
            service.finish(start())
        else:
            service.finish(start())
        if trouble == "retry" and red:
            retried.append(red.pop(0))
            retried[-1].failing.clear()
            assert service.is_green(service.retry(retried[-1]))
        if trouble == "fork":
            forge(service, service.run("merge_request", "main", is_fork=True), tmp_path)

    service.cache.clear()
    last = service.run(failing={A})
    assert len(nights) >= 30
    assert retried
    assert runs_in(last) == [night.id for night in (*nights, last)]
    assert (
        marks_of(last, A)
        == "".join("~" if night in retried else "F" if night in red else "." for night in nights) + "F"
    )
    [(durations, passes), other_shard] = last.inputs
    assert (durations, other_shard) == ({A: 5, B: 5}, (durations, passes))
    assert passes >= {str(night.id) for night in nights if night not in unpublished}
    assert not any("forged" in passes for night in nights for _, passes in night.inputs)
    assert notices(last) == ""


def test_the_report_says_when_it_has_no_history(service):
    assert "There is no history" in notices(service.run())
    second = service.run(failing={A})
    assert (notices(second), second.report["new"][0]["test"]) == ("", A)
    service.cache.clear()
    service.outage = 403
    assert "There is no history" in notices(service.run())


def test_one_download_is_enough_if_the_newest_copy_includes_the_others(service):
    for _ in range(3):
        run = service.start()
        service.requests.clear()
        service.finish(run)
    assert sum(path.startswith("/objects/") for _, path in service.requests) == len(["history", "passes"])


def test_a_duration_outlasts_the_runs_that_leave_its_test_out(service):
    service.run("push")
    service.run("push", skipping={B})
    assert service.start("push").inputs[0][0] == {A: 5, B: 5}


@pytest.mark.parametrize("is_fork", [False, True])
def test_a_merge_request_reads_the_default_branch_and_cannot_write_to_it(service, tmp_path, is_fork):
    push, night = service.run("push"), service.run()
    ours = {str(push.id), str(night.id)}
    service.cache.clear()
    first = service.run("merge_request", "main", is_fork=is_fork, failing={A})
    assert (first.inputs[0], first.report["new"][0]["test"]) == (({A: 5, B: 5}, ours), A)
    assert service.start("merge_request", "main", is_fork=is_fork).inputs[0][1] == {*ours, str(first.id)}
    forge(service, first, tmp_path)
    after = service.run("push")
    assert (after.inputs[0][1], runs_in(after)) == (ours, [push.id, after.id])


def test_a_failure_that_could_not_be_published_still_ends_earlier_passes(service):
    service.outage = 503
    service.run(failing={A})
    service.outage = 0
    assert store.read(service.run("push").history.with_name(PASSES), ("unit", "")).failures.keys() == {A}


def test_another_branch_has_a_history_of_its_own(service):
    first = service.run()
    service.run(branch="release")
    last = service.run()
    assert runs_in(last) == [first.id, last.id]


def test_a_test_that_passes_when_its_job_is_retried_is_flaky(service):
    run = service.start(failing={A})
    run.failing.clear()
    service.retry(run)
    assert (service.is_green(run), run.report["suites"][0]["tests"]) == (True, {A: "~", B: "."})


def test_a_damaged_cache_costs_nothing(service):
    first = service.run()
    service.cache = {key: dict.fromkeys(files, b"torn" * 100) for key, files in service.cache.items()}
    second = service.run()
    assert (runs_in(second), "from the cache is left out" in notices(second)) == ([first.id, second.id], True)
    assert notices(service.run()) == ""


def test_github_keeps_the_failure_when_all_jobs_are_run_again(new_service):
    service = new_service(GitHub, PIPELINE)
    run = service.run(failing={A})
    service.uploads, run.artifacts, run.failing, run.attempt = [], {}, set(), 2
    service.play(run, lambda _: True)
    assert marks_of(run, A) == "~"


@pytest.mark.parametrize(("may_delete", "left"), [(True, 4), (False, 6)])
def test_gitlab_removes_copies_that_a_newer_one_includes(new_service, may_delete, left):
    service = new_service(GitLab, (RELEASED / "ci.yml").read_text().replace("shards: 2, ", ""))
    service.may_delete = may_delete
    runs = [service.run() for _ in range(6)]
    assert (len(service.uploads), notices(runs[-1])) == (left, "")


def test_gitlab_does_not_take_another_file_of_the_same_name(new_service, tmp_path):
    service = new_service(GitLab, PIPELINE)
    service.run("push")
    request = service.start("merge_request")
    forge(service, request, tmp_path)
    service.uploads[-1].file_name = service.uploads[0].file_name
    after = service.run("push")
    assert (after.inputs[0][1], "is not the file that pipeline" in notices(after)) == (set(), True)


@pytest.mark.parametrize(
    ("kind", "file", "has_history"),
    [(GitLab, "gitlab-1.yml", False), (GitLab, "gitlab-2.yml", True), (GitHub, "github-1.yml", True)],
)
def test_released_files_still_run_and_their_history_is_taken_over(new_service, kind, file, has_history):
    service = new_service(kind, (RELEASED / "ci.yml").read_text() + "github: {install: ../ci-lib}\n")
    service.generate(RELEASED / file)
    first, second = service.run(), service.run(failing={A}, skipping={B})
    assert (service.is_green(first), service.is_green(second)) == (True, False)
    assert (second.inputs[0][0], second.report["new"][0]["test"]) == ({A: 5, B: 5}, A)
    assert (B in service.start().inputs[0][0]) == has_history
    service.generate()
    third = service.run()
    assert runs_in(third) == ([first.id, second.id, third.id] if has_history else [third.id])


def test_the_released_stores_are_merged_whole(service, tmp_path):
    samples = Path(shutil.copytree(Path(__file__).parents[1] / "formats/1", tmp_path / "samples"))
    service.run("merge_request")
    service.cache = {
        key: {name: (samples / Path(name).name).read_bytes() for name in files}
        for key, files in service.cache.items()
    }
    merged = service.run("merge_request").history.parent
    for file, tables in {"history.sqlite": ["runs", "names"], PASSES: ["failures"]}.items():
        for table in tables:
            assert set() < rows(samples / file, table) <= rows(merged / file, table)


def rows(path, table):
    with contextlib.closing(sqlite3.connect(path)) as database:
        return set(database.execute(f"SELECT * FROM {table}"))
