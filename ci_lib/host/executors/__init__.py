"""Where a job runs: in an interpreter of this machine, or in a container."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from ci_lib.host.cancellation import Cancellation
from ci_lib.model.events import Event
from ci_lib.model.suite import JobSpec

Executor = Callable[[JobSpec, Cancellation], Iterator[Event]]
