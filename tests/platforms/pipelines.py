"""Pipelines that the tests of both platforms write down."""

import json
import re

from check_jsonschema import main as check_jsonschema
from click.testing import CliRunner

from tests.support import REPOSITORY

LAB = re.search(
    r"```yaml\n(version: 1.*?)```", (REPOSITORY / "docs/getting-started.md").read_text(), re.DOTALL
)[1]
LAB_FILES = (
    "tests/unit/test_a.py",
    "tests/e2e/test_b.py",
    "tests/e2e/test_soak.py",
    "tests/models/test_c.py",
)
LEAST = "version: 1\nsuites: {unit: {tests: tests}}"
FLEET = """
    version: 1
    gitlab: {install: ../ci-lib, builders: {amd64: docker-x86}}
    runners:
      A2: {count: 8, arch: arm64, tags: a2}
      A3: {tags: a3, only_if: HAS_A3}
    matrices:
      m:
        image: ascend
        axes: {device: [Ascend910B3, A3, Ascend310P3], cann: [8.0, 9.0.0]}
    suites:
      comm: {tests: tests, backend: hccl, fallback: gloo, shards: 2, job_timeout: 10m}
      new: {tests: tests, requires: {cann: ">=9"}, changes: [src, "*.py"]}
    workflows:
      w:
        when: schedule
        stages:
          build: {name: wheel, run: make, artifacts: dist}
          test:
            - {suite: comm, matrix: m}
            - {suite: new, matrix: m, needs: comm, allow_failure: true}
"""
AWKWARD = 'it\'s "$HOME" `id` 两卡: [1/2]'


def check_schema(name, paths):
    checked = CliRunner().invoke(check_jsonschema, ["--builtin-schema", f"vendor.{name}", *map(str, paths)])
    assert checked.exit_code == 0, checked.output


def sized(cells, shards=1):
    """A suite in so many cells, between two commands, under names that all shorten to the same."""
    name = "long " * 30
    steps = [
        {"name": name + "a", "run": "make", "artifacts": "dist"},
        {"name": name + "b", "suite": AWKWARD, "matrix": AWKWARD, "needs": name + "a"},
        {"name": name + "c", "run": f"echo {AWKWARD}\nno", "needs": [name + "a", name + "b"]},
    ]
    pipeline = {
        "version": 1,
        "suites": {AWKWARD: {"tests": "tests", "shards": shards}},
        "matrices": {AWKWARD: {"image": "cpu", "axes": {"N": list(range(cells))}}},
        "workflows": {AWKWARD + "!": {"stages": {AWKWARD: steps}}},
    }
    return json.dumps(pipeline, ensure_ascii=False)
