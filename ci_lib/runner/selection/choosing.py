"""What `--affected`, `--audit-affected` and `--explain` do to a job's batches."""

from __future__ import annotations

from collections.abc import Sequence

from ci_lib.model.events import Collected, Listed, Note
from ci_lib.model.passes import Pass
from ci_lib.model.results import verdicts
from ci_lib.model.results.records import Verdict
from ci_lib.model.scheduling.batches import Batch
from ci_lib.model.text import counted
from ci_lib.runner.context import JobContext
from ci_lib.runner.selection.selector import Selector

AUDIT_CASE = "(selection)"
_MOST_NAMED = 20


class Choosing:
    def __init__(self, job: JobContext, selector: Selector) -> None:
        self._job, self.selector = job, selector
        self._holding: dict[str, Pass] = {}  # by each batch's first test
        self._ran: list[Batch] = []
        self._missed: list[str] = []

    def leaves_out_everything(self) -> bool:
        """Without collecting. If so, it has given all the verdicts."""
        earlier = self.selector.pass_of_job() if self._may_stand_for_job() else None
        if earlier:
            self._job.emit(Collected(tuple(one.test for one in earlier.verdicts), left_out=()))
            for verdict in earlier.verdicts:
                self._job.emit(verdict)
        return bool(earlier)

    def is_affected_everywhere(self, batch: Batch) -> bool:
        """Shards on different machines give the same answer."""
        return (
            self._job.suite.audit_affected or not self.selector.choose(batch, only_the_checkout=True).earlier
        )

    def explain(self, batches: Sequence[Batch]) -> None:
        lines: list[str] = []
        for batch in batches:
            choice = self.selector.choose(batch)
            said = f"nothing has changed since run {choice.earlier.run}" if choice.earlier else choice.why
            lines += (f"{'skip' if choice.earlier else 'run ':4}  {case.id}: {said}" for case in batch)
        self._job.emit(Note("\n".join(lines)))
        self._job.emit(Listed())

    def to_run(self, batches: Sequence[Batch]) -> list[Batch]:
        """The others get their verdicts."""
        self._holding = {
            batch[0].id: one for batch in batches if (one := self.selector.choose(batch).earlier)
        }
        self._ran = [
            batch for batch in batches if self._job.suite.audit_affected or batch[0].id not in self._holding
        ]
        for one in () if self._job.suite.audit_affected else self._holding.values():
            self._job.emit(Collected(tuple(verdict.test for verdict in one.verdicts)))
            for verdict in _unchanged(one):
                self._job.emit(verdict)
        return self._ran

    def has_run(self, batch: Batch, gangs: Sequence[str], given: Sequence[Verdict], seconds: float) -> None:
        """`given`: every verdict of its processes, on each attempt and on what went wrong outside the tests."""
        failed = [verdict.test for verdict in given if verdict.outcome.is_bad]
        if failed:
            self.selector.forget([batch])
            self._missed += dict.fromkeys(failed) if batch[0].id in self._holding else ()
        elif not self._job.why_stopped and (one := self.selector.record(batch, gangs, given, seconds)):
            self._holding[batch[0].id] = one
            return
        self._holding.pop(batch[0].id, None)

    def finish(self, batches: Sequence[Batch], has_session_failed: bool, settled: Sequence[Verdict]) -> None:
        """`settled` are the verdicts on the tests that were in no batch."""
        passes = [self._holding[batch[0].id] for batch in batches if batch[0].id in self._holding]
        is_green = len(passes) == len(batches) and not any(one.outcome.is_bad for one in settled)
        if has_session_failed:  # which a session with fewer tests might not
            self.selector.forget(self._ran)
        elif is_green and self._may_stand_for_job():
            self.selector.record_job(
                passes, [*settled, *(one for each in passes for one in _unchanged(each))]
            )
        if self._missed:
            names = ", ".join(self._missed[:_MOST_NAMED])
            message = f"--affected would have missed {counted(len(self._missed), 'failure')}: {names}"
            self._job.add_case(verdicts.without_result(AUDIT_CASE, message))
        elif self._job.suite.audit_affected:
            self._job.emit(Note("--affected would have missed no failure."))

    def _may_stand_for_job(self) -> bool:
        """Only torchrun's collection needs devices. For the others, it is safer to collect."""
        spec = self._job.spec
        is_whole = not (spec.shard or spec.only or spec.debug or spec.explain or spec.suite.audit_affected)
        return is_whole and spec.suite.launch == "torchrun" and not self._job.collection.coverage


def _unchanged(one: Pass) -> list[Verdict]:
    """What starting the processes took is shared among the tests."""
    rest = max(0.0, one.seconds - sum(verdict.seconds for verdict in one.verdicts)) / len(one.verdicts)
    return [
        verdicts.unchanged(verdict, one.run, round(verdict.seconds + rest, 3)) for verdict in one.verdicts
    ]
