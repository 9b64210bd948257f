import argparse
import base64
import json
import os
import re
import shlex
import subprocess
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ruamel.yaml import YAML

from ci_lib.cli.gitlab import run
from ci_lib.model.errors import UsageError
from ci_lib.pipeline import load, on_runners, plan
from ci_lib.platforms import conditions
from ci_lib.platforms.registry_login import logged_in
from ci_lib.platforms.writing import dump
from tests.platforms.pipelines import AWKWARD, FLEET, LAB, LEAST, check_schema, sized


def bash(script, **variables):
    environment = {"PATH": os.environ["PATH"], **variables}
    return subprocess.run(
        ["bash", "-ec", script], env=environment, capture_output=True, text=True, check=True
    ).stdout


def functions(job):
    """The job's shell functions, without the install."""
    return "\n".join(job["before_script"][1:]) + '\nci_lib() { printf "%s\\n" "$@"; }\n'


@pytest.mark.parametrize(
    "pipeline",
    [LEAST, FLEET, LAB, sized(25, 2), sized(26, 2), sized(500)],
    ids=["least", "fleet", "lab", "51", "53", "500"],
)
def test_gitlab_would_accept_it(generated, pipeline):
    jobs = generated(pipeline)
    stages, _ = jobs.pop("stages"), jobs.pop("workflow")
    for name, job in jobs.items():
        assert len(name) <= 120
        needs = [need["job"] for need in job.get("needs", ())]
        assert sum(jobs[need].get("parallel", 1) for need in needs) <= 50
        for other in (*needs, *job.get("dependencies", ())):
            assert stages.index(jobs[other]["stage"]) < stages.index(job["stage"])
    check_schema("gitlab-ci", [".gitlab-ci.yml"])


def test_past_the_limit_on_needs_stages_keep_the_order_and_artifacts_still_arrive(generated):
    jobs = generated(sized(51))
    [last] = [job for job in jobs.values() if "script" in job and job["script"][0].startswith("echo")]
    assert "needs" not in last
    assert [jobs[name]["script"] for name in last["dependencies"]] == [["make"]]
    assert jobs["stages"][-2] == last["stage"]


def test_a_file_too_large_for_gitlab_is_refused(command):
    with pytest.raises(UsageError, match="size that GitLab reads"):
        command(sized(2000))


def test_jobs_go_to_their_devices_runners_in_their_cells_images(generated, capsys):
    jobs = generated(FLEET)
    job, build = jobs["w/comm/910B3-cann8.0"], jobs["w/image/910B3-cann8.0"]
    assert (job["tags"], job["parallel"], job["timeout"]) == (["a2"], 2, "40m")
    assert job["image"]["name"].startswith("$CI_LIB_REGISTRY/")
    assert job["retry"] == {"max": 2, "when": "runner_system_failure", "exit_codes": 3}
    assert {need["job"] for need in job["needs"]} == {"w/image/910B3-cann8.0", "w/wheel", "w/previous"}
    assert (build["tags"], build["services"]) == (["a2"], ["docker:dind"])
    assert build["script"][0].endswith("--arch arm64 --log-in --push")
    assert jobs["w/image/A3-cann8.0"]["tags"] == ["docker-x86"]
    assert "services" not in jobs["w/image/A3-cann8.0"]
    assert "w/new/910B3-cann8.0" not in jobs
    assert not [name for name in jobs if "310P3" in name]
    assert "`runners` has no entry for Ascend310P3" in capsys.readouterr().err


def test_no_job_waits_for_a_runner_that_is_not_there(generated):
    jobs = generated(FLEET)
    guarded = {name for name, job in jobs.items() if "script" in job and "$HAS_A3" in job["rules"][0]["if"]}
    assert guarded == {name for name in jobs if "/A3-" in name}
    needs = {need["job"]: need.get("optional") for need in jobs["w/new/910B3-cann9.0.0"]["needs"]}
    assert (needs["w/comm/A3-cann8.0"], needs["w/comm/910B3-cann8.0"]) == (True, None)
    assert jobs["w/new/910B3-cann9.0.0"]["rules"][0]["changes"] == ["src", "src/**/*", "*.py"]


def test_the_report_always_runs_and_knows_which_jobs_may_be_absent(generated):
    jobs = generated(FLEET)
    report = jobs["w/report"]
    assert report["rules"][0]["when"] == "always"
    assert set(report["dependencies"]) == {name for name in jobs if name.startswith(("w/comm", "w/new"))}

    def owed(**environ):
        pipeline = load(Path("pipelines"))
        planned = [
            (step.step, job) for step in on_runners(pipeline, plan(pipeline, "w")).steps for job in step.jobs
        ]
        owing = (job for step, job in planned if job.runs and not conditions.excuse(step, job, environ))
        return {f"w/{job.suite}/{job.cell_id}" for job in owing}

    assert owed(HAS_A3="1", CI_PIPELINE_SOURCE="schedule") == set(report["dependencies"])
    assert owed(CI_PIPELINE_SOURCE="push") == {"w/comm/910B3-cann8.0", "w/comm/910B3-cann9.0.0"}


