"""What `ci-lib gitlab` and `ci-lib github` share: the graphs of a pipeline, and keeping generated files current."""

from __future__ import annotations

import difflib
import itertools
import sys
from pathlib import Path

from ci_lib.containers.recipes import recipe_for
from ci_lib.host import files
from ci_lib.model.errors import UsageError
from ci_lib.model.pipeline import Pipeline, Platform
from ci_lib.model.plan import Plan, PlannedJob
from ci_lib.pipeline import emulation, on_runners, plan, runners
from ci_lib.platforms import graph
from ci_lib.platforms.graph import Graph, Setting


def graphs_of(pipeline: Pipeline, platform: Platform, key: str) -> tuple[Setting, list[Graph]]:
    """Return the graph of each workflow that has a trigger. `key` names the platform in the pipeline file."""
    tags: dict[tuple[str, str], str] = {}

    def tag_of(job: PlannedJob, arch: str) -> str:
        """Return the name:tag that `ci-lib build` pushes."""
        assert job.image
        if (job.cell_id, arch) not in tags:
            tags[job.cell_id, arch] = recipe_for(pipeline.root, job.image, job.axes, arch).tag
        return tags[job.cell_id, arch]

    setting = Setting(pipeline, platform, _file_flag(pipeline), tag_of, emulation.packages)
    names = [name for name, workflow in pipeline.workflows.items() if workflow.when]
    if pipeline.workflows and not names:
        raise UsageError("No workflow has a trigger, so CI would run nothing. Give one a `when`.")
    plans = [
        on_runners(pipeline, planned)
        for planned in [plan(pipeline, name) for name in names] or [plan(pipeline)]
    ]
    for planned in plans:
        for warning in planned.warnings:
            setting.warn(warning)
        _check_runners(setting, planned)
    if not platform.install:
        setting.warn(
            "Jobs install ci-lib from a path or git URL. "
            f"Name it as `{key}: {{install: ...}}`, or in the CI variable CI_LIB_SOURCE, which forks do not get."
        )
    return setting, [graph.build(setting, planned) for planned in plans]


def print_warnings(setting: Setting) -> None:
    for warning in setting.warnings:
        print(f"warning: {warning}", file=sys.stderr)


def read(path: Path) -> str:
    return path.read_text("utf-8-sig", errors="replace") if path.exists() else ""


def is_foreign(path: Path, header: str) -> bool:
    found = read(path)
    return bool(found.strip()) and not found.startswith(header)


def is_current(path: Path, wanted: str) -> bool:
    """Say whether the file has the wanted text, and print the difference if it has not."""
    found = read(path)
    if found == wanted:
        print(f"{path.name} is up to date.")
        return True
    changes = difflib.unified_diff(
        found.splitlines(), wanted.splitlines(), "found", "wanted", lineterm="", n=1
    )
    print(*itertools.islice(changes, 40 if found and wanted else 0), sep="\n", file=sys.stderr)
    state = "stale" if found else "missing"
    print(f"{path.name} is {state}. Run this command without --check, and commit the file.", file=sys.stderr)
    return False


def write(path: Path, text: str) -> None:
    files.write_whole(path, text.encode())
    print(f"Wrote {path}.")


def _file_flag(pipeline: Pipeline) -> tuple[str, ...]:
    if not pipeline.source.is_relative_to(pipeline.root):
        raise UsageError(f"Jobs could not read {pipeline.source}. Move it into {pipeline.root}.")
    path = pipeline.source.relative_to(pipeline.root).as_posix()
    return () if path == "pipelines" else ("-f", f"./{path}" if path.startswith("-") else path)


def _check_runners(setting: Setting, planned: Plan) -> None:
    for step in planned.steps:
        for job in filter(runners.is_lacking, step.jobs):
            if not any(other.runs for other in step.jobs):
                remedy = (
                    "Add one under `clusters`, like `lab: {srun: --partition=npu}`."
                    if job.hosted.suite.nodes > 1
                    else "Add one under `runners`, like `A2: {count: 8, tags: [ascend-a2]}`. "
                    "Or, with no matrix, give the suite `fallback: gloo` or `fallback: emulated`."
                )
                raise UsageError(f"No runner can take the suite {job.suite!r}: {job.reason}. {remedy}")
            setting.warn(f"CI gets no job for {job.suite!r} in some cells: {job.reason}.")
