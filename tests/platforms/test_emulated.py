"""An emulated step gets runners without devices, and the packages of its cells."""

import argparse
import textwrap
from pathlib import Path

from ruamel.yaml import YAML

from ci_lib.cli import github, gitlab
from tests.platforms.services.gitlab import read_jobs

PIPELINE = """
    version: 1
    gitlab: {install: ., tags: [plain]}
    github: {install: .}
    runners: {A2: {count: 8, arch: arm64, tags: [a2], only_if: HAS_A2}}
    matrices:
      m: {image: ascend, axes: {device: A2, cann: 9.0.0, torch: 2.10.0, python: "3.10"}}
    suites:
      unit: {tests: tests, backend: hccl, fallback: emulated, fallback_packages: [torch==2.13.0, einops]}
    workflows:
      request:
        stages:
          first: [{suite: unit, matrix: m, emulate: true}, {name: fallback, suite: unit}]
          then: [{name: chips, suite: unit, matrix: m}]
"""
CELL = "A2-torch2.10.0-npu2.10.0.post2-py3.10-emulated"


def test_gitlab(repository):
    Path("pipelines/ci.yml").write_text(textwrap.dedent(PIPELINE))
    assert gitlab.run(argparse.Namespace(file="pipelines", output=None, check=False)) == 0
    jobs = read_jobs(".gitlab-ci.yml")
    [(name, job)] = [(name, job) for name, job in jobs.items() if CELL in name]
    script = "\n".join(job["script"])
    assert (job["image"], job["tags"], job["needs"]) == ("python:3.10", ["plain"], [])
    assert job["variables"]["CI_LIB_CELL"] == CELL
    assert "HAS_A2" not in str(job["rules"])
    assert all(
        word in script for word in ("torch==2.10.0+cpu", "torch-npu==2.10.0", "einops", "--emulate A2")
    )
    assert "2.13.0" not in script
    assert "use_cann" not in script
    assert "torch-npu==2.13.0.*" in "\n".join(jobs["request/fallback"]["script"])
    [on_chips] = [job for name, job in jobs.items() if name.startswith("request/chips")]
    assert name in [need["job"] for need in on_chips["needs"]]


def test_github(repository):
    Path("pipelines/ci.yml").write_text(textwrap.dedent(PIPELINE))
    assert github.run(argparse.Namespace(file="pipelines", check=False)) == 0
    jobs = YAML(typ="safe").load(Path(".github/workflows/ci-lib-request.yml"))["jobs"]
    [(name, job)] = [(name, job) for name, job in jobs.items() if CELL in job["name"]]
    assert (job["runs-on"], job.get("container"), job.get("if")) == ("ubuntu-latest", None, None)
    assert {"python-version": "3.10"} in [step.get("with") for step in job["steps"]]
    assert all(
        word in str(job["steps"])
        for word in ("torch-npu==2.10.0", "--emulate A2", CELL, "vars.PIP_EXTRA_INDEX_URL")
    )
    [on_chips] = [job for job in jobs.values() if job["name"].startswith("chips")]
    assert name in on_chips["needs"]
