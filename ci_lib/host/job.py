"""One job, wherever it runs: its events go to the journal and the console, and its end to JUnit."""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import random
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from ci_lib.devices import gates
from ci_lib.devices.families import CPU
from ci_lib.execution import Executor, redaction
from ci_lib.execution.cancellation import Cancellation, Cancelled
from ci_lib.host import files, provenance, results
from ci_lib.host.results import new_run_name
from ci_lib.model.errors import CiLibError, Exit, UsageError, explain
from ci_lib.model.events import FORMAT, Described, Event, Fault, JobFinished, JobStarted, Printed, fault_of
from ci_lib.model.hardware import emulation
from ci_lib.model.import_log import Learned
from ci_lib.model.job_record import JobRecord
from ci_lib.model.job_spec import JobSpec
from ci_lib.model.nodes import Nodes
from ci_lib.model.results import verdicts
from ci_lib.model.results.records import Outcome, Verdict
from ci_lib.model.slugs import slug
from ci_lib.model.suite import Cell, Debug, Shard, Suite
from ci_lib.platforms.variables import GITLAB, ci_job
from ci_lib.reports.console import Console
from ci_lib.reports.failure_text import selector
from ci_lib.selection.recording import with_passes
from ci_lib.supervisor import environment

FALLBACK_CELL = f"{CPU.name}-{CPU.backend}-fallback"


@dataclass(frozen=True)
class Run:
    """What all the jobs of one command share."""

    root: Path
    results: Path
    name: str = field(default_factory=new_run_name)
    seed: int = field(default_factory=lambda: random.randrange(1, 1_000_000))
    stop: Cancellation = field(default_factory=Cancellation)
    durations: Path | None = None
    junit: Path | None = None
    junit_strict: bool = False
    debug_rank: int | None = None
    is_post_mortem: bool = False
    passes: Path | None = None  # a record to read, in place of the folder's own
    explain: bool = False
    repeat: int = 1
    until_failure: bool = False


@dataclass(frozen=True)
class Request:
    suite: Suite
    executor: Executor
    rerun: tuple[str, ...] = ()
    cell: Cell | None = None
    shard: Shard | None = None
    only: tuple[str, ...] = ()
    paths: tuple[str, ...] = ()  # that the command named in place of a suite
    failures: tuple[Verdict, ...] = ()  # of the last run, which this one is to replace
    is_fallback: bool = False
    is_filtered: bool = False  # by the caller's arguments for pytest
    is_step: bool = False  # it runs the commands of a workflow's step


def execute(request: Request, run: Run) -> JobRecord:
    if sys.platform != "linux":
        raise UsageError(
            "running tests needs Linux, for its process supervision. `plan` and `report` work here."
        )
    cell = _cell_of(request)
    shard = f"{request.shard.index}of{request.shard.count}" if request.shard else ""
    name = "-".join(filter(None, (slug(request.suite.name, 60), cell, shard)))
    if run.junit:
        files.remove_stale(run.junit, files.JUNIT)
    durations = _durations(request, run)
    folder = results.new_job_folder(run.results, run.name, name)
    axes = request.cell.axes if request.cell else {}
    secrets = environment.secrets(request.suite)
    rerun, only = secrets.hide((request.rerun, () if request.is_filtered else request.only or None))
    header = JobStarted(
        FORMAT, run.name, request.suite.name, time.time(), cell, axes, request.shard, run.seed, rerun
    )
    paths = tuple(_from_root(path, run.root) for path in request.paths)
    header = provenance.added_to(header, run.root)
    emulated = request.suite.emulate or ""
    header = replace(header, only=only, is_step=request.is_step, paths=paths, emulated=emulated)
    job = _JobOutput(header, folder, run)
    executor = functools.partial(redaction.run_redacted, secrets, request.executor)
    try:
        spec = _spec(request, run, folder, durations)
        is_in_ci = bool(ci_job(os.environ).platform)
        events = with_passes(
            lambda spec: executor(spec, run.stop), spec, run.results, run.passes, cell, is_in_ci
        )
        job.follow(_after_failures(events, request.failures))
    finally:
        job.close()
    _remember_durations(job.record, run)
    return job.record


def _cell_of(request: Request) -> str:
    """Results, reruns, passes and the history all go by this id, so it keeps a stand-in apart from real devices."""
    if request.cell:
        return request.cell.id
    if request.suite.emulate:
        return emulation.cell_id(request.suite.emulate)
    return FALLBACK_CELL if request.is_fallback else ""


def _from_root(name: str, root: Path) -> str:
    path, colons, rest = name.partition("::")
    return os.path.relpath(root / path, root) + colons + rest


def _after_failures(events: Iterator[Event], failures: tuple[Verdict, ...]) -> Iterator[Event]:
    """Let only a pass replace an earlier failure. A file that skips itself has not mended its tests either."""
    by_test = {
        name: failure
        for failure in failures
        for name in (failure.test.partition("::")[0], selector(failure.test))
    }
    for event in events:
        if isinstance(event, Verdict) and (earlier := by_test.get(event.test)):
            ranks = tuple(replace(rank, log="", output="") for rank in earlier.ranks)  # another job has those
            event = verdicts.after(replace(earlier, test=event.test, ranks=ranks), event)
        yield event


