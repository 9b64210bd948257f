"""The record of passes: which tests have passed, and what they depended on. It is a stored format."""

from __future__ import annotations

from dataclasses import dataclass, field

from ci_lib.model.results.records import Verdict

PASSES = "passes.sqlite"
AUDIT_CASE = "(selection)"
RULE = 3  # of what a pass depends on. A pass that was recorded by another rule does not hold.
MOST_PER_BATCH = 3  # so that a change can be undone, or another branch tried


@dataclass(frozen=True)
class Blob:
    """Packed JSON, which many passes share. Its id is its digest."""

    content: str
    needs: tuple[str, ...] = ()  # the ids of other blobs


@dataclass(frozen=True)
class Pass:
    """Of a batch: tests that share their processes, and so run or are left out together."""

    batch: str  # a digest of its tests' ids
    run: str
    at: float  # seconds since the epoch
    verdicts: tuple[Verdict, ...]
    seconds: float
    settings: str  # these three are the ids of blobs
    inputs: tuple[str, ...]
    uses: tuple[str, ...]  # the modules that were looked for
    doubt: str = ""  # why it must run all the same
    rule: int = 1

    @property
    def blobs(self) -> tuple[str, ...]:
        return (self.settings, *self.inputs, *self.uses)


@dataclass(frozen=True)
class Passes:
    """Of one suite in one cell: all that are known, or what a job adds."""

    passes: tuple[Pass, ...] = ()  # the newest first
    blobs: dict[str, Blob] = field(default_factory=dict)
    failures: dict[str, float] = field(
        default_factory=dict
    )  # by test, file or folder: no earlier pass counts
