"""`--emulate` and emulated steps, from outside. No result of theirs passes for one of real chips."""

import json
import os
import shlex
import subprocess
import sys
from dataclasses import replace

import pytest

from ci_lib.devices import probe
from ci_lib.model.results import verdicts
from tests.reports.nights import failed, passed, timed, write_job
from tests.support import PATIENCE

TORCH = "2.13.0"
PIPELINE = f"""
    version: 1
    runners: {{A2: {{count: 8, tags: [a2]}}}}
    matrices:
      m: {{image: ascend, axes: {{device: A2, cann: [9.0.0, 9.1.0], torch: {TORCH}, torch_npu: {TORCH}}}}}
    suites:
      unit: {{tests: test_it.py, ranks: 2, backend: hccl}}
      anywhere: {{tests: test_it.py, ranks: 2, backend: hccl, fallback: emulated, requires: {{device: A3}}}}
    workflows:
      request:
        stages:
          first: [{{suite: unit, matrix: m, emulate: true}}, {{suite: anywhere}}]
          then: [{{suite: unit, matrix: m}}]
      on-chips: {{stages: {{first: [{{suite: unit}}]}}}}
      emulated: {{stages: {{first: [{{suite: unit, emulate: true}}]}}}}
      either: {{stages: {{first: [{{suite: anywhere}}]}}}}
"""
TEST = """
    import os, pytest, torch

    @pytest.mark.ranks
    def test_sum(world):
        total = torch.ones(2).to(world.device)
        torch.distributed.all_reduce(total)
        assert total.cpu().tolist() == [2, 2]
        assert os.environ["CI_LIB_CELL"].endswith("-emulated")
"""
CELL = f"A2-torch{TORCH}-npu{TORCH}-emulated"


@pytest.fixture
def lab(project):
    project.write("pipelines/ci.yml", PIPELINE)
    project.write("test_it.py", TEST)
    return project


@pytest.mark.slow
def test_a_workflow_runs_its_emulated_jobs_and_leaves_the_real_ones_owed(lab, emulated):
    locks = lab.scratch / "locks"
    lab.env.update(CI_LIB_LOCKS=str(locks), DOCKER_HOST=f"unix://{lab.scratch}/none")
    ran = lab.run("run", "request", env={"ASCEND_RT_VISIBLE_DEVICES": ""})  # which hides every real chip
    assert ran.code == 0
    assert "4 jobs: 2 passed, 2 not run" in ran.output
    assert f'name="unit [{CELL}]: hccl on 8 x emulated Ascend910B3"' in ran.junit.read_text()
    assert "anywhere [A3-emulated]: hccl on 8 x emulated Ascend910_93" in ran.junit.read_text()
    assert not list(locks.glob("npu*"))
    assert not (lab.folder / "ci-results/durations.json").exists()

    [journal] = lab.folder.glob(f"ci-results/*/unit-{CELL}/journal.jsonl")
    rerun = shlex.join(json.loads(journal.read_text().partition("\n")[0])["rerun"])
    assert rerun.startswith(f"ci-lib run unit --matrix m --cell {CELL} --only '{{test}}' --emulate A2")


def emulated_job(lab, suite, chip, *given):
    folder = write_job(lab.folder / "ci-results", given, run="2", suite=suite, emulated=chip)
    journal = folder / "journal.jsonl"
    header, _, rest = journal.read_text().partition("\n")
    journal.write_text(json.dumps({**json.loads(header), "cell": f"{chip}-emulated"}) + f"\n{rest}")


@pytest.mark.parametrize(("workflow", "code"), [("on-chips", 3), ("emulated", 0), ("either", 0)])
def test_an_emulated_result_serves_only_a_job_that_may_be_emulated(lab, workflow, code):
    emulated_job(lab, "unit", "A2", passed("a.py::test"))
    emulated_job(lab, "anywhere", "A3", passed("a.py::test"))
    assert lab.call("report", "--expect", workflow).code == code


