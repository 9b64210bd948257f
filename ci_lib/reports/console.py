"""A job's events as they happen: a live display on a terminal, plain lines in a log."""

from __future__ import annotations

import contextlib
import sys
import textwrap
import time

from ci_lib.model.events import Collected, Described, Event, Fault, JobFinished, JobStarted, Note, Printed
from ci_lib.model.job_record import JobRecord
from ci_lib.model.results.records import Outcome, Verdict
from ci_lib.model.results.timings import timings_of
from ci_lib.model.showing import Showing
from ci_lib.model.text import counted
from ci_lib.reports.failure_text import account, headline, outputs, printable

_LABELS = {
    Outcome.PASSED: ("PASS", "green"),
    Outcome.SKIPPED: ("SKIP", "yellow"),
    Outcome.XFAILED: ("XFAIL", "yellow"),
    Outcome.FAILED: ("FAIL", "bold red"),
    Outcome.ERROR: ("ERROR", "bold red"),
}
_SHOWN_VERSIONS = ("cann", "torch", "torch_npu", "python")
_MOST_RECAPPED, _MOST_NAMED = 30, 2
# The letters of pytest's -r. Skips are counted by their reason.
_LETTERS = {Outcome.PASSED: "p", Outcome.XFAILED: "x", Outcome.FAILED: "f", Outcome.ERROR: "E"}


class Console:
    """Plain lines. Subclasses change how they are shown, never what they say."""

    def __init__(self, job: JobRecord, folder: str, can_fold: bool = False) -> None:
        """`can_fold` says that the log is GitLab's, which has sections that open on a click."""
        self._job, self._folder, self._can_fold = job, folder, can_fold
        self._showing = Showing()
        self._printing = ""  # the test whose output was shown last

    def show(self, event: Event) -> None:
        """`event` has been recorded in the job already."""
        job = self._job
        if isinstance(event, Collected) and event.showing:
            self._showing = event.showing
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
        elif isinstance(event, Printed):
            self._show_printed(event)
        elif isinstance(event, Note):
            self.write(
                f"warning: {event.text}" if event.warning else event.text, "yellow" if event.warning else ""
            )
        elif isinstance(event, Fault):
            self.write(f"error: {event.message}", "bold red", is_error=True)
        elif isinstance(event, JobFinished):
            self.close()
            self.sum_up()

    def is_listed(self, verdict: Verdict) -> bool:
        """Say whether the verdict gets a line as it comes. The closing lines count the rest, which may be many."""
        if verdict.outcome.is_bad or verdict.ranks or verdict.attempt > 1:
            return True
        least = 1 if verdict.outcome is Outcome.SKIPPED else 0
        return self._showing.verbosity >= least and not verdict.passed_in

    def show_verdict(self, verdict: Verdict) -> None:
        if not self.is_listed(verdict):
            return
        showing = self._showing
        label, style = _LABELS[verdict.outcome]
        if verdict.outcome is Outcome.PASSED and verdict.attempt > 1:
            label, style = "FLAKY", "yellow"
        attempt = f" (attempt {verdict.attempt})" if verdict.attempt > 1 else ""
        reason = f": {verdict.message}" if verdict.message and not verdict.outcome.is_bad else ""
        self.write(f"{label:5} {verdict.seconds:6.2f}s  {verdict.test}{attempt}{reason}", style)
        for timing in timings_of(verdict):
            self.write(f"{'':15}{timing.name}: {timing.figure} ({timing.change})")
        is_brief = showing.tracebacks in ("no", "line")
        if verdict.outcome.is_bad and not is_brief:
            self.write(textwrap.indent(account(verdict, self._job), "    ") + "\n")
        elif verdict.outcome.is_bad and showing.tracebacks == "line":
            self.write(f"    {headline(verdict)}")
        wants_output = verdict.outcome is Outcome.PASSED or (verdict.outcome.is_bad and not is_brief)
        if wants_output and showing.capture not in ("no", "log") and not showing.is_live:
            if output := outputs(verdict, self._folder):
                self.write_folded("output", textwrap.indent(printable(output), "    ") + "\n")

    def _show_printed(self, printed: Printed) -> None:
        if printed.test not in ("", self._printing):
            self._printing = printed.test
            self.write(f"--- output of {printed.test} ---", "dim")
        prefix = "" if printed.rank is None else f"[rank {printed.rank}] "
        self.write("\n".join(prefix + line for line in printed.text.splitlines()))

    def sum_up(self) -> None:
        job = self._job
        self._show_warnings()
        for name, count in job.gaps().most_common():
            self.write(f"not emulated: {name} ({counted(count, 'test')})", "yellow")
        self._recap([verdict for verdict in job.verdicts() if job.attempts.get(verdict.test)])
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

    def _recap(self, verdicts: list[Verdict]) -> None:
        letters = self._showing.recap
        skipped: dict[str, list[str]] = {}
        for verdict in verdicts:
            if verdict.outcome is Outcome.SKIPPED and "s" in letters and not verdict.passed_in:
                skipped.setdefault(verdict.message, []).append(verdict.test)
        for reason, tests in skipped.items():
            more = f" and {len(tests) - _MOST_NAMED} more" if len(tests) > _MOST_NAMED else ""
            several = f"{len(tests)} tests ({', '.join(tests[:_MOST_NAMED])}{more})"
            self.write(f"SKIP  {several if len(tests) > 1 else tests[0]}: {reason}".rstrip(": "), "yellow")
        asked = [verdict for verdict in verdicts if _LETTERS.get(verdict.outcome, "?") in letters]
        bad = [verdict for verdict in asked if verdict.outcome.is_bad]
        for verdict in (*(verdict for verdict in asked if not verdict.outcome.is_bad), *bad[:_MOST_RECAPPED]):
            label, style = _LABELS[verdict.outcome]
            said = f": {headline(verdict)}" if verdict.message else ""
            self.write(f"{label:5} {verdict.test}{said}", style.removeprefix("bold "))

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
