"""Signals and the deadline, turned into one request to stop."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator

from ci_lib.model.errors import Exit
from ci_lib.model.events import Fault
from ci_lib.model.text import signal_name

_GRACE_SECONDS = 45  # for a supervisor that has been asked to stop


class Cancelled(BaseException):
    """Raised in the main thread when nothing has arranged to stop more gently."""


class Cancellation:
    def __init__(self) -> None:
        self.fault: Fault | None = None
        self._handler: Callable[[bool], None] | None = None
        self._lock, self._has_signals = threading.Lock(), False
        self._from_thread: Fault | None = None

    def request(self, fault: Fault) -> None:
        """Ask the job to stop. A second request, or the end of the grace period, kills it."""
        insist, self.fault = self.fault is not None, self.fault or fault
        if not insist and signal.getsignal(signal.SIGALRM) is not signal.SIG_DFL:
            signal.alarm(_GRACE_SECONDS)
        if self._handler is None:
            raise Cancelled
        self._handler(insist)

    def request_from_thread(self, fault: Fault) -> None:
        """Make a request that takes effect in the main thread, as a signal does."""
        with self._lock:
            if self._has_signals and not self.fault and not self._from_thread:
                self._from_thread = fault
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGALRM)

    @contextlib.contextmanager
    def handled_by(self, handler: Callable[[bool], None]) -> Iterator[None]:
        """`handler(insist)` runs inside a signal handler, so it should only close or kill something."""
        earlier, self._handler = self._handler, handler
        try:
            if self.fault:
                handler(False)
            yield
        finally:
            self._handler = earlier

    @contextlib.contextmanager
    def on_signals(self, deadline: float | None = None) -> Iterator[None]:
        def handle(number: int, _frame: object) -> None:
            if number == signal.SIGALRM and self._from_thread:
                self.request(self._from_thread)
            elif number == signal.SIGALRM:  # not worth a retry, which would take as long
                self.request(Fault(f"the deadline of {deadline or 0:g} s has passed", Exit.FAILED))
            else:
                self.request(Fault(f"stopped by {signal_name(number)}", 128 + number))

        numbers = [signal.SIGINT, signal.SIGTERM, signal.SIGALRM]
        if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # as it is under nohup
            numbers.append(signal.SIGHUP)
        is_main = threading.current_thread() is threading.main_thread()
        earlier = {number: signal.signal(number, handle) for number in numbers if is_main}
        signal.setitimer(signal.ITIMER_REAL, deadline or 0)
        self._has_signals = is_main
        try:
            yield
        finally:
            with self._lock:
                self._has_signals = False
            signal.setitimer(signal.ITIMER_REAL, 0)
            for number, handler in earlier.items():
                signal.signal(number, handler)
