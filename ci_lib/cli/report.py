"""`ci-lib report`: reports, rebuilt from journals."""

from __future__ import annotations

import argparse
from pathlib import Path

from ci_lib.host import reporting
from ci_lib.host.results import write_whole
from ci_lib.model.errors import InfrastructureError
from ci_lib.model.plan import Plan
from ci_lib.reports import junit
from ci_lib.reports.nightly import console


def run(args: argparse.Namespace) -> int:
    folders = list(map(Path, args.folders))
    out = Path(args.out) if args.out else folders[0].parent if folders[0].is_file() else folders[0]
    previous = Path(args.previous) if args.previous else None
    try:
        report, documents = reporting.gather(folders, _plan(args), previous, args.junit_strict)
        if args.junit:
            write_whole(Path(args.junit), junit.merge(documents))
        reporting.write(report, out)
    except OSError as error:
        remedy = "The results, and what --out and --junit name, must be writable."
        raise InfrastructureError(f"cannot make the report: {error}. {remedy}") from None
    print(console.render(report), f"report: {out / reporting.PAGE}", sep="\n")
    return report.exit_code


def _plan(args: argparse.Namespace) -> Plan | None:
    if args.expect is None:
        return None
    from ci_lib.pipeline import load, plan  # slow to import

    return plan(load(Path(args.file)), args.expect)
