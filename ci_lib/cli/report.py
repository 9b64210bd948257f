"""`ci-lib report`: reports, rebuilt from journals."""

from __future__ import annotations

import argparse
import contextlib
import os
import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from ci_lib.host import files, history, reporting
from ci_lib.model.errors import InfrastructureError, UsageError
from ci_lib.model.plan import Plan
from ci_lib.platforms.variables import GITHUB, ci_job
from ci_lib.reports import junit
from ci_lib.reports.nightly import console, github, markdown
from ci_lib.reports.nightly.analysis import Report

if TYPE_CHECKING:
    from ci_lib.host.carrying import Carrier

_MOST_SUMMARY = 1_000_000  # bytes; GitHub drops a longer one


def run(args: argparse.Namespace) -> int:
    folders = list(map(Path, args.folders))
    out = Path(args.out) if args.out else folders[0].parent if folders[0].is_file() else folders[0]
    previous = Path(args.previous) if args.previous else None
    histories = reporting.HistoryFiles(Path(args.history) if args.history else None, out / history.HISTORY)
    try:
        carrier, notices = _carry(args, folders[0], out) if args.carry else (None, [])
        reporting.check_out_folder(out, previous)
        if args.junit:
            files.refuse_foreign(Path(args.junit), files.JUNIT, "--junit")
        report, documents = reporting.gather(folders, _plan(args), previous, args.junit_strict, histories)
        if args.junit:
            files.write_whole(Path(args.junit), junit.merge(documents))
        problems = reporting.merge_passes(folders, Path(args.passes) if args.passes else None, out)
        if carrier:
            carrier.publish()
            report = replace(report, notices=(*report.notices, *carrier.notices, *notices))
        problems += reporting.write(report, out)
        for problem in problems:
            print(f"warning: {problem}", file=sys.stderr)
    except OSError as error:
        remedy = "The results, and what --out and --junit name, must be writable."
        raise InfrastructureError(f"cannot make the report: {error}. {remedy}") from None
    text = f"{console.render(report)}\nreport: {out / reporting.PAGE}"
    print(_for_github(report, text) if ci_job(os.environ).platform == GITHUB else text)
    return report.exit_code


def _carry(args: argparse.Namespace, results: Path, out: Path) -> tuple[Carrier, list[str]]:
    from ci_lib.host import carrying  # slow to import

    if not ci_job(os.environ).platform:
        raise UsageError(
            "--carry is for the jobs that `ci-lib gitlab` and `ci-lib github` write. Use --history."
        )
    carrier = carrying.Carrier(args.carry, args.with_passes, out, os.environ)
    carrier.gather()
    return carrier, carrying.restore_attempts(results, os.environ)


def _for_github(report: Report, text: str) -> str:
    if summary := ci_job(os.environ).summary_file:
        with contextlib.suppress(OSError), open(summary, "ab") as file:
            file.write(markdown.render(report)[:_MOST_SUMMARY].decode(errors="ignore").encode())
    token = os.urandom(16).hex()  # until it comes again, the runner obeys no line that starts with `::`
    return "\n".join(
        [f"::stop-commands::{token}", text, f"::{token}::", *github.commands(report, os.path.isfile)]
    )


def _plan(args: argparse.Namespace) -> Plan | None:
    if args.expect is None:
        return None
    from ci_lib.pipeline import load, on_runners, plan  # slow to import

    pipeline = load(Path(args.file))
    planned = plan(pipeline, args.expect)
    return on_runners(pipeline, planned) if ci_job(os.environ).platform else planned
