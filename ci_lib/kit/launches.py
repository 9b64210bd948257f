"""Ranks that a test starts itself. `ci_lib.launching` does the work, and is imported only on use."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import TypeVar

from ci_lib.model.suite import MAX_RANKS

T = TypeVar("T")


class RankFailed(Exception):
    """A launched rank has raised an exception or has died. `rank` is the one to blame, and not one that it cut off."""

    __module__ = "ci_lib.kit"

    def __init__(self, message: str, rank: int) -> None:
        super().__init__(message, rank)
        self.rank = rank

    def __str__(self) -> str:
        return str(self.args[0])


def launch(function: Callable[..., T], *args: object, ranks: int) -> list[T]:
    """Run `function(world, *args)` on new ranks, and return their results in rank order."""
    __tracebackhide__ = True
    if not callable(function):
        raise TypeError(f"kit.launch takes a function, as in launch(train, ranks=2), not {function!r}.")
    if type(ranks) is not int or not 1 <= ranks <= MAX_RANKS:
        raise ValueError(f"`ranks` takes a world size from 1 to {MAX_RANKS}, not {ranks!r}.")
    results: list[T] = importlib.import_module("ci_lib.launching.launcher").run(function, args, ranks)
    return results