def test_the_report_keeps_a_failure_on_chips_and_no_emulated_time(lab):
    write_job(lab.folder / "ci-results", [failed("a.py::test")], run="2")
    gap = verdicts.not_emulated(passed("a.py::fused"), ("npu::fused",))
    emulated_job(lab, "unit", "A2", timed("a.py::test", 9, 1), gap, replace(gap, test="a.py::again"))
    ran = lab.call("report")
    assert ran.code == 1
    assert "Skipped as not emulated: npu::fused (2 tests)." in ran.output
    assert "slower" not in ran.output
    assert "<small>emulated</small>" in (lab.folder / "ci-results/report.html").read_text()
    assert '"a.py::test": 2.0' in (lab.folder / "ci-results/durations.json").read_text()
    assert lab.call("run", "unit", "--failed", "--emulate", "A2").code == 5


@pytest.mark.parametrize(
    ("words", "env", "why"),
    [
        ("test test_it.py --emulate A2 --backend gloo", {}, "--backend names gloo"),
        ("run unit --emulate A2 --backend nccl", {}, "--backend names nccl"),
        ("run unit --emulate A2 --nnodes 2", {}, "on one node"),
        ("test test_it.py --emulate A2 --nnodes 2", {}, "on one node"),
        ("test test_it.py --emulate A5", {}, "unknown value 'A5'"),
        ("run unit --emulate A3 --matrix m", {}, "needs A2, and --emulate names A3"),
        ("test test_it.py --backend gloo", {"CI_LIB_EMULATE": "A2"}, "--backend names gloo"),
    ],
)
def test_refusals(lab, words, env, why):
    ran = lab.call(*words.split(), env=env)
    assert ran.code == 2
    assert why in ran.output


def test_chips_that_a_suite_emulates_by_itself_are_refused(project):
    project.write("pipelines/ci.yml", "version: 1\nsuites: {s: {command: 'true', env: {CI_LIB_EMULATE: A2}}}")
    ran = project.call("run", "s")
    assert ran.code == 2
    assert "Add --emulate A2" in ran.output


def test_a_missing_torch_npu_gets_one_message(lab):
    if "torch_npu" in probe.python_versions():
        pytest.skip("this Python has torch_npu")
    ran = lab.call("run", "anywhere")
    assert ran.code == 2
    assert ran.output.count("-m pip install") == 1


@pytest.mark.slow
def test_a_torch_npu_without_cann_gets_one_message(lab, emulated):
    lab.write("test_other.py", "import torch")
    ran = lab.run("test", ".")
    assert ran.code == 2
    assert ran.output.count("Add --emulate A2") == 1
    assert "backend extension" not in ran.output


@pytest.mark.slow
def test_the_chips_of_the_host_are_left_alone(lab, npus, standin):
    """Its own chips are all busy, and of another kind."""
    log = lab.scratch / "chips.log"
    npus(chips=2, name="Ascend310P3", cann="8.1.RC1", busy=[0, 1], log=log)
    ran = lab.run("test", "test_it.py", "--emulate", "A2", env={"ASCEND_RT_VISIBLE_DEVICES": "1"})
    assert (ran.code, ran.outcomes) == (0, {"test_sum": "passed"})
    assert "8 x emulated Ascend910B3; cann 9." in ran.output
    assert not standin.openings(log)


@pytest.mark.parametrize(("fallback", "is_run"), [("emulated", False), ("[emulated, gloo]", True)])
@pytest.mark.slow
def test_nox_takes_gloo_in_place_of_the_emulator_only_if_the_suite_allows_it(project, fallback, is_run):
    """pip has no index here, and the suite wants only what a new environment has."""
    suite = f"{{command: 'true', backend: hccl, fallback: {fallback}, fallback_packages: [pip]}}"
    project.write("pipelines/ci.yml", f"version: 1\nsuites: {{unit: {suite}}}")
    project.write("noxfile.py", "from ci_lib.nox import add_sessions\nadd_sessions()")
    env = {**project.env, "PIP_NO_INDEX": "1", "PIP_FIND_LINKS": "", "PIP_CONFIG_FILE": os.devnull}
    done = subprocess.run(
        [sys.executable, "-m", "nox"],
        cwd=project.folder,
        env=env,
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    assert (done.returncode == 0) == is_run, done.stdout + done.stderr
    assert "PIP_EXTRA_INDEX_URL" in done.stdout + done.stderr
    assert ("unit [cpu-gloo-fallback]: 1 passed" in done.stdout) == is_run
