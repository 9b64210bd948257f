"""The `ranks` and `requires` markers, and our fixtures: a pytest plugin. It imports no torch."""

from __future__ import annotations

import difflib
import re
from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING, Any

import pytest

from ci_lib.devices.gates import KEYS, parse_gate
from ci_lib.model.errors import UsageError, suggest
from ci_lib.model.ipc.protocol import Test
from ci_lib.model.suite import MAX_RANKS
from ci_lib.worker.plugins import timeouts

if TYPE_CHECKING:
    from ci_lib.kit.timing import Stopwatch
    from ci_lib.worker.world import World

WORLD: pytest.StashKey[World] = pytest.StashKey()
_SIZE: pytest.StashKey[int] = pytest.StashKey()
_METHOD: pytest.StashKey[str] = pytest.StashKey()
_OUR_LINES = (
    "ranks(*sizes, reuse=None): run on fresh ranks, once per world size",
    "requires(**gates): skip unless the devices and versions match",
)


def pytest_configure(config: pytest.Config) -> None:
    for line in _OUR_LINES:
        config.addinivalue_line("markers", line)


@pytest.fixture
def world(request: pytest.FixtureRequest) -> Iterator[World]:
    """This rank's number, device and backend, and its groups."""
    if WORLD not in request.node.stash:
        pytest.fail("`world` needs ranks: mark the test with `ranks`, or take `world` as an argument.", False)
    request.node.stash[WORLD]._open(request.node.nodeid)
    yield request.node.stash[WORLD]
    request.node.stash[WORLD]._close()


@pytest.fixture
def stopwatch(request: pytest.FixtureRequest, world: object) -> Stopwatch:
    """Times a block across the ranks, and compares it with its baseline."""
    from ci_lib.kit.timing import Stopwatch

    ours = request.node.stash[WORLD]  # a project may have a `world` of its own
    ours._open(request.node.nodeid)
    return Stopwatch(request.node, ours._notes, ours.device, ours.backend)


def describe(item: pytest.Item) -> Test:
    """Raises UsageError for a malformed marker."""
    marks = list(item.iter_markers())
    mark = next((mark for mark in marks if mark.name == "ranks"), None)
    try:
        sizes = _sizes(item, mark)
        ours = (one for one in marks if one.name == "requires" and _is_gate(one, item.config, bool(sizes)))
        gates = tuple(parse_gate(one.kwargs) for one in ours)
    except UsageError as error:
        raise UsageError(f"{item.location[0]}:{(item.location[1] or 0) + 1}: {error}") from None
    return Test(
        item.nodeid,
        str(item.path),
        item.stash.get(_SIZE, sizes[0]) if sizes else None,
        gates,
        mark.kwargs.get("reuse") if mark else None,
        timeouts.of_whole_test(item, marks, is_marked=bool(sizes)),
        " ".join(sorted({one.name for one in marks})),
    )


@pytest.hookimpl(hookwrapper=True)
def pytest_make_collect_report() -> Generator[None, Any, None]:
    """One item per world size. Parametrizing would not do: it does not reach `unittest` classes."""
    report = (yield).get_result()
    report.result[:] = [sized for node in report.result for sized in _per_size(node)]


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_protocol(item: pytest.Item) -> Iterator[None]:
    """pytest finds a `unittest` method by the item's name."""
    name, item.name = item.name, item.stash.get(_METHOD, item.name)
    yield
    item.name = name


def _is_declared_by_project(name: str, config: pytest.Config) -> bool:
    """A project that declares our marker, so as to run without us too, says so by naming ci-lib."""
    lines = (line for line in config.getini("markers") if re.match(rf"\s*{name}\b", line))
    return any(line not in _OUR_LINES and not re.search(r"(?i)ci[-_]lib", line) for line in lines)


def _is_gate(mark: pytest.Mark, config: pytest.Config, has_ranks: bool) -> bool:
    """Some projects have a `requires` marker of their own."""
    keys = mark.kwargs.keys()
    if mark.args or not any(difflib.get_close_matches(key, KEYS, cutoff=0.85) for key in keys):
        return False
    is_about_ascend = any(key.startswith(("cann", "torch_npu", "torchair")) for key in keys)
    is_about_ascend = is_about_ascend or "ascend" in str(mark.kwargs.get("device")).lower()
    return not _is_declared_by_project("requires", config) or (
        keys <= set(KEYS) and (has_ranks or is_about_ascend)
    )


def _sizes(item: pytest.Item, mark: pytest.Mark | None) -> tuple[int, ...]:
    """Empty for an unmarked test. Size 0 stands for the suite's `ranks`."""
    if mark is None:
        return (0,) if _uses_our_world(item) else ()
    keywords = sorted(mark.kwargs.keys() - {"reuse"})
    wrong = [size for size in mark.args if type(size) is not int or not 1 <= size <= MAX_RANKS]
    if (keywords or wrong) and _is_declared_by_project("ranks", item.config):
        return ()
    if keywords:
        raise UsageError(f"`ranks` has no option {keywords[0]!r}. {suggest(keywords[0], ['reuse'])}")
    if wrong:
        raise UsageError(
            f"`ranks` takes world sizes from 1 to {MAX_RANKS}, as in ranks(2, 4), not {wrong[0]!r}."
        )
    return tuple(dict.fromkeys(mark.args)) or (0,)


def _uses_our_world(item: pytest.Item) -> bool:
    info = getattr(item, "_fixtureinfo", None)
    definitions = info.name2fixturedefs.get("world") if info else None
    return bool(definitions) and definitions[-1].func.__module__ == __name__  # type: ignore[index]


def _per_size(node: pytest.Item | pytest.Collector) -> list[pytest.Item | pytest.Collector]:
    if not isinstance(node, pytest.Function) or _SIZE in node.stash:
        return [node]
    try:
        sizes = _sizes(node, node.get_closest_marker("ranks"))
    except UsageError:  # `describe` reports it, with the place
        sizes = ()
    return [_sized(node, size) for size in sizes] if len(sizes) > 1 else [node]


def _sized(item: Any, size: int) -> pytest.Item:
    copy = type(item).from_parent(
        item.parent,
        name=item.name,
        originalname=item.originalname,
        callspec=getattr(item, "callspec", None),
        fixtureinfo=item._fixtureinfo,
    )
    base, _, parameters = item.name.partition("[")
    copy.name = f"{base}[ranks{size}-{parameters}" if parameters else f"{base}[ranks{size}]"
    nodeid = item.nodeid.removesuffix(item.name) + copy.name
    if hasattr(copy, "_id"):  # pytest 9.2 and later
        copy._id = copy._id.parse(nodeid)
    else:
        copy._nodeid = nodeid
    copy.stash[_SIZE] = size
    if hasattr(copy, "addFailure"):
        copy.stash[_METHOD] = item.name
    return copy  # type: ignore[no-any-return]
