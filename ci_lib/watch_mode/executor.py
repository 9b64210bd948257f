"""Runs each round's job in the resident, and starts a new resident when the last one will not do."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping
from dataclasses import replace

from ci_lib.execution.cancellation import Cancellation
from ci_lib.execution.local import Supervisor
from ci_lib.model.events import Event, JobFinished, Note
from ci_lib.model.job_spec import JobSpec, Watch


class Resident:
    def __init__(self) -> None:
        self.watch = Watch()  # for the next round
        self.ended = 0  # when the last round's processes were gone, in nanoseconds
        self._process: Supervisor | None = None
        self._results = ""  # the job's folder, which its processes have in their environment

    def run(
        self, python: str, spec: JobSpec, stop: Cancellation, environ: Mapping[str, str]
    ) -> Iterator[Event]:
        if spec.results != self._results:
            self.close()
        has_begun, self._results = False, spec.results
        while not has_begun and not stop.fault:
            has_begun = self._process is None  # one that has been kept may have ended, or may end now
            process = self._process = self._process or Supervisor(
                python, "ci_lib.watch_mode.resident", environ
            )
            try:
                for event in process.run(replace(spec, watch=self.watch), stop):
                    if isinstance(event, JobFinished):
                        return
                    has_begun = has_begun or not isinstance(event, Note)
                    yield event
            except BaseException:
                self.close()
                raise
            finally:
                self.ended = time.time_ns()
            self.close()
            if has_begun and not stop.fault:
                process.check()

    def close(self) -> None:
        process, self._process = self._process, None
        if process:
            process.end()
