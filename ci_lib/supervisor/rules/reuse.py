"""What may become of a gang's processes after a test."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ci_lib.model.batches import Style
from ci_lib.model.results.records import Fate, RankResult

_FINE = (Fate.PASSED, Fate.SKIPPED)


@dataclass(frozen=True)
class Aftermath:
    results: Sequence[RankResult]
    is_complete: bool = True  # every rank got through, well or badly, and is alive
    has_left: bool = False  # a rank has closed its connections
    is_in_step: bool = True  # the ranks agree on their collectives so far


def can_run_another(style: Style, after: Aftermath, blames_child: bool) -> bool:
    if not after.is_complete or after.has_left or style is Style.FRESH:
        return False
    if style in (Style.FILE, Style.SCRIPT):
        # A dead child, or ranks that are out of step, may have been a fixture's, or a harness's.
        return not blames_child and after.is_in_step
    # Ranks that did not all pass, or all skip at one place, may be in different collectives now.
    is_alike = len({(result.fate, result.message) for result in after.results}) == 1
    return after.is_in_step and is_alike and after.results[0].fate in _FINE


def can_exit_in_order(style: Style, after: Aftermath) -> bool:
    is_fine = all(result.fate in _FINE for result in after.results)
    if style is Style.TORCHRUN:  # its session's teardown needs every rank, and in step
        return is_fine and not after.has_left
    return is_fine or after.is_complete
