import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ci_lib.model.results.timings import Timing
from ci_lib.model.suite import Cell
from ci_lib.reports.grids import lay_out
from ci_lib.reports.nightly.blame import blame, matches
from ci_lib.reports.nightly.history import Sample
from ci_lib.reports.nightly.onsets import Onset, describe_onsets
from ci_lib.reports.nightly.signatures import signature
from ci_lib.reports.nightly.timings import trend_of

AXES = {"device": ["A2", "A3"], "cann": ["8.3.RC1", "8.5.0", "9.0.0", "10.0.0"], "torch": ["2.9.0", "2.10.0"]}
CELLS = [Cell("-".join(values), dict(zip(AXES, values))) for values in itertools.product(*AXES.values())]


def described(fails, unknown=lambda name: False, cells=CELLS):
    known = [cell for cell in cells if not unknown(cell.id)]
    failing = [cell for cell in known if fails(cell.id)]
    return str(blame(failing, [c for c in known if c not in failing], [c for c in cells if c not in known]))


@pytest.mark.parametrize(
    ("fails", "sentence"),
    [
        (lambda c: "-9.0.0" in c, "fails in all 4 cells with cann 9.0.0, passes in the other 12"),
        (lambda c: "-8." not in c, "fails in all 8 cells with cann 9.0.0 or 10.0.0, passes in the other 8"),
        (lambda c: "A3-9" in c, "fails in both cells with device A3 and cann 9.0.0, passes in the other 14"),
        (lambda c: c == "A2-8.5.0-2.9.0", "fails only in A2-8.5.0-2.9.0, passes in the other 15"),
        (
            lambda c: c in ("A2-8.5.0-2.9.0", "A3-9.0.0-2.10.0"),
            "fails in 2 cells, passes in the other 14, along no one axis",
        ),
        (lambda c: True, "fails in all 16 cells"),
    ],
)
def test_the_axis_is_named_only_where_there_is_one(fails, sentence):
    assert described(fails) == sentence


def test_a_cell_without_a_result_is_no_evidence():
    assert described(lambda c: "-9.0.0" in c, unknown=lambda c: c == "A2-9.0.0-2.9.0") == (
        "fails in 3 cells with cann 9.0.0, passes in 12 others; no evidence from 1 other cell"
    )
    assert described(lambda c: True, unknown=lambda c: "A2" in c) == (
        "fails in 8 cells, passes in none; no evidence from 8 other cells"
    )


def test_axes_that_change_together_are_not_told_apart():
    cells = [cell for cell in CELLS if cell.id.endswith(("8.5.0-2.9.0", "9.0.0-2.10.0"))]
    assert described(lambda c: "-9.0.0" in c, cells=cells).endswith(
        "with cann 9.0.0, passes in the other 2; these cells do not rule out torch"
    )


@given(st.lists(st.sampled_from("FFPPPS"), min_size=16, max_size=16).filter(lambda fates: "F" in fates))
def test_what_is_claimed_is_true_of_the_cells(fates):
    failing, passing, unknown = ([c for c, fate in zip(CELLS, fates) if fate == kind] for kind in "FPS")
    found = blame(failing, passing, unknown)
    assert all(matches(cell, found.axes) for cell in failing)
    assert not found.axes or not any(matches(cell, found.axes) for cell in passing)
    if " all " in found.text or " both " in found.text:
        assert [cell for cell in CELLS if matches(cell, found.axes)] == failing


@given(st.lists(st.dictionaries(st.sampled_from(["torch", "a", "b"]), st.sampled_from(["2.9", "x", ""]))))
def test_every_cell_has_one_place_in_the_grid(points):
    grid = lay_out([Cell(str(number), axes) for number, axes in enumerate(points)])
    placed = [index for row in grid.rows.values() for index in row if index is not None]
    assert sorted(placed) == list(range(len(points)))


def test_the_grid_orders_versions_and_drops_an_axis_that_follows():
    cells = [Cell(c.id, {**c.axes, "torch_npu": c.id[3:], "python": "3.11"}) for c in reversed(CELLS)]
    grid = lay_out(cells)
    assert (grid.row_axes, grid.columns, grid.common) == (
        ("device", "torch"),
        tuple(AXES["cann"]),
        {"python": "3.11"},
    )


