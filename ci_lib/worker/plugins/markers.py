"""The `ranks` and `requires` markers, and our fixtures: a pytest plugin. It imports no torch."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING, Any

import pytest

from ci_lib.model.errors import UsageError, suggest
from ci_lib.model.gates import parse_gate
from ci_lib.model.protocol import Test
from ci_lib.model.suite import MAX_RANKS

if TYPE_CHECKING:
    from ci_lib.kit.timing import Stopwatch
    from ci_lib.worker.world import World

WORLD: pytest.StashKey[World] = pytest.StashKey()
_SIZE: pytest.StashKey[int] = pytest.StashKey()
_METHOD: pytest.StashKey[str] = pytest.StashKey()


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "ranks(*sizes, reuse=None): run on fresh ranks, once per world size")
    config.addinivalue_line("markers", "requires(**gates): skip unless the devices and versions match")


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
    try:
        gates = tuple(parse_gate(_keywords(mark)) for mark in item.iter_markers("requires") if _is_ours(mark))
        sizes = _sizes(item)
    except UsageError as error:
        raise UsageError(f"{item.location[0]}:{(item.location[1] or 0) + 1}: {error}") from None
    mark, limit = item.get_closest_marker("ranks"), item.get_closest_marker("timeout")
    seconds = limit.args[0] if limit and limit.args else None
    return Test(
        item.nodeid,
        str(item.path),
        item.stash.get(_SIZE, sizes[0]) if sizes else None,
        gates,
        mark.kwargs.get("reuse") if mark else None,
        float(seconds) if isinstance(seconds, (int, float)) else None,  # pytest-timeout's marker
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


def _is_ours(mark: pytest.Mark) -> bool:
    """Some projects have a `requires` marker of their own, which lists things by position."""
    return bool(mark.kwargs)


def _keywords(mark: pytest.Mark) -> dict[str, object]:
    if mark.args:
        raise UsageError('`requires` takes keywords only, such as requires(device="Ascend910B").')
    return dict(mark.kwargs)


def _sizes(item: pytest.Item) -> tuple[int, ...]:
    """Empty for an unmarked test. Size 0 stands for the suite's `ranks`."""
    mark = item.get_closest_marker("ranks")
    if mark is None:
        return (0,) if _uses_our_world(item) else ()
    for keyword in mark.kwargs.keys() - {"reuse"}:
        raise UsageError(f"`ranks` has no option {keyword!r}. {suggest(keyword, ['reuse'])}")
    for size in mark.args:
        if type(size) is not int or not 1 <= size <= MAX_RANKS:
            raise UsageError(
                f"`ranks` takes world sizes from 1 to {MAX_RANKS}, as in ranks(2, 4), not {size!r}."
            )
    return tuple(dict.fromkeys(mark.args)) or (0,)


def _uses_our_world(item: pytest.Item) -> bool:
    info = getattr(item, "_fixtureinfo", None)
    definitions = info.name2fixturedefs.get("world") if info else None
    return bool(definitions) and definitions[-1].func.__module__ == __name__  # type: ignore[index]


def _per_size(node: pytest.Item | pytest.Collector) -> list[pytest.Item | pytest.Collector]:
    try:
        sizes = _sizes(node) if isinstance(node, pytest.Function) and _SIZE not in node.stash else ()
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
