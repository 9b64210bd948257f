"""Ends a gang's sessions in order, and reports what pytest's own exit status would have shown."""

from __future__ import annotations

import time
from dataclasses import replace

from ci_lib.judging import stacks
from ci_lib.judging.joint_verdict import joint_verdict
from ci_lib.model.events import Note
from ci_lib.model.ipc.protocol import Finish, SessionEnded
from ci_lib.model.results.records import Fate, Phase, RankResult, Verdict
from ci_lib.model.results.verdicts import in_phase
from ci_lib.model.text import headline
from ci_lib.supervisor.gangs.gang import Gang
from ci_lib.supervisor.gangs.judging import explained
from ci_lib.supervisor.gangs.workers import Worker
from ci_lib.supervisor.rules.supervision import death

_NOTHING_COLLECTED = 5
_SPAN_HINT = (
    "Each file has a pytest session of its own. --span-files gives all of them one, as plain pytest does."
)


async def finish(
    gang: Gang, label: str, is_whole: bool = False, order: Finish | None = None
) -> Verdict | None:
    """Return a verdict if it goes wrong. `is_whole` says that the session has heard of all the job's tests."""
    job, began = gang.job, time.monotonic()
    seconds = max(job.suite.timeout, job.suite.grace)
    for worker in gang.workers:
        worker.ending = None
        worker.send(order or Finish())
    late = await gang.wait_for(lambda worker: bool(worker.ending or worker.exit), seconds)
    await gang.ask_for_stacks([worker.pid for worker in late], patience=1)
    results = []
    for worker in gang.workers:
        if worker in late:
            stack = gang.stack_of(worker.pid)
            message = f"timed out after {seconds:g} s{stacks.place(stack)}"
            results.append(
                gang.with_output(worker, RankResult(worker.task.rank, Fate.TIMED_OUT, message, stack))
            )
        elif worker.ending:
            results += _take_ending(gang, worker, worker.ending, is_whole)
    if not results:
        return None
    verdict = joint_verdict("(session)" if is_whole or not label else f"{label} (session)", results)
    is_split = not is_whole and not job.suite.span_files and len(job.collection.files) > 1
    verdict = explained(in_phase(Phase.SESSION_END, verdict), gang)
    verdict = replace(verdict, hints=(*verdict.hints, _SPAN_HINT)) if is_split else verdict
    return gang.gaps.since(began).revised(verdict)


def _take_ending(gang: Gang, worker: Worker, ended: SessionEnded, is_whole: bool) -> list[RankResult]:
    job = gang.job
    for warning in ended.warnings:
        job.warn(warning)
    if ended.status not in (0, _NOTHING_COLLECTED):
        last_words = ended.said.rpartition("\n")[2].strip("= \n")
        message = f"pytest's exit status became {ended.status}" + (
            f" ({headline(last_words)})" if last_words else ""
        )
        return [gang.with_output(worker, RankResult(worker.task.rank, Fate.ERROR, message, ended.said))]
    if ended.said and is_whole:
        job.emit(Note(ended.said))
    return []


async def wait_for_exit(gang: Gang, label: str) -> Verdict | None:
    """Return a verdict if a process crashes. Under plain pytest that would not be a green run."""
    job, grace = gang.job, gang.job.suite.grace
    if staying := await gang.dismiss(grace):
        await gang.ping()
    await gang.ask_for_stacks([worker.pid for worker in staying], patience=1)
    for worker in staying:
        who = RankResult(worker.task.rank, Fate.STOPPED).who
        where = stacks.place(gang.stack_of(worker.pid))
        job.warn(
            f"leak: {who} of {label or 'the collection'} was still exiting after {grace:g} s{where}, and was killed"
        )
    crashed = [(w, w.exit) for w in gang.workers if w.exit and w.exit.code]
    results = [
        gang.with_output(w, death(w.task.rank, e.code, e.at, gang.stack_of(w.pid))) for w, e in crashed
    ]
    return (
        explained(in_phase(Phase.EXIT, joint_verdict(f"{label} (exit)".lstrip(), results)), gang)
        if crashed and not gang.gaps.since()  # which may leave a process in any state
        else None
    )
