"""`ci-lib report`: reports, rebuilt from journals."""

from __future__ import annotations

import argparse
from pathlib import Path

from ci_lib.host.results import write_whole
from ci_lib.model.errors import Exit, UsageError, worst_exit
from ci_lib.reports import journals, junit


def run(args: argparse.Namespace) -> int:
    paths = journals.find(map(Path, args.folders))
    if not paths:
        raise UsageError(f"there is no journal in {', '.join(args.folders)}. Name a folder of results.")
    codes, documents = [], []
    for folder, job in journals.read_jobs(paths):
        documents.append(junit.render(job, args.junit_strict))
        write_whole(folder / "junit.xml", documents[-1])
        print(f"{job.name}: {job.summary()} ({folder / 'junit.xml'})")
        codes.append(min(job.exit_code(), Exit.FAILED) if job.exit_code() > 128 else job.exit_code())
    if args.junit:
        write_whole(Path(args.junit), junit.merge(documents))
    return worst_exit(codes)
