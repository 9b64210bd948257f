import pytest

from ci_lib.collectives.rules.comparison import UnpairedSplit, compare
from tests.collectives.rules.test_findings import SUM


@pytest.mark.parametrize(
    ("kind", "gives", "difference"),
    [
        ("reduce_scatter", [(6, 6), (6, 6)], None),
        ("reduce_scatter", [(8,), (8,)], None),
        ("reduce_scatter", [(4, 4), (6, 6)], UnpairedSplit(1, 6, 0, 4)),
        ("reduce_scatter", [(4, 6), (4, 6)], UnpairedSplit(0, 6, 1, 4)),
        ("all_to_all", [(6, 6), (6, 6)], UnpairedSplit(0, 6, 0, 4)),
    ],
)
def test_ranks_that_scatter_equal_inputs_agree_whatever_their_output(kind, gives, difference):
    calls = {rank: SUM._replace(kind=kind, gives=own, takes=(4,)) for rank, own in enumerate(gives)}
    assert compare(calls, [0, 1]) == difference
