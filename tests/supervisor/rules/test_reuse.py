import pytest

from ci_lib.model.batches import Style
from ci_lib.model.results.records import Fate, RankResult
from ci_lib.supervisor.rules.reuse import Aftermath, can_exit_in_order, can_run_another

PASSED, SKIPPED, FAILED = (RankResult(0, fate) for fate in (Fate.PASSED, Fate.SKIPPED, Fate.FAILED))


@pytest.mark.parametrize(
    ("style", "after", "goes_on", "exits_in_order"),
    [
        (Style.FRESH, Aftermath([PASSED, PASSED]), False, True),
        (Style.REUSED, Aftermath([PASSED, PASSED]), True, True),
        (Style.REUSED, Aftermath([PASSED, SKIPPED]), False, True),
        (Style.REUSED, Aftermath([PASSED, PASSED], is_in_step=False), False, True),
        (Style.REUSED, Aftermath([FAILED, FAILED]), False, True),
        (Style.TORCHRUN, Aftermath([FAILED, FAILED]), False, False),
        (Style.TORCHRUN, Aftermath([SKIPPED, SKIPPED], has_left=True), False, False),
        (Style.FILE, Aftermath([FAILED]), True, True),
        (Style.FILE, Aftermath([FAILED], is_complete=False), False, False),
    ],
)
def test_after_a_test(style, after, goes_on, exits_in_order):
    assert (can_run_another(style, after, False), can_exit_in_order(style, after)) == (
        goes_on,
        exits_in_order,
    )


def test_a_dead_child_ends_a_files_process():
    assert not can_run_another(Style.FILE, Aftermath([PASSED]), blames_child=True)
