"""What one gang is to run, and what runs after each way in which a gang can end."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace

from ci_lib.model.batches import Batch, Case, Style
from ci_lib.model.results.records import RankResult, Verdict
from ci_lib.model.training import Recording
from ci_lib.supervisor.rules.reports import CollectedDifferently, GangEnd, Standings, WarmStartFailed


@dataclass(frozen=True)
class Observer:
    """It has one test's training recorded, and may then change the verdict."""

    test: str
    recording: Recording
    # It gets the verdict, the ranks' results and the gang's folder.
    review: Callable[[Verdict, Sequence[RankResult], str], Awaitable[Verdict]]


@dataclass(frozen=True)
class Unit:
    label: str  # for logs and messages
    first: Case  # of its batch. It decides the gang's surroundings, or stands for a script's own code.
    cases: Batch  # the tests to run, in order
    may_overlap: bool = False  # with another gang
    collects_all_files: bool = False
    observer: Observer | None = None

    def observer_of(self, case: Case) -> Observer | None:
        return self.observer if self.observer and self.observer.test == case.id else None

    @property
    def is_script(self) -> bool:
        return self.first.style is Style.SCRIPT

    @property
    def everything(self) -> Batch:
        """Return its tests, followed by its script if it has one."""
        return (*self.cases, self.first) if self.is_script else self.cases


def first_unit(batch: Batch, may_overlap: bool = False) -> Unit:
    first = batch[0]
    label = first.id if len(batch) == 1 else first.id.partition("::")[0]
    return Unit(label, first, () if first.style is Style.SCRIPT else batch, may_overlap)


def next_unit(unit: Unit, end: GangEnd, standings: Standings) -> Unit | None:
    """Return what a new gang must run, once the scoreboard has recorded how the last one ended.

    The scoreboard knows which tests are due, so an ending decides only how they run:

    | Ending               | Due afterwards                                      | They run          |
    |----------------------|-----------------------------------------------------|-------------------|
    | Done, Unfit          | a test with a retry or a void attempt, and the rest | as before         |
    | CollectedDifferently | all                                                 | among all files   |
    | ImportFailed         | all, from the first that has a retry left           | as before         |
    | WarmStartFailed      | all, with those that had passed as replays          | cold              |
    | CrashedAtExit        | the rest, and those that had passed if it's retried | as before         |
    | ScriptEnded          | the script and all its tests, if it is retried      | as before         |
    """
    if isinstance(end, CollectedDifferently):
        unit = replace(unit, collects_all_files=True)
    elif isinstance(end, WarmStartFailed):
        cold = tuple(replace(case, why_cold=end.why) for case in unit.cases)
        unit = replace(unit, first=replace(unit.first, why_cold=end.why), cases=cold)
    return still_due(unit, standings)


def still_due(unit: Unit, standings: Standings) -> Unit | None:
    cases = tuple(case for case in unit.cases if standings.is_due(case.id))
    if cases or (unit.is_script and standings.is_due(unit.first.id)):
        return replace(unit, cases=cases)
    return None
