"""The CI files that released versions generated must still run.

Each folder in `generated` has a pipeline from a release's repository or manual. Beside it are the `ci-lib`
commands, the cells and the image tags in the GitLab and GitHub files which that release wrote for it.
They never change.
"""

import re
import shlex
import shutil
from pathlib import Path

import pytest

from ci_lib.cli.parser import parse
from ci_lib.containers.images import image_for_cell
from ci_lib.pipeline import load, plan

SAMPLES = sorted(Path(__file__).with_name("generated").iterdir())
SUITES = ("collectives", "model_parallel", "silent_check", "compile_cache", "parity", "latency")
TESTS = (*(f"suites/{name}" for name in SUITES), "unit", "e2e")


def words_of(command):
    """Expand what the job's shell would, in a run that has a previous one."""
    command = re.sub(r"\$\((?:test -f \S+ && echo|deadline) ([^)]*)\)", r"\1", command)
    return shlex.split(command.replace("$CI_NODE_INDEX/$CI_NODE_TOTAL", "1/2"))


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda path: path.name)
def test_every_command_is_accepted_and_builds_the_images_that_the_jobs_name(sample, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in TESTS:
        Path("tests", name).mkdir(parents=True)
    for name in ("test_a.py", "test_soak.py"):
        Path("tests/e2e", name).touch()
    Path("tests/nightly.txt").write_text("tests/unit")
    pipeline = load(Path(shutil.copy(sample / "ci.yml", tmp_path)))
    assert pipeline.warnings == ()

    cells, built = set(), set()
    for command in (sample / "commands.txt").read_text().splitlines():
        args = parse(words_of(command))
        if args.command == "report":
            assert args.expect in pipeline.workflows, command
        elif args.command == "run":
            assert args.cell in (None, ["$CI_LIB_CELL"]), command
            cells.update(job.cell_id for job in plan(pipeline, args.name, args.matrix).jobs if job.runs)
        elif args.command == "build":
            for job in plan(pipeline, args.name, args.matrix, args.cell).all_jobs:
                built.add(image_for_cell(tmp_path, job.image, job.axes, args.arch, "").name)
    assert cells - {""} == set((sample / "cells.txt").read_text().split())
    # The first release named images with PyPI's torch 2.12 for Arm, a CUDA build that torch_npu cannot load.
    named = {tag for tag in (sample / "images.txt").read_text().split() if "-torch2.12.0-" not in tag}
    assert {tag for tag in built if "-torch2.12.0_cpu-" not in tag} == named