@pytest.mark.parametrize(
    ("first", "second", "is_same"),
    [
        ("OSError: port 29500 at 0x7f01", "OSError: port 29512 at 0x7fa8", True),
        ("OSError: no /tmp/ci-lib-ab/x", "OSError: no /tmp/ci-lib-cd/x", True),
        ("RuntimeError: error code is 507015", "RuntimeError: error code is 507035", False),
        ("RuntimeError: EI0002", "RuntimeError: EI0006", False),
        ("timed out after 5 s in step (a.py:7)", "timed out after 9 s in step (a.py:7)", True),
        ("timed out after 5 s in step (a.py:7)", "timed out after 5 s in step (a.py:8)", False),
        ("timed out after 5 s in step (a.py:7)", "timed out after 5 s in step (tests/2d/a.py:7)", True),
        ("deadlock in recv (a.py:7)", "deadlock in recv (lib/a.py:7, from lib/b.py:3, from c.py:9)", True),
        ("assert 1 == 2", "assert 1 == 2", False),
        (*["ci_lib.kit.RankFailed: rank 1: AssertionError: assert 1 == 2"] * 2, False),
    ],
)
def test_one_cause_in_two_tests(first, second, is_same):
    assert (signature("t.py::a", first) == signature("t.py::b", second)) == is_same
    assert signature("t.py::a[1]", first) == signature("t.py::a[2]", first)


def trend(series, baseline):
    samples = [Sample(str(run), run, f"c{run}", seconds) for run, seconds in enumerate(series)]
    return trend_of("", Timing("test", "name", series[-1], baseline), samples)


@pytest.mark.parametrize(
    ("series", "baseline", "change", "first_run"),
    [
        ([1, 1, 1, 1.9], None, "+90% earlier runs", "3"),
        ([1, 1, 1, 1.9, 2, 1.9], 1, "+90% earlier runs", "3"),
        ([1, 1, 1, 1.9], 3, "+90% earlier runs", "3"),  # a generous baseline hides nothing
        ([1, 1, 1, 1.15, 1.15], 1, "+15% its baseline", "3"),
        ([1] * 5 + [1.5] * 15 + [3], 1, "+100% earlier runs", "20"),  # the later and larger of two steps
        ([1] * 30 + [2] * 25, 1, "+100% its baseline", "30"),
        ([1] * 30 + [2] * 25, None, "", None),  # that is the usual time by now
        ([1, 5, 1, 1, 2], None, "", None),  # it may be one more outlier
        ([1, 5, 1, 1, 2, 2, 2], None, "+100% earlier runs", "4"),
        ([1, 1, 1, 2, 1], 1, "", None),
        ([1, 1, 2], None, "", None),
        ([2, 2, 2, 1], None, "-50% earlier runs", "3"),
        ([2, 2, 2, 1.2], 1, "+20% its baseline", "0"),  # it is better, but still too slow
        ([1, 0.85], 1, "-15% its baseline", "1"),
        ([0, 0, 0, 1], None, "", None),
        ([1, 1, 1, 0], 1, "", None),
    ],
)
def test_when_a_timing_has_changed(series, baseline, change, first_run):
    found = trend(series, baseline)
    assert (f"{found.change} {found.reference}" if found.reference else "") == change
    assert (found.onset.run if found.onset else None) == first_run


@given(st.lists(st.floats(0.96, 1.04), min_size=4, max_size=40), st.data())
def test_small_noise_is_no_change_and_a_step_in_it_is_found_at_its_run(noise, data):
    assert trend(noise, 1).state == "unchanged"
    start = data.draw(st.integers(max(3, len(noise) - 20), len(noise) - 1))
    found = trend([seconds * (1.5 if run >= start else 1) for run, seconds in enumerate(noise)], None)
    assert (found.state, found.onset.run) == ("slower", str(start))


def onset(day, runs=1, is_exact=True):
    return Onset(str(day), day * 86400, f"c{day}", runs, is_exact)


@pytest.mark.parametrize(
    ("onsets", "sentence"),
    [
        ([None], ""),
        ([onset(1, 3), onset(1, 2)], "failing since 1970-01-02, commit c1 (up to 3 runs)"),
        (
            [onset(1, is_exact=False), None],
            "failing in 1 cell since 1970-01-02, commit c1 or earlier (1 run)",
        ),
        (
            [onset(4), onset(3), onset(2), onset(1, 4)],
            "failing in 1 cell since 1970-01-02, commit c1 (4 runs); in 2 cells since later runs; "
            "in 1 cell since 1970-01-05, commit c4 (1 run)",
        ),
    ],
)
def test_each_cell_keeps_its_own_onset(onsets, sentence):
    assert describe_onsets("failing", onsets) == sentence
