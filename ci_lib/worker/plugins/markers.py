"""The `ranks`, `requires` and `trains_like` markers, and our fixtures: a pytest plugin. It imports no torch."""

from __future__ import annotations

import difflib
import functools
import re
from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING, Any

import pytest

from ci_lib.devices.gates import KEYS, parse_gate
from ci_lib.model.errors import UsageError, suggest
from ci_lib.model.ipc.protocol import Test
from ci_lib.model.suite import MAX_RANKS
from ci_lib.training.marks import parse_marker
from ci_lib.worker.plugins import timeouts

if TYPE_CHECKING:
    from ci_lib.kit.timing import Stopwatch
    from ci_lib.worker.world import World

WORLD: pytest.StashKey[World] = pytest.StashKey()
_SIZE: pytest.StashKey[int] = pytest.StashKey()
_ORIGINAL: pytest.StashKey[pytest.Item] = pytest.StashKey()
_KNOWN_SIZES: pytest.StashKey[tuple[int, ...]] = (
    pytest.StashKey()
)  # when the item was made; none if it was named
_TOO_LATE = "Mark the test itself, or add the marker in `pytest_collection_modifyitems`."
_METHOD: pytest.StashKey[str] = pytest.StashKey()
_OUR_LINES = (
    "ranks(*sizes, reuse=None): run on fresh ranks, once per world size",
    "requires(**gates): skip unless the devices and versions match",
    "trains_like(ranks=, device=, baseline=): the training must agree with that reference, step by step",
)


def pytest_configure(config: pytest.Config) -> None:
    for line in _OUR_LINES:
        config.addinivalue_line("markers", line)


@pytest.fixture
def world(request: pytest.FixtureRequest) -> Iterator[World]:
    """Give this rank's number, device and backend, and its groups."""
    if WORLD not in request.node.stash:
        pytest.fail("`world` needs ranks: mark the test with `ranks`, or take `world` as an argument.", False)
    request.node.stash[WORLD]._open(request.node.nodeid)
    yield request.node.stash[WORLD]
    request.node.stash[WORLD]._close()


@pytest.fixture
def stopwatch(request: pytest.FixtureRequest, world: object) -> Stopwatch:
    """Time a block across the ranks, and compare it with its baseline."""
    from ci_lib.kit.timing import Stopwatch

    ours = request.node.stash[WORLD]  # a project may have a `world` of its own
    ours._open(request.node.nodeid)
    return Stopwatch(request.node, ours._notes, ours.device, ours.backend)


def describe(item: pytest.Item) -> Test:
    """Raise UsageError for a malformed marker."""
    marks = list(item.iter_markers())
    try:
        sizes = _sizes(item)
        if not _has_its_size(item, sizes):
            raise UsageError(f"{item.name} cannot run on the world sizes of its `ranks` markers. {_TOO_LATE}")
        ours = (
            mark for mark in marks if mark.name == "requires" and _is_gate(mark, item.config, bool(sizes))
        )
        gates = tuple(parse_gate(mark.kwargs) for mark in ours)
        like = item.get_closest_marker("trains_like")
        likeness = like and parse_marker(item.stash.get(_ORIGINAL, item).nodeid, like.args, like.kwargs)
    except UsageError as error:
        raise UsageError(f"{item.location[0]}:{(item.location[1] or 0) + 1}: {error}") from None
    return Test(
        item.nodeid,
        str(item.path),
        item.stash.get(_SIZE, sizes[0]) if sizes else None,
        gates,
        next((mark.kwargs["reuse"] for mark in _ranks_marks(item) if "reuse" in mark.kwargs), None),
        timeouts.of_whole_test(item, marks, is_marked=bool(sizes)),
        " ".join(sorted({mark.name for mark in marks})),
        likeness,
    )


@pytest.hookimpl(hookwrapper=True)
def pytest_make_collect_report() -> Generator[None, Any, None]:
    """Make one item for each world size. Parametrizing would not do: it does not reach `unittest` classes."""
    report = (yield).get_result()
    report.result[:] = [sized for node in report.result for sized in _per_size(node)]


@pytest.hookimpl(hookwrapper=True)
def pytest_collection_modifyitems(items: list[pytest.Item]) -> Iterator[None]:
    """Make items for the sizes that a project's hook has added."""
    yield
    taken = {item.nodeid for item in items}
    items[:] = [sized for item in items for sized in _with_later_sizes(item, taken)]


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


