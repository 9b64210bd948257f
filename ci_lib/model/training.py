"""What is asked of a test whose training is compared. docs/training.md describes the comparison."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Optional

KEPT = "training"  # the folder in a job's results that has the runs which `ci-lib compare` asked for


@dataclass(frozen=True)
class Likeness:
    """A `trains_like` marker."""

    test: str  # its id without a world size, since all sizes share a reference
    ranks: int = 0  # of the reference. 0: as many as the test has
    on_cpu: bool = False
    baseline: bool = False


@dataclass(frozen=True)
class Recording:
    """An order to record the optimizer's steps."""

    perturbation: int = 0  # which rounding-sized changes to make: 1, 2, or 0 for none
    seed: Optional[int] = None  # in place of the run's
    ranks: int = 0  # for each `kit.launch`, in place of its own number
    on_cpu: bool = False  # whatever devices the job has
    launch: int = 0  # 0: in the test's own processes. Otherwise in the ranks of its Nth `kit.launch`
    folder: str = ""  # for launched ranks


@dataclass(frozen=True)
class Side:
    """The job is one side of `ci-lib compare`. It records its one test, whatever the test's marker says."""

    is_reference: bool = False  # so its noise is measured too
    ranks: int = 0  # in place of the test's own number
