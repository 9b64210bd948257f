"""Under `--watch`, the tests that failed in the last round come first. That must not change a verdict.

So a batch moves to the front only as a whole, and only if no test uses a file that another has written. A failed
test that cannot move gets a *preview*: it runs once more, before all others, and that attempt is set aside.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ci_lib.model.batches import Batch
from ci_lib.model.events import Note, SetAside
from ci_lib.model.job_spec import JobSpec, Watch
from ci_lib.model.results.records import Verdict
from ci_lib.supervisor.rules import scheduling
from ci_lib.supervisor.rules.scheduling import Capacity, Queued

_CHEAP_SECONDS = 1.0  # a preview may always take this long
_WHY = "it was a preview, without the tests that come before it"


def in_order(queue: Sequence[Queued], capacity: Capacity, watch: Watch | None) -> list[Queued]:
    """Return the queue in the order in which it is to start."""
    if watch and not watch.shares_files:
        marked = (
            replace(entry, is_urgent=any(_has_failed(case.id, watch) for case in entry.batch))
            for entry in queue
        )
        queue = sorted(marked, key=lambda entry: not entry.is_urgent)
    return scheduling.in_order(queue, capacity)


def previews(batches: Sequence[Batch], spec: JobSpec) -> list[Batch]:
    """Return the failed tests that would wait behind passing ones, for about as long as they take themselves."""
    watch = spec.watch
    if not watch or spec.debug or spec.repeat > 1:
        return []
    found, is_behind, waited = [], False, 0.0
    for batch in batches:
        if not watch.shares_files:
            is_behind, waited = False, 0.0
        cases = []
        for case in batch:
            if case.id not in watch.failed:
                is_behind, waited = True, waited + spec.durations.get(case.id, 0.0)
            elif is_behind and watch.failed[case.id] <= waited + _CHEAP_SECONDS:
                cases.append(case)
        if cases:
            found.append(tuple(cases))
    return found


def as_preview(verdict: Verdict) -> tuple[SetAside, Note]:
    """Return the events that record and show the attempt."""
    message = f": {verdict.message}" if verdict.message else ""
    return SetAside(verdict, _WHY), Note(
        f"preview: {verdict.test} by itself: {verdict.outcome.value}{message}"
    )


def _has_failed(test: str, watch: Watch) -> bool:
    """A file that could not be imported has failed under its own name."""
    return test in watch.failed or test.partition("::")[0] in watch.failed
