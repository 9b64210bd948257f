"""These rules say whether a batch can be forked from a session that has imported its tests."""

from __future__ import annotations

from collections.abc import Collection as Names
from collections.abc import Iterable

from ci_lib.model.batches import Batch, Case, Style, has_same_tests
from ci_lib.model.ipc.protocol import Collection, ImportEffects

_FEW_MODULES = 200  # a count, since a time would give one run another answer than the next


def hazard(effects: ImportEffects, changed_variables: Iterable[str], is_ranked: bool) -> str:
    """Return what the import did that its forks would wrongly share or lack, or nothing."""
    read = sorted(set(effects.variables).intersection(changed_variables))
    if read:
        return f"read {read[0]}, which differs from rank to rank"
    return effects.hazard or (effects.differs_by_rank if is_ranked else "")


def may_fork_from_first_session(
    batch: Batch, whole: Collection, changed_variables: Iterable[str], clashing: Names[str]
) -> bool:
    effects, files = whole.effects, {case.file for case in batch}
    if hazard(effects, changed_variables, batch[0].style.is_marked) or not files.isdisjoint(clashing):
        return False
    if len(files) == 1 and not files.isdisjoint(effects.sets_variables):
        return False
    if batch[0].style is Style.FILE:
        # A session of its own imports the libraries again, but spares the file's children one import of torch.
        pays = effects.library_modules < _FEW_MODULES and not files.isdisjoint(effects.starts_processes)
        return not effects.needs_own_process and not pays
    # One file's seed would give the ranks of another the same "random" numbers.
    is_seeded_by_another = effects.is_seeded and len(whole.files) > 1
    return batch[0].style in (Style.FRESH, Style.REUSED) and not is_seeded_by_another


def standbys(first: Case, whole: Collection) -> int:
    """Return how many other files may use the warm parents that this test's process starts for its children."""
    files = whole.effects.starts_processes
    return len(files) - 1 if first.style is Style.FILE and first.file in files else 0


def has_tests_of(file: str, whole: Collection, local: Collection) -> bool:
    """Say whether a session over just this file has collected what the whole suite's did."""
    tests = (test.id for test in whole.tests if test.file == file)
    has_failed = any(problem.file == file for problem in local.uncollected)
    return not local.misuse and not has_failed and has_same_tests(tests, whole, local)
