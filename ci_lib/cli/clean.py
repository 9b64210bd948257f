"""`ci-lib clean`: shows the old results and unused images, and removes them once it has been told to."""

from __future__ import annotations

import argparse
import contextlib
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from ci_lib.cli.parser import DEFAULT_PIPELINE
from ci_lib.containers import engine, images
from ci_lib.host import clean, results
from ci_lib.host.clean import Leftover
from ci_lib.model.errors import CiLibError, Exit, InfrastructureError, explain
from ci_lib.model.pipeline import Pipeline
from ci_lib.model.text import counted
from ci_lib.pipeline import load, plan
from ci_lib.reports.failure_text import printable

_DAY = 86400


def run(args: argparse.Namespace) -> int:
    pipeline = load(Path(args.file)) if args.file != DEFAULT_PIPELINE or Path(args.file).exists() else None
    base = Path(args.results or (pipeline.root if pipeline else Path()) / results.DEFAULT_BASE)
    before = time.time() - args.days * _DAY
    found = clean.old_results(base, before)
    with contextlib.ExitStack() as stack:
        try:
            api = stack.enter_context(engine.connect())
            wanted = set(_images_in_use(pipeline, engine.architecture(api))) if pipeline else set()
            found += clean.unused_images(api, before, wanted)
        except InfrastructureError:
            print("Images are not looked at, because Docker does not answer.")
        for leftover in found:
            print(
                printable(
                    f"{leftover.size / 1e6:9.1f} MB  {(time.time() - leftover.used) / _DAY:4.0f} days  {leftover.name}"
                )
            )
        if not found:
            print(f"Nothing has been unused for {counted(args.days, 'day')}.")
        elif args.yes or (sys.stdin.isatty() and _confirm_removal()):
            return _remove(found)
        else:
            print("Nothing was removed. `--yes` removes all of these.")
    return Exit.PASSED


def _images_in_use(pipeline: Pipeline, arch: str) -> Iterator[str]:
    """Yield the names of the images of the pipeline's workflows."""
    for job in (job for workflow in pipeline.workflows for job in plan(pipeline, workflow).all_jobs):
        with contextlib.suppress(CiLibError):  # then no run can have built it
            if job.image:
                yield images.image_for_cell(pipeline.root, job.image, job.axes, arch, "").name


def _confirm_removal() -> bool:
    print("Remove all of these? [y/N] ", end="", flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def _remove(found: Sequence[Leftover]) -> int:
    failures = 0
    for leftover in found:
        try:
            leftover.remove()
        except (OSError, InfrastructureError) as error:
            failures += 1
            print(f"error: {explain(error) if isinstance(error, OSError) else error}", file=sys.stderr)
    print(f"Removed {len(found) - failures} of {len(found)}.")
    return Exit.INFRASTRUCTURE if failures else Exit.PASSED
