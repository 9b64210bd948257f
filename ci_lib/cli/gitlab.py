"""`ci-lib gitlab`: writes the GitLab pipeline, or checks that it is up to date."""

from __future__ import annotations

import argparse
import os
from pathlib import Path

from ci_lib.host import ci_files
from ci_lib.model.errors import Exit, UsageError
from ci_lib.pipeline import load
from ci_lib.platforms import gitlab

MAIN_FILE = ".gitlab-ci.yml"
INCLUDED_FILE = ".gitlab/ci-lib.yml"


def run(args: argparse.Namespace) -> int:
    pipeline = load(Path(args.file))
    path = Path(os.path.abspath(args.output or _usual_file(pipeline.root)))
    include_as = "" if path.name == MAIN_FILE else Path(os.path.relpath(path, pipeline.root)).as_posix()
    setting, graphs = ci_files.graphs_of(pipeline, pipeline.gitlab, "gitlab")
    generated = gitlab.generate(setting, graphs, include_as)
    ci_files.print_warnings(setting)
    try:
        if ci_files.is_foreign(path, gitlab.HEADER):
            raise UsageError(
                f"{path} was not written by ci-lib, so it stays as it is. "
                f"Use `--output {INCLUDED_FILE}`, and add `include: {INCLUDED_FILE}` to your own file."
            )
        if args.check:
            return Exit.PASSED if ci_files.is_current(path, generated.text) else Exit.FAILED
        ci_files.write(path, generated.text)
    except OSError as error:
        raise UsageError(f"Cannot use {path}: {error.strerror}. Name another file with --output.") from None
    if include_as:
        print(f"If your own file has `stages`, they must hold these, in order: {', '.join(generated.stages)}")
    return Exit.PASSED


def _usual_file(root: Path) -> Path:
    is_included = ci_files.is_foreign(root / MAIN_FILE, gitlab.HEADER) and (root / INCLUDED_FILE).exists()
    return root / (INCLUDED_FILE if is_included else MAIN_FILE)
