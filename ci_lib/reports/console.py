"""A job's events as they happen: a live display on a terminal, plain lines in a log."""

from __future__ import annotations

import contextlib
import sys
import textwrap
import time

from ci_lib.model.events import Collected, Described, Event, Fault, JobFinished, JobStarted, Note
from ci_lib.model.job_record import JobRecord
from ci_lib.model.results.records import Outcome, Verdict
from ci_lib.model.results.timings import timings_of
from ci_lib.model.text import counted
from ci_lib.reports.failure_text import account, outputs, printable

_LABELS = {
    Outcome.PASSED: ("PASS", "green"),
    Outcome.SKIPPED: ("SKIP", "yellow"),
    Outcome.XFAILED: ("XFAIL", "yellow"),
    Outcome.FAILED: ("FAIL", "bold red"),
    Outcome.ERROR: ("ERROR", "bold red"),
}
_SHOWN_VERSIONS = ("cann", "torch", "torch_npu", "python")
_MOST_RECAPPED = 30


class Console:
    """Plain lines. Subclasses change how they are shown, never what they say."""

    def __init__(self, job: JobRecord, folder: str, can_fold: bool = False) -> None:
        """`can_fold` says that the log is GitLab's, which has sections that open on a click."""
        self._job, self._folder, self._can_fold = job, folder, can_fold

    def show(self, event: Event) -> None:
        """`event` has been recorded in the job already."""
        job = self._job
        if isinstance(event, JobStarted):
            self.write(f"{job.name}  (seed {event.seed})", "bold")
        elif isinstance(event, Described):
            versions = (
                f"{name} {event.versions[name]}" for name in _SHOWN_VERSIONS if name in event.versions
            )
            self.write(f"{job.platform}; {', '.join(versions)}", "yellow" if job.stands_in else "")
        elif isinstance(event, Collected) and 0 < len(job.attempts) == len(event.tests):
            self.write(f"{counted(len(event.tests), 'test')} collected")
        elif isinstance(event, Verdict):
            self.show_verdict(event)
        elif isinstance(event, Note):
            self.write(
                f"warning: {event.text}" if event.warning else event.text, "yellow" if event.warning else ""
            )
        elif isinstance(event, Fault):
            self.write(f"error: {event.message}", "bold red", is_error=True)
        elif isinstance(event, JobFinished):
            self.close()
            self.sum_up()

    def show_verdict(self, verdict: Verdict) -> None:
        if verdict.passed_in:  # the closing line counts them, and there may be very many
            return
        label, style = _LABELS[verdict.outcome]
        if verdict.outcome is Outcome.PASSED and verdict.attempt > 1:
            label, style = "FLAKY", "yellow"
        attempt = f" (attempt {verdict.attempt})" if verdict.attempt > 1 else ""
        reason = f": {verdict.message}" if verdict.message and not verdict.outcome.is_bad else ""
        self.write(f"{label:5} {verdict.seconds:6.2f}s  {verdict.test}{attempt}{reason}", style)
        for timing in timings_of(verdict):
            self.write(f"{'':15}{timing.name}: {timing.figure} ({timing.change})")
        if verdict.outcome.is_bad:
            self.write(textwrap.indent(account(verdict, self._job), "    ") + "\n")
            if output := outputs(verdict, self._folder):
                self.write_folded("output", textwrap.indent(printable(output), "    ") + "\n")

    def sum_up(self) -> None:
        job = self._job
        self._show_warnings()
        for name, count in job.gaps().most_common():
            self.write(f"not emulated: {name} ({counted(count, 'test')})", "yellow")
        bad = [
            verdict for verdict in job.verdicts() if verdict.outcome.is_bad and job.attempts.get(verdict.test)
        ]
        for verdict in bad[:_MOST_RECAPPED]:
            self.write(f"{_LABELS[verdict.outcome][0]:5} {verdict.test}: {verdict.message}", "red")
        took = f" in {job.seconds:.1f} s" if job.seconds is not None else ""
        where = f" ({job.platform})" if job.platform else ""
        code = job.exit_code_of_command()
        nothing = "; nothing ran" if code == 5 else ""
        seconds = sum(verdict.saved for verdict in job.verdicts())
        saved = f"; saved {seconds:.1f} s of test time" if seconds else ""
        self.write(
            f"{job.name}: {job.tally()}{took}{where}{nothing}{saved}", "bold red" if code else "bold green"
        )
        self.write(f"results: {self._folder}")

    def _show_warnings(self) -> None:
        """Show each once, with the tests that gave it. Lost exceptions come first."""
        tests: dict[str, list[str]] = {}
        for verdict in self._job.verdicts():
            for warning in verdict.warnings:
                tests.setdefault(warning, []).append(verdict.test)
        in_order = sorted(tests.items(), key=lambda pair: "Traceback" not in pair[0])
        for warning, names in in_order[:_MOST_RECAPPED]:
            more = f" and {counted(len(names) - 1, 'more test')}" if len(names) > 1 else ""
            self.write(f"warning in {names[0]}{more}:\n{textwrap.indent(warning, '    ')}", "yellow")
        if len(tests) > _MOST_RECAPPED:
            self.write(
                f"and {counted(len(tests) - _MOST_RECAPPED, 'more warning')}, in the JUnit file", "yellow"
            )

    def write(self, text: str, style: str = "", is_error: bool = False) -> None:
        self._print(printable(text), is_error)

    def write_folded(self, title: str, text: str) -> None:
        if not self._can_fold:
            self.write(text)
            return
        mark = f"{int(time.time())}:{title}-{time.monotonic_ns()}"
        self._print(f"\x1b[0Ksection_start:{mark}[collapsed=true]\r\x1b[0K    {title}")
        self.write(text)
        self._print(f"\x1b[0Ksection_end:{mark}\r\x1b[0K")

    def close(self) -> None:
        """Give the terminal back."""

    def _print(self, text: str, is_error: bool = False) -> None:
        # The journal and the exit code must not depend on anybody reading this.
        with contextlib.suppress(OSError):
            print(text, file=sys.stderr if is_error else sys.stdout, flush=True)
