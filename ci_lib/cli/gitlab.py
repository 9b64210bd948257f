"""`ci-lib gitlab`: writes the GitLab pipeline, or checks that it is up to date."""

from __future__ import annotations

import argparse
import difflib
import itertools
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from ci_lib.containers.recipes import recipe_for
from ci_lib.model.errors import Exit, UsageError
from ci_lib.model.plan import Job, Plan
from ci_lib.pipeline import load, plan
from ci_lib.platforms import gitlab

MAIN_FILE = ".gitlab-ci.yml"
INCLUDED_FILE = ".gitlab/ci-lib.yml"


def run(args: argparse.Namespace) -> int:
    pipeline = load(Path(args.file))
    plans = [plan(pipeline, name) for name in pipeline.workflows] or [plan(pipeline)]
    path = Path(os.path.abspath(args.output or _usual_file(pipeline.root)))
    include_as = "" if path.name == MAIN_FILE else Path(os.path.relpath(path, pipeline.root)).as_posix()
    generated = gitlab.generate(pipeline, plans, _image_tags(pipeline.root, plans), include_as)
    for warning in dict.fromkeys([*(text for one in plans for text in one.warnings), *generated.warnings]):
        print(f"warning: {warning}", file=sys.stderr)
    try:
        if _is_foreign(path):
            raise UsageError(
                f"{path} was not written by ci-lib, so it stays as it is. "
                f"Use `--output {INCLUDED_FILE}`, and add `include: {INCLUDED_FILE}` to your own file."
            )
        if args.check:
            return _check(path, generated.text)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(generated.text.encode())
    except OSError as error:
        raise UsageError(f"Cannot use {path}: {error.strerror}. Name another file with --output.") from None
    print(f"Wrote {path}.")
    if include_as:
        print(f"If your own file has `stages`, they must hold these, in order: {', '.join(generated.stages)}")
    return Exit.PASSED


def _usual_file(root: Path) -> Path:
    is_included = _is_foreign(root / MAIN_FILE) and (root / INCLUDED_FILE).exists()
    return root / (INCLUDED_FILE if is_included else MAIN_FILE)


def _is_foreign(path: Path) -> bool:
    found = _read(path)
    return bool(found.strip()) and not found.startswith(gitlab.HEADER)


def _check(path: Path, wanted: str) -> int:
    found = _read(path)
    if found == wanted:
        print(f"{path.name} is up to date.")
        return Exit.PASSED
    changes = difflib.unified_diff(
        found.splitlines(), wanted.splitlines(), "found", "wanted", lineterm="", n=1
    )
    print(*itertools.islice(changes, 40 if found else 0), sep="\n", file=sys.stderr)
    state = "stale" if found else "missing"
    print(f"{path.name} is {state}. Run this command without --check, and commit the file.", file=sys.stderr)
    return Exit.FAILED


def _read(path: Path) -> str:
    return path.read_text("utf-8-sig", errors="replace") if path.exists() else ""


def _image_tags(root: Path, plans: Sequence[Plan]) -> gitlab.ImageTags:
    jobs = (job for one in plans for job in one.jobs if job.runs and not gitlab.obstacle(job))
    wanted = {(job.cell_id, gitlab.arch_of(job)): job for job in jobs if gitlab.is_built(job)}
    return {(cell, arch): _image_tag(root, job, arch) for (cell, arch), job in wanted.items()}


def _image_tag(root: Path, job: Job, arch: str) -> str:
    """The name:tag that `ci-lib build` pushes."""
    assert job.image
    return recipe_for(root, job.image, job.axes, arch).tag