def test_workflows_that_share_a_schedule_can_be_chosen(generated):
    flow = "{when: schedule, stages: {s: {suite: unit}}}"
    jobs = generated(f"{LEAST}\nworkflows: {{daily: {flow}, weekly: {flow}}}")
    assert jobs["weekly/unit"]["rules"][0]["if"].endswith('$CI_LIB_WORKFLOW == "weekly")')
    assert jobs["weekly/unit"]["interruptible"] is False


def test_names_reach_the_command_as_text(generated):
    [job] = [job for job in generated(sized(1, shards=2)).values() if "parallel" in job]
    Path("ci-previous").mkdir()
    Path("ci-previous/durations.json").touch()
    words = bash(functions(job) + job["script"][-1], **job["variables"], CI_NODE_INDEX="2", CI_NODE_TOTAL="2")
    assert words.splitlines() == [
        *("run", AWKWARD, "--matrix", AWKWARD, "--cell", "N.0", "--shard", "2/2"),
        *("--durations", "ci-previous/durations.json", "--here", "--deadline", "3600"),
    ]


@pytest.mark.parametrize(
    ("timeout", "started", "seconds"), [(2400, 0, 600), (600, 0, 300), (2400, -2000, 100), (60, 0, 1)]
)
def test_our_deadline_falls_before_gitlabs(generated, timeout, started, seconds):
    clock = f'date() {{ if [ "$1" = -d ]; then echo {9000 + started}; else echo 9000; fi; }}\n'
    script = functions(generated(LEAST)["ci/unit"]) + clock + "deadline 600"
    assert int(bash(script, CI_JOB_TIMEOUT=str(timeout))) == seconds


def test_a_build_logs_in_from_the_jobs_variables(monkeypatch):
    login = {"CI_REGISTRY": "own", "CI_REGISTRY_USER": "u", "CI_REGISTRY_PASSWORD": "p'\"$"}
    monkeypatch.setattr(os, "environ", {**login, "DOCKER_AUTH_CONFIG": '{"auths": {"other": {}}}'})
    auth = base64.b64encode(b"u:p'\"$").decode()
    with logged_in():
        config = Path(os.environ["DOCKER_CONFIG"], "config.json")
        assert json.loads(config.read_text()) == {"auths": {"other": {}, "own": {"auth": auth}}}
    assert not config.exists()
    os.environ["DOCKER_AUTH_CONFIG"] = "user:password"
    with pytest.raises(UsageError, match="must be JSON"), logged_in():
        pass


@settings(derandomize=True, deadline=None, database=None)
@given(
    st.text("aeyno018.:#-_ '\"$\n\t{[,*&!%~测\x85")
    | st.sampled_from(["3.10", "1e3", "08", "1:30", "No", ".inf"])
)
def test_text_stays_text(text):
    written = dump({"a": [text], "b": (text,), "c": {"d": text}})
    assert YAML(typ="safe").load("%YAML 1.1\n---\n" + written) == {"a": [text], "b": [text], "c": {"d": text}}


def test_check_notices_a_stale_file(command, capsys):
    assert command(LEAST, check=True) == 1
    assert not Path(".gitlab-ci.yml").exists()
    assert (command(LEAST), command(LEAST, check=True)) == (0, 0)
    assert command(LEAST.replace("unit", "other"), check=True) == 1
    assert "+ci/other:" in capsys.readouterr().err


def test_a_handwritten_file_is_kept_and_can_include_ours(command):
    Path(".gitlab-ci.yml").write_text("mine: {script: make}\n")
    with pytest.raises(UsageError, match="--output"):
        command(LEAST)
    assert command(LEAST, output=".gitlab/ci-lib.yml") == 0
    assert Path(".gitlab-ci.yml").read_text() == "mine: {script: make}\n"
    included = YAML(typ="safe").load(Path(".gitlab/ci-lib.yml"))
    assert not {"workflow", "default", "variables"} & set(included)
    assert included["stages"][:3] == ["build", "test", "deploy"]  # `mine` is in the second
    # From now on that is the file which the plain command means.
    changed = LEAST.replace("unit", "other")
    assert [command(changed, check=True), command(changed), command(changed, check=True)] == [1, 0, 0]
    assert Path(".gitlab-ci.yml").read_text() == "mine: {script: make}\n"


