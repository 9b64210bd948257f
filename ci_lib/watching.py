"""The seam between the supervisor and the features that watch a gang while it works on a test."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from ci_lib.linux.processes import Process
from ci_lib.model.ipc.protocol import Task
from ci_lib.model.results.records import RankResult


@dataclass(frozen=True)
class Snapshot:
    """What the supervisor knows of the gang's workers at one moment."""

    deadline: float
    results: Mapping[int, RankResult]  # by pid, of the workers that have reported
    done: frozenset[int]  # the pids of those that are through with their teardown too


class Watcher(Protocol):
    """It serves one gang for one test. The supervisor calls it whenever the workers have been silent for a moment."""

    def update(self, snapshot: Snapshot) -> None:
        """Read what the gang's processes have recorded since the last call."""

    async def reason_to_stop(self, snapshot: Snapshot) -> str:
        """Return why the test cannot end by itself, or nothing if it should go on."""


class WatchedWorker(Protocol):
    pid: int
    task: Task


class WatchedGang(Protocol):
    """What a watcher may ask of a gang, on whichever node the process concerned runs."""

    scratch: str

    @property
    def workers(self) -> Sequence[WatchedWorker]: ...

    @property
    def keeper(self) -> WatchedWorker: ...

    def look_up(self, pid: int) -> Process | None: ...

    def is_alive(self, pid: int) -> bool: ...

    async def descendants(self, pids: Sequence[int]) -> list[Process]: ...

    def ask_about_waits(self, pid: int) -> bool: ...

    async def ask_for_stacks(self, pids: Sequence[int], patience: float) -> bool: ...

    def stack_of(self, pid: int) -> str: ...