def _ranks_marks(item: pytest.Item) -> list[pytest.Mark]:
    """Return the marks of the closest node that has any. So a function's replace its module's."""
    found = list(item.iter_markers_with_node("ranks"))
    return [mark for node, mark in found if node is found[0][0]]


def _sizes(item: pytest.Item) -> tuple[int, ...]:
    """Return the world sizes, of which an unmarked test has none.

    Size 0 stands for the suite's `ranks`, where no marker names a size.
    """
    if not (marks := _ranks_marks(item)):
        return (0,) if _uses_our_world(item) else ()
    sizes = tuple(dict.fromkeys(size for mark in marks for size in _sizes_of(mark, item)))
    return tuple(filter(None, sizes)) or sizes


def _sizes_of(mark: pytest.Mark, item: pytest.Item) -> tuple[int, ...]:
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
    return mark.args or (0,)


def _uses_our_world(item: pytest.Item) -> bool:
    info = getattr(item, "_fixtureinfo", None)
    definitions = info.name2fixturedefs.get("world") if info else None
    return bool(definitions) and definitions[-1].func.__module__ == __name__  # type: ignore[index]


def _has_its_size(item: pytest.Item, sizes: tuple[int, ...]) -> bool:
    if _SIZE not in item.stash:
        return len(sizes) < 2
    return item.stash[_SIZE] in (*sizes, *item.stash[_KNOWN_SIZES])


def _valid_sizes(item: pytest.Item) -> tuple[int, ...]:
    try:
        return _sizes(item) if isinstance(item, pytest.Function) else ()
    except UsageError:  # `describe` reports it, with the place
        return ()


def _per_size(node: pytest.Item | pytest.Collector) -> list[pytest.Item | pytest.Collector]:
    if not isinstance(node, pytest.Function) or _SIZE in node.stash:
        return [node]
    sizes = _valid_sizes(node)
    made: list[pytest.Item] = [_sized(node, size, sizes) for size in sizes] if len(sizes) > 1 else [node]
    # pytest looks for the ids on its command line before any hook has added a size.
    for size, name in _named_sizes(tuple(node.config.args)):
        if name == _name_with(node.name, size) and name not in (sized.name for sized in made):
            made.append(_sized(node, size, ()))
    return [*made]


@functools.lru_cache(maxsize=1)
def _named_sizes(arguments: tuple[str, ...]) -> list[tuple[int, str]]:
    found = (re.search(r"::(\w+\[ranks(\d+).*)", argument) for argument in arguments)
    return [(int(match[2]), match[1]) for match in found if match]


def _with_later_sizes(item: pytest.Item, taken: set[str]) -> list[pytest.Item]:
    sizes = _valid_sizes(item)
    if _SIZE not in item.stash:
        kept, later = ([], sizes) if len(sizes) > 1 else ([item], ())
    else:
        known = item.stash[_KNOWN_SIZES]
        kept, later = [item], tuple(size for size in sizes if known and size not in known)
    for copy in (_sized(item.stash.get(_ORIGINAL, item), size, sizes) for size in later):
        if copy.nodeid not in taken:
            taken.add(copy.nodeid)
            for mark in item.own_markers[len(copy.own_markers) :]:
                copy.keywords[mark.name] = mark
            copy.own_markers[:], copy.user_properties[:] = item.own_markers, item.user_properties
            kept.append(copy)
    return kept


def _name_with(name: str, size: int) -> str:
    base, _, parameters = name.partition("[")
    return f"{base}[ranks{size}-{parameters}" if parameters else f"{base}[ranks{size}]"


def _sized(item: Any, size: int, known: tuple[int, ...]) -> pytest.Item:
    copy = type(item).from_parent(
        item.parent,
        name=item.name,
        originalname=item.originalname,
        callspec=getattr(item, "callspec", None),
        fixtureinfo=item._fixtureinfo,
    )
    copy.name = _name_with(item.name, size)
    nodeid = item.nodeid.removesuffix(item.name) + copy.name
    if hasattr(copy, "_id"):  # pytest 9.2 and later
        copy._id = copy._id.parse(nodeid)
    else:
        copy._nodeid = nodeid
    copy.stash[_SIZE], copy.stash[_KNOWN_SIZES], copy.stash[_ORIGINAL] = size, known, item
    if hasattr(copy, "addFailure"):
        copy.stash[_METHOD] = item.name
    return copy  # type: ignore[no-any-return]
