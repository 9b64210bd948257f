"""Compares a whole run with its reference or its baseline, one step at a time."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from ci_lib.model.results.comparisons import Comparison, Gap
from ci_lib.model.text import counted
from ci_lib.training.rules import baselines, differences, origins, wording
from ci_lib.training.rules.differences import Findings, Measure
from ci_lib.training.rules.noise import Expectation, NoiseModel
from ci_lib.training.rules.records import FLOAT32, GRADIENT, Incomparable, Step
from ci_lib.training.rules.tensors import Tensors, assemble

_MOST_GAPS, _LARGEST = 100, 1e9
_NO_STEP = (
    "made no optimizer step, so there is nothing to compare. ci-lib sees each torch.optim.Optimizer in the "
    "test's own ranks, and in those of `kit.launch`."
)


class Run(Protocol):
    @property
    def counts(self) -> Mapping[int, int]:
        """Return how many steps each rank has made, in the last launch."""

    def __len__(self) -> int: ...

    def versions(self, number: int) -> Iterator[Step]: ...

    def latest(self, number: int) -> Step: ...


@dataclass(frozen=True)
class Reference:
    plain: Run
    again: Run
    perturbed: Sequence[Run]


@dataclass(frozen=True)
class Result:
    comparison: Comparison
    message: str = ""  # the headline, unless the runs agree
    detail: str = ""
    first: Measure | None = None  # if a tensor is the first thing that differs
    ranks: tuple[int, ...] = ()
    origin: str = ""
    kind: str = ""  # of what differs first: a gradient, a parameter or a setting
    warning: str = ""
    steps: int = 0  # that were compared


def expectations(reference: Reference) -> Iterator[Expectation]:
    """Raise Incomparable at the first step that cannot serve."""
    plain, model, is_same = reference.plain, NoiseModel(), True
    if not len(plain):
        raise Incomparable(f"the reference {_NO_STEP}")
    if len(reference.again) != len(plain):
        counts = f"{counted(len(plain), 'step')}, and then {len(reference.again)}"
        raise Incomparable(f"the reference is not repeatable: it made {counts}")
    for number in range(1, len(plain) + 1):
        if any(len(run) < number for run in reference.perturbed):
            raise Incomparable(
                f"with rounding-sized changes the reference did not reach step {number}, so its noise is not "
                "known. Let the test make all its steps before it asserts exact values."
            )
        step = plain.latest(number)
        expected = model.expect(step, [run.latest(number) for run in reference.perturbed])
        if is_same:
            again = assemble(reference.again.latest(number))
            is_same, measure = differences.unrepeated(expected.tensors, again, _precision(expected))
            if measure:
                raise Incomparable(
                    f"the reference is not repeatable: at step {number}, {wording.subject(measure)} differs by "
                    f"{wording.figure(measure.difference)} between two runs of it. Give every generator a seed."
                )
        yield expected


def _precision(expected: Expectation) -> float:
    of_gradients = (whole.precision for whole in expected.tensors[GRADIENT].values())
    return max([FLOAT32, *of_gradients, *(one.precision for one in expected.profile.values())])


def against_reference(run: Run, reference: Reference, name: str) -> Result:
    """`name` says what the reference is, as in "the run on 1 rank"."""

    def compare(_: int, step: Step, tensors: Tensors, expected: Expectation) -> Findings:
        return differences.compare(step, tensors, expected)

    return _compare(run, expectations(reference), len(reference.plain), compare, name)


def against_baseline(run: Run, steps: Sequence[Expectation]) -> Result:
    return _compare(run, steps, len(steps), functools.partial(baselines.compare, len(steps)), "its baseline")


def _compare(
    run: Run,
    steps: Iterable[Expectation],
    count: int,
    compare: Callable[[int, Step, Tensors, Expectation], Findings],
    name: str,
) -> Result:
    """The steps after the first difference only show how fast the runs part."""
    if not any(run.counts.values()):
        return Result(Comparison(name), f"the test {_NO_STEP}")
    gaps: list[Gap] = []
    blind: list[int] = []
    first: tuple[int, Step, Findings, Expectation] | None = None
    try:
        for number, expected in zip(range(1, len(run) + 1), steps):
            for step in run.versions(number):
                findings = compare(number, step, assemble(step), expected)
                first = first or ((number, step, findings, expected) if findings.first else None)
            gaps += _gap(number, findings)
            blind += [number] if expected.shows_nothing else []
    except Incomparable as error:
        if not first:
            return Result(Comparison(name, _thinned(gaps, 0)), f"cannot compare with {name}: {error}")
    if first:
        return _parted(*first, name, gaps)
    if uneven := _uneven(run, count, name):
        number = min(len(run), count) + 1
        return Result(Comparison(name, _thinned(gaps, 0), number), f"step {number}: {uneven}")
    comparison, why = Comparison(name, _thinned(gaps, 0)), "are zero, not finite, or mostly noise"
    if len(blind) == count:
        return Result(comparison, f"cannot compare with {name}: in every step its gradients {why}")
    warning = (
        f"{counted(len(blind), 'step')} of {count}, from step {blind[0]} on, show little" if blind else ""
    )
    return Result(comparison, warning=warning and f"{warning}: the gradients of {name} {why}", steps=count)


def _uneven(run: Run, count: int, name: str) -> str:
    fewest, most = (choose(run.counts, key=run.counts.__getitem__) for choose in (min, max))
    if run.counts[fewest] < run.counts[most]:
        return f"rank {fewest} made {counted(run.counts[fewest], 'step')}, and rank {most} made {run.counts[most]}"
    return f"the test made {counted(len(run), 'step')}, and {name} has {count}" if len(run) != count else ""


def _parted(
    number: int, step: Step, findings: Findings, expected: Expectation, name: str, gaps: list[Gap]
) -> Result:
    first = findings.first
    assert first
    measure = first if isinstance(first, Measure) else None
    origin = ""
    if measure and measure.kind == GRADIENT:
        origin = origins.explain(
            origins.profile(step), expected.profile, expected.profile_tolerances, findings.rename
        )
    place = step[first.ranks[0] if first.ranks else min(step)].place
    tensor = first.name if isinstance(first, Measure) else first.names[0]
    return Result(
        Comparison(name, _thinned(gaps, number), number, tensor),
        wording.headline(number, first, name, len(step)),
        wording.details(number, findings, name, origin, place),
        measure,
        first.ranks,
        origin,
        "setting" if not measure else "gradient" if measure.kind == GRADIENT else "parameter",
    )


def _gap(number: int, findings: Findings) -> list[Gap]:
    worst = max(findings.measures, key=lambda measure: min(measure.excess, _LARGEST), default=None)
    figures = (worst.difference, worst.tolerance) if worst else ()
    return [Gap(number, *(float(f"{min(figure, _LARGEST):.2g}") for figure in figures))] if worst else []


def _thinned(gaps: Sequence[Gap], first: int) -> tuple[Gap, ...]:
    every = -(-len(gaps) // _MOST_GAPS)
    return tuple(gap for at, gap in enumerate(gaps) if at % every == 0 or gap.step in (first - 1, first))
