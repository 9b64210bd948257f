"""Print the last lines of a command that ran several jobs."""

from __future__ import annotations

import contextlib
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ci_lib.model.errors import Exit
from ci_lib.model.text import counted
from ci_lib.model.workflows import JobStatus
from ci_lib.reports.failure_text import printable

_LABELS = {"passed": "PASS", "failed": "FAIL", "failed but allowed to": "ALLOWED", "not run": "NOT RUN"}


@dataclass(frozen=True)
class Line:
    job: str
    ending: JobStatus
    text: str

    @property
    def state(self) -> str:
        if self.ending.is_failure:
            return "failed"
        return {0: "passed", Exit.NOTHING_RAN: "not run"}.get(self.ending.exit_code, "failed but allowed to")


def print_summary(title: str, lines: Sequence[Line], code: int, folder: Path) -> None:
    width = max((len(line.job) for line in lines), default=0)
    counts = Counter(line.state for line in lines)
    states = ", ".join(f"{counts[state]} {state}" for state in _LABELS if counts[state])
    verdict = {0: "passed", Exit.NOTHING_RAN: "no test ran"}.get(code, "failed")
    text = [
        "",
        *(f"{_LABELS[line.state]:7}  {line.job:{width}}  {line.text}" for line in lines),
        f"{title or 'all jobs'}: {verdict} ({counted(len(lines), 'job')}: {states or 'none'})",
        f"results: {os.path.relpath(folder)}",
    ]
    if counts["failed"]:
        text.append(
            "Add --failed to run only the failures again. `ci-lib report` makes a page of the results."
        )
    with contextlib.suppress(OSError):  # the exit code must not depend on anybody reading this
        print(printable("\n".join(text)), flush=True)
