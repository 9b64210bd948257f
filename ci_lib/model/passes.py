"""Which tests have passed, and what they depended on. It is a stored format.

These records are here because a job's spec and its events carry them. Only `ci_lib.selection` looks inside.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from ci_lib.model.results.records import Verdict

PASSES = "passes.sqlite"
AUDIT_CASE = "(selection)"


@dataclass(frozen=True)
class Blob:
    """Packed JSON, which many passes share. Its id is its digest."""

    content: str
    needs: tuple[str, ...] = ()  # the ids of other blobs


@dataclass(frozen=True)
class Pass:
    """A batch has passed. Its tests share their processes, and so run or are left out together."""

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
    """All that is known of one suite in one cell, or what a job adds to that."""

    passes: tuple[Pass, ...] = ()  # the newest first
    blobs: dict[str, Blob] = field(default_factory=dict)
    # When each test, file or folder last failed. No earlier pass counts.
    failures: dict[str, float] = field(default_factory=dict)
