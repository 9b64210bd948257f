"""A generated job on GitHub's runner: its signals, and the workspace that it keeps between jobs."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.platforms.services.base import Run, put_files
from tests.platforms.services.github import GitHub
from tests.support import PATIENCE, wait_until

PIPELINE = """
    version: 1
    github: {install: ../ci-lib, image: "python:3.12"}
    suites:
      unit: {tests: tests, shards: 2, fallback_packages: []}
    workflows:
      nightly:
        when: schedule
        stages:
          build: {name: build, run: "true", cache: {paths: build, key_files: [csrc, "*.cfg"]}}
          test: {suite: unit}
"""
WAITING_TEST = """
import os, pathlib, signal

def test_waits():
    pathlib.Path("draft").write_text(str(os.getpid()))
    os.rename("draft", "pid")
    signal.pause()
"""


@pytest.fixture
def service(new_service):
    return new_service(GitHub, PIPELINE)


@pytest.fixture
def start_step(service):
    """Start a step of a job as the runner does, with the real ci-lib."""
    run, temp = Run(1, "schedule", "main"), service.folder / "temp"
    with contextlib.ExitStack() as started:

        def start_step(job, name, shard="1", **options):
            [step] = (
                step for step in service.workflow_of(run)["jobs"][job]["steps"] if step.get("name") == name
            )
            env = service.step_variables(run, step, service.context(run, {"shard": shard}), temp)
            (temp / name).write_text(step["run"])
            command = ["bash", "--noprofile", "--norc", "-eo", "pipefail", temp / name]
            env["REAL_PYTHON"] = sys.executable
            process = subprocess.Popen(command, cwd=service.checkout, env=env, **options)
            started.callback(process.wait)
            started.callback(process.kill)
            return process

        yield start_step


@pytest.mark.parametrize("is_in_container", [False, True])
def test_a_cancel_stops_the_tests_before_their_results_are_packed(service, start_step, is_in_container):
    (service.checkout / "tests/test_a.py").write_text(WAITING_TEST)
    step = start_step("unit", "Run", stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    wait_until(lambda: (service.checkout / "pid").exists() or step.poll() is not None)
    if is_in_container:  # the signals end `docker exec`, and the step only loses its output
        step.stdout.close()
    else:
        step.send_signal(signal.SIGINT)
        step.communicate(timeout=PATIENCE)
    assert start_step("unit", "Stop the tests").wait(PATIENCE) == 0
    [journal] = service.checkout.glob("ci-results/1/*/journal.jsonl")
    assert json.loads(journal.read_text().splitlines()[-1])["type"] == "JobFinished"
    assert f"stopped by {'SIGTERM' if is_in_container else 'SIGINT'}" in journal.read_text()
    assert not Path("/proc", (service.checkout / "pid").read_text()).exists()


def test_the_id_of_a_step_that_has_ended_gets_no_signal(service, start_step):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as stranger:
        put_files(service.folder / "temp", {"ci-lib.pid": b"%d\n" % stranger.pid})
        assert start_step("unit", "Stop the tests").wait(PATIENCE) == 0
    assert stranger.returncode == 0


def test_a_shard_that_gets_no_test_passes(service, start_step):
    (service.checkout / "tests/test_a.py").write_text("def test_a(): pass")
    assert start_step("unit", "Run", shard="2").wait(PATIENCE) == 0


@pytest.mark.skipif(os.getuid() != 0, reason="only root can make files of two owners")
def test_a_container_job_leaves_no_file_of_roots(service, start_step):
    put_files(service.checkout, {"ci-results/1/log": b""})
    (service.checkout / "link").symlink_to(service.folder / "python")
    os.chown(service.checkout, 1001, 1002)
    for name, job in service.workflows[0]["jobs"].items():
        assert job["steps"][-1]["if"] == "always()"
        assert start_step(name, job["steps"][-1]["name"]).wait(PATIENCE) == 0
    assert {(path.lstat().st_uid, path.lstat().st_gid) for path in service.checkout.rglob("*")} == {
        (1001, 1002)
    }
    assert (service.folder / "python").stat().st_uid == 0


def test_no_job_passes_on_what_another_run_left_in_the_workspace(service):
    assert all(
        job["steps"][0]["uses"].startswith("actions/checkout")
        for job in service.workflows[0]["jobs"].values()
    )
    put_files(service.checkout, {"ci-previous/history.sqlite": b"stale", "ci-report/passes.sqlite": b"stale"})
    assert b"stale" not in service.start().artifacts["ci-lib-previous"].values()


def test_a_caches_key_follows_its_files_where_the_job_runs(service, start_step):
    def key(files):
        put_files(service.checkout, files)
        assert start_step("build", "Hash the cache's key files").wait(PATIENCE) == 0
        return (service.folder / "temp/output").read_text()

    keys = [key(files) for files in ({}, {"csrc/a/b.c": b"1"}, {"csrc/a/b.c": b"2"}, {"a b.cfg": b""})]
    assert (len(set(keys)), key({"README": b""})) == (4, keys[-1])