def test_cells_with_no_image_get_torch_or_a_warning(generated, capsys):
    jobs = generated(
        """
        version: 1
        matrices: {modes: {axes: {MODE: a}}, versions: {axes: {torch: 2.9.0}}}
        suites: {unit: {tests: tests}}
        workflows: {w: {stages: {test: [{suite: unit, matrix: modes}, {suite: unit, matrix: versions}]}}}
        """
    )
    plain = jobs["w/unit-modes/MODE.a"]
    assert plain["image"] == "python:3.12"
    assert "pip install --quiet --cache-dir .pip_cache torch numpy pytest" in plain["script"]
    assert re.findall(r"matrix '(\w+)' has no image", capsys.readouterr().err) == ["versions"]


def test_our_own_file_is_up_to_date():
    assert run(argparse.Namespace(file=Path(__file__).parents[3] / "pipelines", output=None, check=True)) == 0


# gitlab-runner's shells/bash.go: up to 19.0, and from 19.1.
@pytest.mark.parametrize("wrapper", [": | eval {}", "(eval {}) < /dev/null"])
@pytest.mark.parametrize("code", [0, 1, 3, 5])
def test_exit_codes_come_through_the_runners_wrappers(generated, tmp_path, wrapper, code):
    job = generated("version: 1\nsuites: {unit: {tests: tests, fallback_packages: []}}")["ci/unit"]
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/python").write_text(f'#!/bin/sh\n[ "$4" = run ] && exit {code}\nexit 2')
    (tmp_path / "bin/python").chmod(0o755)
    *_, function = job["before_script"][0].splitlines()
    script = "\n".join([function, *job["before_script"][1:], *job["script"]])
    whole = f"set -o errexit -o pipefail\n{wrapper.format(shlex.quote(script))}\nexit 0"
    assert (
        subprocess.run(["bash", "-c", whole], env={**os.environ, "ci_lib_home": str(tmp_path)}).returncode
        == code
    )


def test_a_labs_steps(generated, capsys):
    jobs = generated(LAB)
    assert capsys.readouterr().err == ""
    assert len(Path(".gitlab-ci.yml").read_text().splitlines()) < 500
    cell = "A3-cann9.0.0-torch2.10.0-py3.11"
    build, unit = jobs[f"merge-request/kernels/{cell}"], jobs[f"merge-request/e2e/{cell}"]
    assert (build["tags"], unit["tags"], build["image"]) == (["cpu-arm"], ["a3-4"], unit["image"])
    assert build["cache"][0]["key"]["files"] == ["csrc", "setup.py"]
    assert build["cache"][0]["key"]["prefix"].startswith("${CI_MERGE_REQUEST_PROJECT_ID}")
    assert f"export CI_LIB_CELL={cell}" in build["script"]
    assert {"job": f"merge-request/kernels/{cell}", "optional": True} in unit["needs"]
    assert "=~ /(^|,)npu\\x2dtests(,|$)/" in unit["rules"][0]["if"]
    assert unit["artifacts"]["paths"] == ["ci-results", "profiles"]
    assert jobs["nightly/tell"]["rules"][0]["when"] == "on_failure"
    models = {name: job for name, job in jobs.items() if name.startswith("nightly/models/")}
    assert sorted(job["tags"][0] for job in models.values()) == ["a3-2", "a3-4", "a3-8"]
    assert {job["resource_group"] for job in models.values()} == {"models"}
    assert all(f"nightly/kernels/{cell}" in [need["job"] for need in job["needs"]] for job in models.values())
    assert all(len(job["needs"]) == 2 for job in models.values())
    assert "runner_interrupted" in unit["retry"]["when"]


def test_a_suite_that_needs_a_device_gets_a_runner_or_an_error(command, generated):
    suites = "suites: {s: {tests: tests, backend: hccl, ranks: 4, default: {cann: 9.0.0, torch: 2.10.0}}}"
    for runners in ("{}", "{A2: {count: 2}}"):
        with pytest.raises(UsageError, match="No runner can take the suite 's'"):
            command(f"version: 1\nrunners: {runners}\n{suites}")
    jobs = generated(f"version: 1\nrunners: {{A2: [{{count: 8, tags: l}}, {{count: 4, tags: m}}]}}\n{suites}")
    assert jobs["ci/s"]["tags"] == ["m"]
    assert "910b-cann9.0.0" in jobs["ci/s"]["image"]["name"]
    assert "build s --device A2" in jobs["ci/image/A2-cann9.0.0-torch2.10.0"]["script"][0]


def test_keys_that_cannot_apply_say_what_to_do(command, capsys):
    command("version: 1\nsuites: {s: {tests: tests, mounts: /data, shm_size: 1g}}")
    assert re.search(r"`mounts`.*give the runners those volumes.*\n.*`shm_size`", capsys.readouterr().err)
