"""What `--affected`, `--audit-affected` and `--explain` do in one job. The supervisor calls only this module."""

from __future__ import annotations

import functools
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ci_lib.model.batches import Batch, Style, containers
from ci_lib.model.events import Collected, Event, Listed, Note
from ci_lib.model.hardware.devices import Machine
from ci_lib.model.ipc.protocol import Collection
from ci_lib.model.job_spec import JobSpec
from ci_lib.model.passes import AUDIT_CASE, Pass, Passes
from ci_lib.model.results import verdicts
from ci_lib.model.results.records import Verdict
from ci_lib.model.text import counted
from ci_lib.selection import dependencies, log, settings
from ci_lib.selection.blobs import Blobs
from ci_lib.selection.current import CurrentInputs, digest
from ci_lib.selection.dependencies import Dependencies, named_inputs
from ci_lib.selection.rules import RULE, Checker
from ci_lib.selection.traces import Ancestry, Entry, Traces

_WHOLE_JOB = "job"
_MOST_NAMED = 20


@dataclass(frozen=True)
class _Choice:
    why: str = ""  # the batch must run
    earlier: Pass | None = None  # that holds, so it need not


class Selector:
    def __init__(self, spec: JobSpec, machine: Machine, scratch: str, emit: Callable[[Event], None]) -> None:
        logs = log.folder_in(scratch)
        self._spec, self._emit, self._traces, self._blobs = spec, emit, Traces(logs), Blobs(spec.passes.blobs)
        began = os.stat(log.start_file(logs)).st_ctime_ns
        self._current = CurrentInputs(spec.root, dict(os.environ), began, spec.suite.inputs)
        self._recorded: dict[str, list[Pass]] = {}
        for earlier in spec.passes.passes:
            self._recorded.setdefault(earlier.batch, []).append(earlier)
        self._settings = settings.of_job(spec, machine, self._current)
        tests = self._current.without_root(
            repr((spec.suite.tests, spec.suite.excluded, spec.suite.overrides))
        )
        self._settings_of_job = self._blobs.put({**self._settings, "the suite's tests": digest(tests)})
        self._collection: frozenset[Entry] = frozenset()
        self._is_measured = False
        self._is_forked_from_collection: Callable[[Batch], bool] = lambda _: False
        self._holding: dict[str, Pass] = {}  # by each batch's first test
        self._has_run: dict[str, bool] = {}  # the later rounds of `--repeat` do as the first did
        self._missed: list[str] = []
        self._inherited = functools.lru_cache(maxsize=32)(self._inherited_from)
        self._settings_id = functools.cache(self._put_settings)
        self._checker = functools.cache(functools.partial(Checker, self._blobs, self._current))

    def leaves_out_job(self) -> bool:
        """Say whether no test need even be collected. If so, it has given all the verdicts."""
        for earlier in self._recorded.get(_WHOLE_JOB, ()) if self._may_stand_for_job() else ():
            if not self._checker(False).why_stale(earlier, self._settings_of_job):
                self._emit(Collected(tuple(verdict.test for verdict in earlier.verdicts), left_out=()))
                for verdict in earlier.verdicts:
                    self._emit(verdict)
                return True
        return False

    def take_collection(
        self, gangs: Sequence[str], collection: Collection, is_forked_from_it: Callable[[Batch], bool]
    ) -> None:
        """Every job collects, so what the collection has found is compared, and not how it found that."""
        current, trace = self._current, self._traces.of_gangs(gangs, is_over=False)
        self._collection = trace.entries | self._traces.inherited(trace.ancestors)
        self._is_measured, self._is_forked_from_collection = collection.coverage, is_forked_from_it
        imported = (entry.subject for entry in self._collection if entry.kind == log.SOURCE)
        kept = sorted(file for file in imported if log.is_file(current.path_state(file)))
        current.collection = digest(current.without_root(repr((collection.files, kept))))
        self._settings.update(settings.of_collection(collection, self._collection, current))
        self._checker.cache_clear()

    def is_affected_everywhere(self, batch: Batch) -> bool:
        """Say whether the sources alone affect the batch, so that shards on different machines agree."""
        return self._spec.suite.audit_affected or not self._choose(batch, only_sources=True).earlier

    def explain(self, batches: Sequence[Batch]) -> None:
        lines: list[str] = []
        for batch in batches:
            choice = self._choose(batch)
            said = f"nothing has changed since run {choice.earlier.run}" if choice.earlier else choice.why
            lines += (f"{'skip' if choice.earlier else 'run ':4}  {case.id}: {said}" for case in batch)
        self._emit(Note("\n".join(lines)))
        self._emit(Listed())

    def must_run(self, batch: Batch) -> bool:
        """Say whether the batch must run, as of this moment.

        A test that runs may rewrite the input of a later one.
        """
        if batch[0].id in self._has_run:
            return self._has_run[batch[0].id]
        self._holding.pop(batch[0].id, None)
        if earlier := self._choose(batch).earlier:
            self._holding[batch[0].id] = earlier
        return self._spec.suite.audit_affected or not earlier

    def leave_out(self, batch: Batch) -> None:
        """Give the verdicts of a batch that need not run."""
        if batch[0].id not in self._has_run:
            self._has_run[batch[0].id] = False
            unchanged = _unchanged(self._holding[batch[0].id])
            self._emit(Collected(tuple(verdict.test for verdict in unchanged)))
            for verdict in unchanged:
                self._emit(verdict)

    def observe(
        self, batch: Batch, gangs: Sequence[str], given: Sequence[Verdict], seconds: float, is_stopped: bool
    ) -> None:
        """`given` has the verdict on each attempt, and on what went wrong outside the tests."""
        self._checker.cache_clear()
        self._has_run[batch[0].id] = True
        was_holding = self._holding.pop(batch[0].id, None)
        if failed := [verdict.test for verdict in given if verdict.outcome.is_bad]:
            self._missed += dict.fromkeys(failed) if was_holding else ()
        elif given and not is_stopped and not self._why_always(batch) and not _has_gaps(given):
            trace = self._traces.of_gangs(gangs)
            entries = trace.entries.union(named_inputs(pattern for case in batch for pattern in case.inputs))
            found = dependencies.extend(self._inherited(trace.ancestors), entries, self._current, self._blobs)
            brief = tuple(
                Verdict(verdict.test, verdict.outcome, verdict.message, verdict.seconds) for verdict in given
            )
            self._holding[batch[0].id] = self._record(
                _key(batch), brief, seconds, self._settings_of(batch), found
            )

    def finish(self, batches: Sequence[Batch], settled: Sequence[Verdict]) -> None:
        """`settled` has the verdicts on the tests that were in no batch."""
        passes = [self._holding[batch[0].id] for batch in batches if batch[0].id in self._holding]
        is_green = len(passes) == len(batches) and not any(verdict.outcome.is_bad for verdict in settled)
        if is_green and not _has_gaps(settled) and self._may_stand_for_job():
            self._record_job(passes, settled)
        if self._missed:
            names = ", ".join(self._missed[:_MOST_NAMED])
            message = f"--affected would have missed {counted(len(self._missed), 'failure')}: {names}"
            self._emit(Collected((AUDIT_CASE,)))
            self._emit(verdicts.without_result(AUDIT_CASE, message))
        elif self._spec.suite.audit_affected:
            self._emit(Note("--affected would have missed no failure."))

    def _choose(self, batch: Batch, only_sources: bool = False) -> _Choice:
        if why := self._why_always(batch):
            return _Choice(why)
        reasons = []
        for earlier in self._recorded.get(_key(batch), ()):
            reasons.append(self._checker(only_sources).why_stale(earlier, self._settings_of(batch)))
            if not reasons[-1]:
                return _Choice(earlier=earlier)
        if reasons:
            return _Choice(reasons[0])
        if any(name in self._spec.passes.failures for case in batch for name in containers(case.id)):
            return _Choice("it failed, or was flaky, when it last ran")
        return _Choice("it is new, or shares its process with other tests than before")

    def _why_always(self, batch: Batch) -> str:
        if batch[0].style is Style.COMMAND:
            return "a command may run any program"
        if self._spec.only:
            return "it was asked for by name"
        return "it is measured or debugged" if self._is_measured or self._spec.debug else ""

    def _may_stand_for_job(self) -> bool:
        """Only torchrun's collection needs devices. For the others, it is safer to collect."""
        spec = self._spec
        is_whole = not (spec.shard or spec.only or spec.debug or spec.explain or spec.suite.audit_affected)
        return is_whole and spec.suite.launch == "torchrun" and not self._is_measured

    def _record_job(self, passes: Sequence[Pass], settled: Sequence[Verdict]) -> None:
        """This pass replaces the collection too, so it depends on all that the collection looked at."""
        root = Path(self._spec.root)
        tests = {(root / test.partition("::")[0]).resolve() for test in self._spec.suite.tests}
        # pytest also lists the folders on its way to the tests, and collects nothing else in them.
        on_the_way = {
            folder for test in tests for folder in test.parents if tests.isdisjoint((folder, *folder.parents))
        }
        scanned = (entry for entry in self._collection if entry.kind == log.SCANNED)
        entries = self._collection.union(
            entry._replace(kind=log.LISTED) for entry in scanned if Path(entry.subject) not in on_the_way
        )
        own = dependencies.extend(Dependencies(), entries, self._current, self._blobs)
        found = replace(
            own,
            inputs=tuple(dict.fromkeys((*own.inputs, *(name for part in passes for name in part.inputs)))),
            sought=tuple(dict.fromkeys((*own.sought, *(name for part in passes for name in part.uses)))),
            doubt=max((own.doubt, *(part.doubt for part in passes))),
        )
        given = (*settled, *(verdict for part in passes for verdict in _unchanged(part)))
        self._record(_WHOLE_JOB, given, 0, self._settings_of_job, found)

    def _record(
        self, key: str, given: tuple[Verdict, ...], seconds: float, settings_id: str, found: Dependencies
    ) -> Pass:
        about = (key, self._spec.run, time.time(), given, round(seconds, 3))
        new = Pass(*about, settings_id, found.inputs, found.sought, found.doubt, RULE)
        self._emit(Passes((new,), self._blobs.take_new()))
        return new

    def _inherited_from(self, ancestors: frozenset[Ancestry]) -> Dependencies:
        entries = self._traces.inherited(ancestors).union(named_inputs(self._spec.suite.inputs))
        return dependencies.extend(Dependencies(), entries, self._current, self._blobs)

    def _settings_of(self, batch: Batch) -> str:
        return self._settings_id(settings.of_batch(batch), self._is_forked_from_collection(batch))

    def _put_settings(self, marks: str, is_forked: bool) -> str:
        own = {
            "a mark or an override": digest(self._current.without_root(marks)),
            "whether its process imports all test files": str(is_forked),
        }
        return self._blobs.put({**self._settings, **own})


def _has_gaps(given: Sequence[Verdict]) -> bool:
    """Such a test was cut short, so what it depends on is not known."""
    return any(verdict.gaps for verdict in given)


def _key(batch: Batch) -> str:
    return digest([case.id for case in batch])


def _unchanged(earlier: Pass) -> list[Verdict]:
    """What starting the processes took is shared among the tests."""
    given = earlier.verdicts
    rest = max(0.0, earlier.seconds - sum(verdict.seconds for verdict in given)) / len(given)
    return [verdicts.unchanged(verdict, earlier.run, round(verdict.seconds + rest, 3)) for verdict in given]
