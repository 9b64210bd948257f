"""`--repeat` and `--until-failure`: a job's tests run in rounds, and each gets one verdict on all its runs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Awaitable, Callable

from ci_lib.model.events import Event, Note, SetAside
from ci_lib.model.results import verdicts
from ci_lib.model.results.records import Outcome, Verdict
from ci_lib.supervisor.context import JobContext


async def repeat(job: JobContext, run_round: Callable[[], Awaitable[None]]) -> None:
    emit, settled = job.emit, dict(job.verdicts)
    runs, failures = Counter[str](), Counter[str]()
    kept: dict[str, Verdict] = {}  # the first failure, or else the first verdict
    of_round: dict[str, Verdict] = {}
    number = 0

    def hold_back(event: Event) -> None:
        if not isinstance(event, Verdict):
            emit(event)
            return
        emit(SetAside(event, f"it is the result of round {number} alone"))
        if event.test not in of_round or not _has_failed(of_round[event.test]):  # a retry hides no failure
            of_round[event.test] = event

    def end_round() -> None:
        for test, verdict in of_round.items():
            runs[test] += verdict.outcome is not Outcome.SKIPPED
            failures[test] += _has_failed(verdict)
            if test not in kept or (_has_failed(verdict) and failures[test] == 1):
                kept[test] = verdict
        of_round.clear()

    job.emit = hold_back
    try:
        for number in range(1, job.spec.repeat + 1):
            for state in (
                job.verdicts,
                job.retrying,
                job.reasons,
                job.retries_used,
                job.adopted,
                job.seconds_by_file,
            ):
                state.clear()
            await run_round()
            end_round()
            emit(Note(f"round {number} of {job.spec.repeat}: {sum(failures.values())} failed so far"))
            if job.why_stopped or (job.spec.until_failure and any(failures.values())):
                break
    finally:
        job.emit = emit
        end_round()
        job.verdicts = settled
        for test, verdict in kept.items():
            job.verdicts[test] = verdicts.brief(verdict)
            emit(verdicts.repeated(verdict, runs[test], failures[test]))


def _has_failed(verdict: Verdict) -> bool:
    return verdict.outcome.is_bad or verdict.is_quarantined_failure
