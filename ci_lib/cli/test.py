"""`ci-lib test`: tests with no pipeline file."""

from __future__ import annotations

import argparse
from pathlib import Path

from ci_lib.cli import flags
from ci_lib.host import placement
from ci_lib.host.job import execute
from ci_lib.model.errors import UsageError, closest


def run(args: argparse.Namespace) -> int:
    for path in (Path(path.partition("::")[0]) for path in args.paths):
        if not path.exists():
            close = closest(path.name, [entry.name for entry in path.parent.glob("*")][:2000])
            advice = f" Did you mean {str(path.parent / close)!r}?" if close else ""
            raise UsageError(f"{path}: no such file or folder.{advice}")
    this_run = flags.run_of(args, Path.cwd())
    request = placement.request_for_tests(tuple(args.paths), args.image, flags.invocation_of(args, this_run))
    with this_run.stop.on_signals(args.deadline):
        return execute(request, this_run).exit_code_of_command()
