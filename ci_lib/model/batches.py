"""From collected tests to the batches that gangs run: overrides, gates, grouping and shards."""

from __future__ import annotations

import fnmatch
import heapq
import math
import re
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum

from ci_lib.model.gates import Gate
from ci_lib.model.ipc.protocol import Collection, Test
from ci_lib.model.nodes import per_node
from ci_lib.model.suite import Override, Shard, Suite
from ci_lib.model.training import Likeness


class Style(Enum):
    FRESH = "fresh"  # a marked test on ranks of its own
    REUSED = "reused"  # marked tests that keep their ranks and their group
    FILE = "file"  # unmarked tests, in one process
    TORCHRUN = "torchrun"  # unmarked tests, on every rank
    SCRIPT = "script"  # a file that starts its tests itself
    COMMAND = "command"

    @property
    def is_marked(self) -> bool:
        return self in (Style.FRESH, Style.REUSED)


@dataclass(frozen=True)
class Case:
    """A test, with all that its markers, its suite and the overrides say about it."""

    id: str
    file: str
    style: Style
    processes: int
    devices: int | None  # on each of its nodes. None: all usable ones
    gates: tuple[Gate, ...]
    timeout: float
    retries: int
    alone: bool = False
    disabled: str | None = None
    expect_deaths: bool = False
    ignore_collectives: bool = False
    ignore_races: bool = False
    env: tuple[tuple[str, str], ...] = ()  # besides the suite's
    xfail: str | None = None
    inputs: tuple[str, ...] = ()  # besides the suite's
    why_cold: str = ""
    nodes: int = 1
    likeness: Likeness | None = None  # if its training is compared


Batch = tuple[Case, ...]


def matches(override: Override, test: str) -> bool:
    """Brackets are text, as in test ids. A pattern also covers a test's parameters and a file's tests."""
    pattern = override.pattern.replace("[", "[[]")
    return any(fnmatch.fnmatchcase(test, pattern + rest) for rest in ("", "[[]*", "::*"))


def is_within(test: str, name: str) -> bool:
    """Say whether `name` is the test's own id, or that of its function, class, file or folder."""
    return test == name or test.startswith((f"{name}[", f"{name}::", f"{name}/"))


def containers(name: str) -> list[str]:
    """Return the name itself, and those of the function, class, file and folders that hold it. "." holds all."""
    return [name, *(name[: found.start()] for found in re.finditer(r"::|/|\[", name)), "."]


def resolve_case(test: Test, suite: Suite, xdist_workers: int = 0) -> Case:
    ranks = suite.world_size
    if suite.commands:
        style, processes = Style.COMMAND, suite.ranks or suite.nodes
    elif suite.launch == "script":
        style, processes = Style.SCRIPT, 1
    elif test.ranks is not None:
        reuse = suite.reuse if test.reuse is None else test.reuse
        style, processes = Style.REUSED if reuse else Style.FRESH, test.ranks or ranks
    elif suite.launch == "torchrun" or xdist_workers:
        style, processes = Style.TORCHRUN, xdist_workers or ranks
    else:
        style, processes = Style.FILE, 1
    devices = suite.ranks if style in (Style.FILE, Style.SCRIPT, Style.COMMAND) else processes
    if devices and style in (Style.FILE, Style.SCRIPT):  # one process, on the first node
        devices = per_node(devices, suite.nodes)
    timeout = suite.timeout if test.timeout is None else test.timeout or math.inf
    case = Case(
        test.id,
        test.file,
        style,
        processes,
        devices,
        test.gates,
        timeout,
        suite.retries,
        likeness=test.likeness,
    )
    for override in suite.overrides:
        if matches(override, test.id):
            case = _overridden(case, override)
    if case.devices is not None:
        case = replace(case, devices=max(case.devices, processes, *(gate.devices for gate in case.gates)))
    return _spread(case, min(processes, suite.nodes)) if suite.nodes > 1 else case


def _spread(case: Case, nodes: int) -> Case:
    """Spread a case over nodes. It runs alone, since its ranks must find each other's ports and temporary files."""
    gates = tuple(gate.on_each_of(nodes) for gate in case.gates)
    devices = case.devices and per_node(case.devices, nodes)
    return replace(case, nodes=nodes, devices=devices, gates=gates, alone=True)


