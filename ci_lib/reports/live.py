"""The console on a terminal: passes only move a progress bar, under which the running tests are listed."""

from __future__ import annotations

import time

import rich.console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from ci_lib.model.events import Event, Started
from ci_lib.model.job_record import JobRecord
from ci_lib.model.results.records import Outcome, Verdict
from ci_lib.model.results.timings import timings_of
from ci_lib.reports.console import Console
from ci_lib.reports.failure_text import printable

_MOST_LISTED = 8


class LiveConsole(Console):
    def __init__(self, job: JobRecord, folder: str) -> None:
        super().__init__(job, folder)
        self._since: dict[str, float] = {}
        self._failed: dict[str, bool] = {}  # by finished test
        self._terminal = rich.console.Console(highlight=False)
        self._live = Live(console=self._terminal, get_renderable=self._display, transient=True)
        self._live.start()

    def show(self, event: Event) -> None:
        if isinstance(event, Started):
            self._since[event.test] = time.monotonic()
        super().show(event)
        self._terminal.no_color |= not self._showing.has_colour

    def show_verdict(self, verdict: Verdict) -> None:
        self._since.pop(verdict.test, None)
        self._failed[verdict.test] = verdict.outcome.is_bad
        super().show_verdict(verdict)

    def is_listed(self, verdict: Verdict) -> bool:
        is_news = verdict.attempt > 1 or bool(verdict.ranks) or any(timings_of(verdict))
        is_plain_pass = verdict.outcome is Outcome.PASSED and not is_news
        return self._showing.verbosity > 0 if is_plain_pass else super().is_listed(verdict)

    def write(self, text: str, style: str = "", is_error: bool = False) -> None:
        self._terminal.print(Text(printable(text), style), soft_wrap=True)

    def close(self) -> None:
        self._live.stop()

    def _display(self) -> rich.console.RenderableType:
        """This runs in rich's thread, so it works on copies."""
        failed, total, now = list(self._failed.values()), len(self._job.attempts), time.monotonic()
        progress = f"{len(failed)}/{total}" if total else "starting"
        line = Table.grid(padding=(0, 2))
        line.add_row(
            ProgressBar(total or None, len(failed), width=min(40, self._terminal.width // 2)),
            progress,
            Text(f"{sum(failed)} failed" if any(failed) else "", "bold red"),
        )
        running = [
            Text(printable(f"{now - since:6.1f}s  {test}"), "dim", no_wrap=True, overflow="crop")
            for test, since in list(self._since.items())[:_MOST_LISTED]
        ]
        return rich.console.Group(line, *running)
