"""`ci-lib test`: tests with no pipeline file."""

from __future__ import annotations

import argparse
from pathlib import Path

from ci_lib.cli import nodes
from ci_lib.host import placement
from ci_lib.host.job import Request, Run, execute
from ci_lib.host.placement import Invocation
from ci_lib.model.errors import UsageError, closest


def run(args: argparse.Namespace) -> int:
    if args.watch and args.image:
        raise UsageError("--watch starts no container. Leave --image out, and run the command in one.")
    return nodes.run(args, _prepare)


def _prepare(args: argparse.Namespace, _nodes: int) -> nodes.Command:
    for path in (Path(path.partition("::")[0]) for path in args.paths):
        if not path.exists():
            close = closest(path.name, [entry.name for entry in path.parent.glob("*")][:2000])
            advice = f" Did you mean {str(path.parent / close)!r}?" if close else ""
            raise UsageError(f"{path}: no such file or folder.{advice}")

    def request(invocation: Invocation, *_: str) -> Request:
        return placement.request_for_tests(tuple(args.paths), args.image, invocation)

    def run_tests(invocation: Invocation, this_run: Run) -> int:
        with this_run.stop.on_signals(args.deadline):
            if args.watch:
                from ci_lib.watch_mode import loop  # other runs should not pay for the import

                return loop.run(request, invocation, this_run)
            return execute(request(invocation), this_run).exit_code_of_command()

    return nodes.Command(Path.cwd(), run_tests, request)
