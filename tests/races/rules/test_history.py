"""Byte ranges and the history of accesses, against plain sets."""

import itertools
from collections import defaultdict

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ci_lib.races.rules import spans, wording
from ci_lib.races.rules.history import HOST, MOST_KEPT, Access, History, Kind, Use, conflicts

DIMENSIONS = st.lists(st.tuples(st.integers(1, 5), st.integers(0, 13)), max_size=3)
LAYOUTS = st.tuples(st.integers(0, 40), st.sampled_from([1, 2, 4]), DIMENSIONS)


def span_of(start, item_size, dimensions):
    return spans.strided(
        start, item_size, [count for count, _ in dimensions], [step for _, step in dimensions]
    )


def bytes_of(start, item_size, dimensions):
    offsets = itertools.product(*([index * step for index in range(count)] for count, step in dimensions))
    return {start + sum(offset) * item_size + byte for offset in offsets for byte in range(item_size)}


@settings(max_examples=400)
@given(LAYOUTS, LAYOUTS)
def test_views_overlap_exactly_if_they_share_a_byte(one, other):
    assert spans.overlap(span_of(*one), span_of(*other)) == bool(bytes_of(*one) & bytes_of(*other))


def test_the_columns_of_a_huge_table_are_apart():
    one, other = (spans.strided(start, 4, [10**9, 4], [8, 1]) for start in (0, 16))
    assert not spans.overlap(one, other)
    assert spans.overlap(one, spans.dense(32 * (10**9 - 1) + 15, 1))


def access(stream, time, start=0, is_write=True, kind=Kind.OPERATOR, storage=None):
    return Access(spans.dense(start, 4), is_write, Use(kind, "add_", ("a.py", time), stream, time), storage)


@pytest.mark.parametrize(
    ("earlier", "later", "known", "races"),
    [
        (access(1, 5), access(2, 1), 4, True),
        (access(1, 5), access(2, 1), 5, False),
        (access(1, 5), access(1, 5), 0, False),
        (access(1, 5), access(2, 1, start=4), 0, False),
        (access(1, 5), access(HOST, 0, start=3, is_write=False), 0, True),
        (access(1, 5, is_write=False), access(2, 1), 0, True),
        (access(1, 5, is_write=False), access(2, 1, is_write=False), 0, False),
        (access(HOST, 5), access(2, 1), 0, False),
        (access(1, 5), access(2, 1)._replace(is_partial=True), 0, True),
        (access(1, 5), access(2, 1, start=1)._replace(is_partial=True), 0, False),
        (access(1, 5)._replace(is_partial=True), access(2, 1)._replace(is_partial=True), 0, False),
    ],
)
def test_what_races(earlier, later, known, races):
    history = History()
    history.add(earlier)
    assert (
        conflicts(later, history.unordered(later.use.stream, defaultdict(int, {1: known})))
        == [earlier] * races
    )


def test_a_repeated_access_hides_none_that_came_between():
    history, steps = History(), [access(1, 1), access(1, 2, start=8), access(1, 3)]
    for step in steps:
        history.add(step)
    assert history.unordered(2, {1: 0}) == [steps[2], steps[1]]
    assert history.unordered(2, {1: 2}) == [steps[2]]


def test_the_history_is_bounded():
    history = History()
    for time in range(1, 2 * MOST_KEPT):
        history.add(access(1, time, start=4 * time))
    assert [kept.use.time for kept in history.unordered(HOST, {1: 0})][-1] == MOST_KEPT


@pytest.mark.parametrize(
    ("earlier", "later", "remedy"),
    [
        (access(1, 1, kind=Kind.CALL), access(2, 2), "Call wait()"),
        (access(1, 1, storage=lambda: None), access(2, 2), "record_stream()"),
        (access(1, 1, kind=Kind.COPY), access(HOST, 2), "synchronize()"),
        (access(1, 1, storage=object), access(2, 2, storage=object), "wait_stream()"),
    ],
)
def test_a_race_names_both_lines_and_a_remedy(earlier, later, remedy):
    assert "(a.py:2) writes" in wording.headline(earlier, later)
    assert "(a.py:1) may still be writing" in wording.headline(earlier, later)
    assert remedy in wording.remedy(earlier, later)
