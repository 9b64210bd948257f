"""The charts of training runs that were compared."""

import json

from hypothesis import given
from hypothesis import strategies as st

from ci_lib.cli import main
from ci_lib.model.results.comparisons import Comparison, Gap, as_property
from ci_lib.reports.nightly import training
from tests.reports.nights import failed, passed, write_job

FIGURES = st.floats(min_value=0, allow_infinity=False)
STEPS = st.integers(1, 10**6)


@given(st.lists(st.builds(Gap, STEPS, FIGURES, FIGURES), min_size=1, max_size=5), st.none() | STEPS)
def test_all_that_is_drawn_lies_within_the_plot(gaps, step):
    chart = training.chart_of(Comparison("1 rank", tuple(gaps), step))
    xs, ys = zip(*chart.difference, *chart.noise)
    xs += (*(x for x, _ in chart.steps), chart.parting or training.LEFT)
    ys += tuple(y for y, _ in chart.levels)
    assert training.LEFT <= min(xs) <= max(xs) <= training.RIGHT
    assert training.TOP <= min(ys) <= max(ys) <= training.BOTTOM
    assert 1 <= len(chart.steps) <= 5
    assert 1 <= len(chart.levels) <= 5


def test_the_axis_is_logarithmic_and_the_mark_is_at_the_step():
    gaps = (Gap(1, 0, 1e-5), Gap(2, 1e-5, 1e-5), Gap(3, 1e-4, 1e-5), Gap(4, 1e-3, 1e-5))
    chart = training.chart_of(Comparison("1 rank", gaps, 3))
    levels = {label: y for y, label in chart.levels}
    assert [y for _, y in chart.difference] == [
        training.BOTTOM,
        levels["1e-5"],
        levels["1e-4"],
        levels["1e-3"],
    ]
    assert chart.parting == chart.difference[2][0]


def test_a_failed_test_is_not_said_to_agree_and_names_stay_text(tmp_path):
    agrees, parts = Comparison("1 rank", (Gap(1, 0, 1e-6),)), Comparison("the CPU", (), 2, "<b>weight")
    verdicts = [
        passed("t.py::test_agrees", properties=as_property(agrees)),
        failed("t.py::test_fails_otherwise", properties=as_property(agrees)),
        failed("t.py::test_parts", properties=as_property(parts)),
    ]
    write_job(tmp_path, verdicts)
    main(["report", str(tmp_path)])
    [job] = json.loads((tmp_path / "report.json").read_text())["suites"][0]["jobs"]
    assert list(job["comparisons"]) == ["t.py::test_agrees", "t.py::test_parts"]
    assert "Parts from the CPU at step 2, in &lt;b&gt;weight." in (tmp_path / "report.html").read_text()
