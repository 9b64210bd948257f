"""What a journal adds up to. The console, JUnit and the exit code all read this one record."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field, replace

from ci_lib.model.errors import Exit, worst_exit
from ci_lib.model.events import (
    Collected,
    Described,
    Event,
    Fault,
    JobFinished,
    JobStarted,
    Listed,
    Note,
    SetAside,
    Started,
)
from ci_lib.model.results.records import Outcome, Phase, Verdict
from ci_lib.model.results.verdicts import after, without_result
from ci_lib.model.text import counted, headline

# The case that stands for the job itself, when it goes wrong as a whole.
JOB_CASE = "(job)"
_CUT_SHORT = Fault("the run was killed, or is still running: its journal has no end", Exit.INFRASTRUCTURE)


@dataclass
class JobRecord:
    header: JobStarted
    machine: Described | None = None
    attempts: dict[str, list[Verdict]] = field(default_factory=dict)  # by test, in the order of collection
    set_aside: dict[str, list[SetAside]] = field(default_factory=dict)  # by test
    elsewhere: list[str] = field(default_factory=list)  # left to other shards
    left_out: set[str] | None = None
    base: str = ""
    running: set[str] = field(default_factory=set)
    notes: list[Note] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)
    is_listing: bool = False
    folder: str = ""  # its results, if it has just run
    seconds: float | None = None  # None until the journal's last line

    def record(self, event: Event) -> None:
        if isinstance(event, Verdict):
            # A second verdict on one attempt corrects the first, as when a child dies after its test.
            earlier = [v for v in self.attempts.get(event.test, ()) if v.attempt < event.attempt]
            self.attempts[event.test] = [*earlier, after(earlier[-1] if earlier else None, event)]
            self.running.discard(event.test)
        elif isinstance(event, SetAside):
            self.set_aside.setdefault(event.attempt.test, []).append(event)
        elif isinstance(event, Started):
            self.running.add(event.test)
        elif isinstance(event, Collected):
            self.attempts.update({test: [] for test in event.tests if test not in self.attempts})
            self.elsewhere.extend(event.elsewhere)
            self.base = self.base or event.base
            if event.left_out is not None:
                self.left_out = self.left_out or set()
                self.left_out.update(event.left_out)
        elif isinstance(event, Described):
            self.machine = event
        elif isinstance(event, Note):
            self.notes.append(event)
        elif isinstance(event, Listed):
            self.is_listing = True
        elif isinstance(event, Fault):
            self.faults.append(event)
        elif isinstance(event, JobFinished):
            self.seconds = event.seconds

    @property
    def name(self) -> str:
        header = self.header
        shard = f" {header.shard.index}/{header.shard.count}" if header.shard else ""
        return header.suite + (f" [{header.cell}]" if header.cell else "") + shard

    @property
    def is_partial(self) -> bool:
        """Say whether its caller asked for only some of the suite's tests, while others may exist."""
        return self.header.only is not None and self.left_out != set()

    @property
    def stands_in(self) -> bool:
        return bool(self.header.emulated or (self.machine and self.machine.stands_in_for))

    @property
    def platform(self) -> str:
        """Say what it ran on, in words that never let a stand-in pass for the real thing."""
        machine = self.machine
        if machine is None:
            return ""
        device = f"emulated {machine.device}" if self.header.emulated else machine.device
        where = f"{machine.devices} x {device}" if machine.device else "CPU"
        instead = f", standing in for {machine.stands_in_for}" if machine.stands_in_for else ""
        nodes = f" on each of {len(machine.hosts)} nodes" if machine.hosts else ""
        return f"{machine.backend} on {where}{nodes}{instead}"

    def all_faults(self) -> list[Fault]:
        return self.faults or ([_CUT_SHORT] if self.seconds is None else [])

    def verdicts(self) -> list[Verdict]:
        """Return the last word on every test. A missing result is an error, and so is a fault of the job."""
        faults = self.all_faults()
        why = headline(faults[0].message) if faults else "ci-lib got no result for it"
        verdicts, missing = [], False
        for test, attempts in self.attempts.items():
            if attempts:
                verdicts.append(attempts[-1])
                continue
            what, missing = "did not finish" if test in self.running else "did not run", True
            verdicts.append(without_result(test, f"{what}: {why}", infrastructure=bool(faults)))
        for fault in faults[:1]:
            if not missing or "\n" in fault.message:
                rest = tuple(fault.message.splitlines()[1:])
                verdicts.append(replace(without_result(JOB_CASE, why, infrastructure=True), hints=rest))
        return verdicts

    def gaps(self) -> Counter[str]:
        """Count the tests that were skipped for each thing that is not emulated."""
        return Counter(name for verdict in self.verdicts() for name in verdict.gaps)

    def is_flaky(self, test: str) -> bool:
        attempts = self.attempts.get(test, [])
        return len(attempts) > 1 and not (attempts[-1].outcome.is_bad or attempts[-1].is_quarantined_failure)

    def exit_code(self) -> int:
        if decisive := next((fault for fault in self.faults if fault.is_decisive), None):
            return decisive.exit_code
        codes = [fault.exit_code for fault in self.all_faults()]
        for verdict in self.verdicts():
            if verdict.outcome.is_bad:
                codes.append(Exit.INFRASTRUCTURE if verdict.infrastructure else Exit.FAILED)
            elif verdict.outcome is not Outcome.SKIPPED or verdict.passed_in:
                codes.append(Exit.PASSED)
        return int(worst_exit(codes))

    def exit_code_of_command(self) -> int:
        """A listing is all that its command asked for. In a workflow or a report, it has run nothing."""
        code = self.exit_code()
        return int(Exit.PASSED) if self.is_listing and code == Exit.NOTHING_RAN else code

    def summary(self) -> str:
        """Count the tests by their last outcome. A flaky test counts as passed too."""
        flaky = sum(map(self.is_flaky, self.attempts))
        return ", ".join([*_counts(self.verdicts()), *([f"{flaky} flaky"] if flaky else [])])

    def tally(self) -> str:
        """Count each collected test once, and then what went wrong outside the tests."""
        verdicts = self.verdicts()
        outside = [v for v in verdicts if v.test == JOB_CASE or v.phase in (Phase.SESSION_END, Phase.EXIT)]
        if not outside and not any(map(self.is_flaky, self.attempts)):
            return self.summary() or ("listed, and not run" if self.is_listing else "no tests")
        flaky = sum(map(self.is_flaky, self.attempts))
        tests = _counts([v for v in verdicts if v not in outside and not self.is_flaky(v.test)])
        text = ", ".join([*tests, *([f"{flaky} flaky"] if flaky else [])]) or "no tests"
        return f"{text}; {counted(len(outside), 'error')} outside the tests" if outside else text


def _counts(verdicts: list[Verdict]) -> list[str]:
    counts = Counter(
        verdict.outcome
        for verdict in verdicts
        if not (verdict.passed_in or verdict.is_quarantined_failure or verdict.gaps)
    )
    apart = {
        "failed in quarantine": sum(verdict.is_quarantined_failure for verdict in verdicts),
        "skipped as not emulated": sum(bool(verdict.gaps) for verdict in verdicts),
        "unchanged and not run": sum(bool(verdict.passed_in) for verdict in verdicts),
    }
    return [
        counted(counts[outcome], "error")
        if outcome is Outcome.ERROR
        else f"{counts[outcome]} {outcome.value}"
        for outcome in Outcome
        if counts[outcome]
    ] + [f"{count} {words}" for words, count in apart.items() if count]
