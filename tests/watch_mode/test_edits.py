"""A round's verdicts are those of a new cold run. `benchmarks/watch.py` makes many more edits."""

import pytest

from tests.watch_mode import edits


@pytest.mark.slow
def test_each_verdict_is_that_of_a_cold_run(project):
    project.env.pop("PYTHONDONTWRITEBYTECODE", None)
    compared = edits.compare(project, seed=22, count=4)
    assert compared.differences == []
    assert compared.changes >= 3
