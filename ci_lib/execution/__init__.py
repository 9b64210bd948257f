"""What every way of running a job shares, and the plainest way: in an interpreter of this machine (`local`).

An `Executor` starts a supervisor for the job and yields its events. `containers` and `nodes` have the others.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

from ci_lib.execution.cancellation import Cancellation
from ci_lib.model.events import Event
from ci_lib.model.job_spec import JobSpec

Executor = Callable[[JobSpec, Cancellation], Iterator[Event]]
