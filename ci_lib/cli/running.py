"""What the flags of `test` and `run` mean."""

from __future__ import annotations

import argparse
from dataclasses import replace
from pathlib import Path

from ci_lib.host import results
from ci_lib.host.job import Run
from ci_lib.model.suite import Shard, Suite

_SUITE_FLAGS = (
    "ranks",
    "backend",
    "jobs",
    "launch",
    "span_files",
    "timeout",
    "file_timeout",
    "grace",
    "device_wait",
    "retries",
    "threads",
    "reuse",
    "cold",
)
# Flags that can change what a test does, and so belong in the command that reproduces it.
_REPEATED_FLAGS = (
    "ranks",
    "backend",
    "launch",
    "span_files",
    "timeout",
    "threads",
    "reuse",
    "cold",
    "python",
    "here",
)


def run_of(args: argparse.Namespace, root: Path) -> Run:
    run = Run(
        root,
        Path(args.results) if args.results else root / results.DEFAULT_BASE,
        durations=Path(args.durations) if args.durations else None,
        junit=Path(args.junit) if args.junit else None,
        junit_strict=args.junit_strict,
        debug_rank=0 if args.debug_rank is None and "--pdb" in args.pytest_args else args.debug_rank,
    )
    return run if args.seed is None else replace(run, seed=args.seed)


def with_flags(suite: Suite, args: argparse.Namespace) -> Suite:
    given = {name: getattr(args, name) for name in _SUITE_FLAGS if getattr(args, name) is not None}
    pytest_args, preload = (*suite.pytest_args, *args.pytest_args), (*suite.preload, *(args.preload or ()))
    return replace(suite, pytest_args=pytest_args, preload=preload, **given)


def shard_of(args: argparse.Namespace) -> Shard | None:
    return Shard(*args.shard) if args.shard else None


def repeated_flags(args: argparse.Namespace, run: Run) -> tuple[str, ...]:
    words = ["--seed", str(run.seed)]
    for name in _REPEATED_FLAGS:
        if value := getattr(args, name, None):
            flag = f"--{name.replace('_', '-')}"
            words += [flag] if value is True else [flag, str(value).removesuffix(".0")]
    return (*words, "--", *args.pytest_args) if args.pytest_args else tuple(words)
