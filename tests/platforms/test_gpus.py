"""The generated files of a team that has NVIDIA GPUs."""

import re

import pytest

from tests.platforms.services.github import GitHub
from tests.platforms.services.gitlab import GitLab

PIPELINE = """
    version: 1
    gitlab: {install: ../ci-lib, image: mirror.example.com/library/python:3.12-slim}
    github: {install: ../ci-lib}
    images: {torch: {image: example.com/torch}}
    runners:
      H100: {count: 8, tags: h100}
    matrices:
      gpus: {image: torch, axes: {device: H100}}
      tools: {image: torch, axes: {MODE: a}}
      pythons: {axes: {python: [3.10, 3.13]}}
    suites:
      unit: {tests: tests}
      train: {tests: tests, backend: "cpu:gloo,cuda:nccl", shm_size: 32g}
    workflows:
      review:
        stages:
          build: {name: wheel, run: make, matrix: tools}
          test: [{suite: unit, matrix: pythons}, {suite: train, matrix: gpus}]
"""


@pytest.mark.parametrize(("kind", "files"), [(GitLab, ".gitlab-ci.yml"), (GitHub, ".github/workflows/*")])
def test_they_say_nothing_of_ascend(new_service, kind, files):
    [file] = new_service(kind, PIPELINE).checkout.glob(files)
    assert not re.findall(r"(?i)ascend|cann(?!ot)|hccl|npu\b", file.read_text())


def test_on_github_jobs_get_gpus_memory_and_their_python(new_service):
    jobs = new_service(GitHub, PIPELINE).workflows[0]["jobs"]
    assert (
        jobs["train-h100"]["container"]["options"] == "--shm-size 32768m --gpus all -e CUDA_VISIBLE_DEVICES"
    )
    assert "options" not in jobs["wheel"]["container"]
    rows = jobs["unit"]["strategy"]["matrix"]["include"]
    inputs = {
        step["uses"].partition("@")[0]: step["with"] for step in jobs["unit"]["steps"] if "uses" in step
    }
    assert inputs["actions/setup-python"] == {"python-version": "${{ matrix.python }}"}
    assert inputs["actions/cache"] == {"path": ".pip_cache", "key": "${{ matrix.pip }}"}
    assert ([row["python"] for row in rows], len({row["pip"] for row in rows})) == (["3.10", "3.13"], 2)


def test_on_gitlab_jobs_get_their_python_and_keep_their_downloads(new_service):
    job = new_service(GitLab, PIPELINE).jobs["review/unit/py3.10"]
    assert job["image"] == "mirror.example.com/library/python:3.10-slim"
    assert "pip install --quiet --cache-dir .pip_cache torch numpy pytest" in job["script"]
    assert job["cache"][0]["paths"] == [".pip_cache"]
