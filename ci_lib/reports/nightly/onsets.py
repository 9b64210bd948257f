"""Say since which run something has been as it is."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timezone

from ci_lib.model.text import counted

WINDOW = 20  # runs. So many without a failure put its rate below 15%, with 95% confidence.
_MOST_ONSETS = 3


@dataclass(frozen=True)
class Onset:
    """A test has failed, or has needed more time or memory, in every run from this one on."""

    run: str
    started: float
    commit: str
    runs: int
    is_exact: bool  # False if no run from before it is known


def describe_onsets(state: str, onsets: Sequence[Onset | None]) -> str:
    """Say since when something has been in this state, given its onset in each cell. The oldest comes first."""
    by_run: dict[tuple[str, bool], list[Onset]] = {}
    for onset in sorted(filter(None, onsets), key=lambda onset: onset.started):
        by_run.setdefault((onset.run, onset.is_exact), []).append(onset)
    groups = list(by_run.values())
    if not groups:
        return ""
    if len(groups[0]) == len(onsets):
        return f"{state} {_since(groups[0])}"
    parts = [f"in {counted(len(group), 'cell')} {_since(group)}" for group in groups]
    if len(groups) > _MOST_ONSETS:
        parts[1:-1] = [f"in {sum(map(len, groups[1:-1]))} cells since later runs"]
    return f"{state} {'; '.join(parts)}"


def _since(onsets: Sequence[Onset]) -> str:
    """These began in one run, but a cell may have missed some of the runs that followed."""
    first, lengths = onsets[0], {onset.runs for onset in onsets}
    text = f"since {datetime.fromtimestamp(first.started, timezone.utc):%Y-%m-%d}"
    if first.commit:
        text += f", commit {first.commit[:12]}"
    if not first.is_exact:
        text += " or earlier"
    return f"{text} ({'up to ' if len(lengths) > 1 else ''}{counted(max(lengths), 'run')})"