def _overridden(case: Case, override: Override) -> Case:
    return replace(
        case,
        gates=(*case.gates, override.requires),
        devices=override.devices or case.devices,
        timeout=override.timeout or case.timeout,
        retries=case.retries if override.retries is None else override.retries,
        alone=case.alone or override.alone,
        disabled=case.disabled if override.disabled is None else override.disabled,
        expect_deaths=case.expect_deaths or override.expect_deaths,
        ignore_collectives=case.ignore_collectives or override.ignore_collectives,
        ignore_races=case.ignore_races or override.ignore_races,
        env=tuple({**dict(case.env), **override.env}.items()),
        xfail=case.xfail if override.xfail is None else override.xfail,
        inputs=(*case.inputs, *override.inputs),
    )


def local_name(name: str, whole: Collection, local: Collection) -> str | None:
    """Return what another process calls the test. Ids that hold a time or an address differ, so order decides."""
    if name in local.by_id:
        return name
    function = name.partition("[")[0] + "["
    there, here = (
        [test.id for test in own.tests if test.id.startswith(function) and test.id not in other.by_id]
        for own, other in ((whole, local), (local, whole))
    )
    return dict(zip(there, here)).get(name) if len(there) == len(here) else None


def extra_tests(whole: Collection, local: Collection) -> list[Test]:
    """Return the tests of `local` that stand for no test of `whole`."""
    if local.by_id.keys() <= whole.by_id.keys():
        return []
    files, left_out = {test.file for test in local.tests}, set(whole.left_out)
    known = {local_name(test.id, whole, local) for test in whole.tests if test.file in files}
    new = (test for test in local.tests if test.id not in whole.by_id and test.id not in known)
    return [test for test in new if left_out.isdisjoint(containers(test.id))]


def has_same_tests(names: Iterable[str], whole: Collection, local: Collection) -> bool:
    """Say whether a session over some of the files has these tests, with the marks that they have among all."""
    for name in (name for name in names if name in whole.by_id):
        theirs = local.by_id.get(local_name(name, whole, local) or "")
        if theirs is None or theirs.marks != whole.by_id[name].marks:
            return False
    return True


def group(cases: Iterable[Case], span_files: bool) -> list[Batch]:
    """Group the cases that can share their processes, in the order of collection."""
    batches: dict[object, list[Case]] = {}
    for case in cases:
        own = case.id if case.likeness or case.style in (Style.FRESH, Style.SCRIPT, Style.COMMAND) else ""
        file = "" if span_files else case.file
        surroundings = (
            case.style,
            case.processes,
            case.devices,
            case.alone,
            case.ignore_collectives,
            case.ignore_races,
            case.env,
        )
        batches.setdefault((own, file, surroundings), []).append(case)
    return [tuple(batch) for batch in batches.values()]


class Estimates:
    """Seconds that tests should take. One with no record counts as a typical one."""

    def __init__(self, durations: Mapping[str, float]) -> None:
        self._durations = durations
        self._typical = statistics.median(durations.values()) if durations else 0.0

    def of(self, tests: Iterable[str]) -> float:
        return sum(max(self._durations.get(test, self._typical), 0.001) for test in tests)


def by_file(durations: Mapping[str, float]) -> dict[str, float]:
    totals: dict[str, float] = {}
    for test, seconds in durations.items():
        file = test.partition("::")[0]
        totals[file] = totals.get(file, 0.0) + seconds
    return totals


def share_of(shard: Shard, units: Sequence[Sequence[str]], estimates: Estimates) -> set[str]:
    """Return one shard's tests. They depend on nothing but the arguments, so shards agree without talking."""
    loads = [(0.0, index) for index in range(1, shard.count + 1)]
    mine: set[str] = set()
    for unit in sorted(map(sorted, units), key=lambda unit: (-estimates.of(unit), unit)):
        load, index = loads[0]
        heapq.heapreplace(loads, (load + estimates.of(unit), index))
        if index == shard.index:
            mine.update(unit)
    return mine