def join(request: Request, run: Run, nodes: Nodes) -> Iterator[Event]:
    """Take part in a job of node 0, which has the journal. Only what node 0 does not get stays in the results."""
    folder = results.new_job_folder(
        run.results, run.name, f"{slug(request.suite.name, 60)}.node{nodes.index}"
    )
    try:
        spec = replace(_spec(request, run, folder, {}), nodes=nodes)
        for event in redaction.run_redacted(
            environment.secrets(spec.suite), request.executor, spec, run.stop
        ):
            if isinstance(event, Learned):
                _remember_imports(request.suite.name, event, run)
            yield event
    finally:
        with contextlib.suppress(OSError):  # the run's folder stays, since node 0 may share it
            for log in [log for log in folder.glob("logs/*.log") if not log.stat().st_size]:
                log.unlink()
            for empty in filter(Path.exists, (folder / "logs", folder)):
                empty.rmdir()
        with contextlib.suppress(OSError):  # unless it was empty, and is gone
            (folder / results.OTHER_NODE).touch()


def _remember_imports(suite: str, learned: Learned, run: Run) -> None:
    with contextlib.suppress(OSError):  # it only makes the next run quicker
        results.write_imports(run.results, suite, learned)


def _open_console(job: JobRecord, folder: str, is_plain: bool, can_fold: bool) -> Console:
    if is_plain or not sys.stdout.isatty() or os.environ.get("TERM") == "dumb":
        return Console(job, folder, can_fold)
    from ci_lib.reports.live import LiveConsole  # rich is slow to import, and a log has no use for it

    return LiveConsole(job, folder)


class _JobOutput:
    def __init__(self, header: JobStarted, folder: Path, run: Run) -> None:
        self._folder, self._run, self._started = folder, run, time.monotonic()
        self._journal = results.Journal(folder)
        self._can_write = True
        self.record = JobRecord(header, folder=str(folder))
        self._console = _open_console(
            self.record,
            os.path.relpath(folder),
            run.debug_rank is not None,
            ci_job(os.environ).platform == GITLAB,
        )

    def follow(self, events: Iterator[Event]) -> None:
        stop = self._run.stop
        try:
            self._record(self.record.header)
            for event in events:
                self._record(event)
                if isinstance(event, Described):  # now is when there is time for it
                    importlib.import_module("ci_lib.reports.junit")
        except CiLibError as error:
            self._record(fault_of(error))
        except OSError as error:
            self._record(Fault(explain(error), Exit.INFRASTRUCTURE))
        except Cancelled:
            pass
        with stop.handled_by(lambda _: None):  # the report is what stopping gently is for
            if stop.fault and stop.fault not in self.record.faults:
                self._record(stop.fault)
            seconds = self.record.seconds = round(time.monotonic() - self._started, 3)
            self._write_junit()
            self._record(JobFinished(seconds))

    def close(self) -> None:
        self._console.close()
        self._journal.close()

    def _record(self, event: Event) -> None:
        if isinstance(event, Learned):
            _remember_imports(self.record.header.suite, event, self._run)
            return
        if isinstance(event, Printed):
            self._console.show(event)
            return
        self.record.record(event)
        try:
            if self._can_write:
                self._journal.append(event)
        except OSError as error:
            self._can_write = False
            fault = Fault(
                f"cannot write the journal in {self._folder}: {error.strerror}", Exit.INFRASTRUCTURE
            )
            self._record(fault)
            if not self._run.stop.fault:
                self._run.stop.request(fault)
        self._console.show(event)

    def _write_junit(self) -> None:
        from ci_lib.reports import junit  # not before it is needed: the supervisor should start first

        # GitLab finds attachments from the project's folder.
        project = ci_job(os.environ).project_folder
        folder = os.path.relpath(self._folder, project) if project else ""
        content = junit.render(self.record, self._run.junit_strict, folder)
        for path in filter(None, (self._run.junit, self._folder / "junit.xml")):
            try:
                files.write_whole(path, content)
            except OSError as error:
                self._record(Fault(f"cannot write {path}: {error.strerror}", Exit.INFRASTRUCTURE))
                content = junit.render(self.record, self._run.junit_strict, folder)


def _spec(request: Request, run: Run, folder: Path, durations: dict[str, float]) -> JobSpec:
    suite, stands_in_for, debug = request.suite, "", None
    if request.is_fallback:
        stands_in_for = suite.backend or "a device"
        suite = replace(suite, backend=CPU.backend, requires=gates.without_hardware(suite.requires))
    if run.debug_rank is not None:
        streams = f"/proc/{os.getpid()}/fd"
        debug = Debug(run.debug_rank, f"{streams}/0", f"{streams}/1", run.is_post_mortem)
    place = (str(run.root), str(folder.absolute()))
    learned = results.read_imports(run.results).get(suite.name, Learned())
    return JobSpec(
        suite,
        *place,
        run.seed,
        request.cell,
        request.shard,
        durations,
        request.only,
        stands_in_for,
        debug,
        learned,
        run=run.name,
        explain=run.explain,
        repeat=run.repeat,
        until_failure=run.until_failure,
    )


def _durations(request: Request, run: Run) -> dict[str, float]:
    if run.durations:
        return results.read_durations(run.durations).get(request.suite.name, {})
    # Shards must agree, and the folder's own record changes as they finish.
    if not request.shard:
        with contextlib.suppress(UsageError):
            return results.read_durations(run.results / results.DURATIONS).get(request.suite.name, {})
    return {}


def _remember_durations(job: JobRecord, run: Run) -> None:
    ran = {verdict.test: verdict.seconds for verdict in job.verdicts() if verdict.outcome is Outcome.PASSED}
    path = run.results / results.DURATIONS
    if ran and not job.header.shard and not job.header.emulated and run.debug_rank is None:
        with contextlib.suppress(OSError, UsageError):  # they only improve the order of the next run
            durations = results.read_durations(path)
            durations.setdefault(job.header.suite, {}).update(ran)
            results.write_durations(path, durations)
