"""`ci-lib test`: tests with no pipeline file."""

from __future__ import annotations

import argparse
from pathlib import Path

from ci_lib.cli import running
from ci_lib.host.executors import select
from ci_lib.host.job import Request, execute
from ci_lib.model.errors import UsageError, suggest
from ci_lib.model.suite import Suite


def run(args: argparse.Namespace) -> int:
    for path in (Path(path.partition("::")[0]) for path in args.paths):
        if not path.exists():
            near = [str(path.parent / entry.name) for entry in path.parent.glob("*")][:2000]
            close = suggest(str(path), near)
            raise UsageError(f"{path}: no such file or folder.{f' {close}' * close.startswith('Did')}")
    this_run = running.run_of(args, Path.cwd())
    suite = running.with_flags(Suite("test", tuple(args.paths)), args)
    image = ("--image", args.image) if args.image else ()
    request = Request(
        suite,
        select.place_of_tests(suite, args.image, args.python),
        rerun=("ci-lib", "test", "{path}", *image, *running.repeated_flags(args, this_run)),
        shard=running.shard_of(args),
    )
    with this_run.stop.on_signals(args.deadline):
        return execute(request, this_run).exit_code_of_command()
