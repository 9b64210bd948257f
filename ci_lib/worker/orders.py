"""A test process's side of its conversation with the supervisor, whichever framework runs the tests."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import replace
from os import access, getpid, stat  # by name: tests patch the module

from ci_lib.linux import gang_env
from ci_lib.linux.channel import Channel
from ci_lib.linux.clock import monotonic
from ci_lib.model.ipc.gang_files import intact_file, ledger_file, turns_file, worlds_file
from ci_lib.model.ipc.protocol import Finished, Message, RunAhead, RunTest, Task
from ci_lib.model.results.records import Fate

_names: set[str] = set()


def unique_name(test: str) -> str:
    """Two tests may have one id, and a script may run one test twice. One must not hide the other."""
    name, copies = test, 1
    while name in _names:
        copies += 1
        name = f"{test} (copy {copies})"
    _names.add(name)
    return name


class OrderReader:
    def __init__(self, task: Task, channel: Channel) -> None:
        self._log, self._channel, self._pid = task.log, channel, getpid()
        self._following: dict[str, str] = {}
        self._running, self._started = RunTest(""), 0.0
        self._ahead: RunTest | None = None

    def __iter__(self) -> Iterator[Message]:
        """Yield the orders, until the supervisor hangs up."""
        while message := self._ahead or self._channel.receive():
            self._ahead = None
            if isinstance(message, RunAhead):
                self._following = dict(zip(message.tests, message.tests[1:]))
                continue
            if isinstance(message, RunTest):
                self._running, self._started = message, monotonic()
                if access(ledger_file(gang_env.gang()), os.F_OK):
                    gang_env.append_evidence(turns_file(gang_env.gang()), b".")
            yield message

    def send(self, message: Message) -> None:
        if getpid() != self._pid:  # a test's own fork, which has strayed back into the framework
            os._exit(1)
        self._channel.send(message)

    def finish(self, finished: Finished) -> None:
        """Waiting for the next order would take as long as a quick test does."""
        if self._may_run_ahead(finished):
            following = self._running.following
            self._ahead = RunTest(following, self._following.get(following, ""))
            seconds = round(monotonic() - self._started, 3)
            finished = replace(finished, is_ahead=True, seconds=seconds, log_size=stat(self._log).st_size)
        self.send(finished)

    def _may_run_ahead(self, finished: Finished) -> bool:
        order, result = self._running, finished.result
        if not order.following or self._following.get(order.test) != order.following or getpid() != self._pid:
            return False
        if result.fate not in (Fate.PASSED, Fate.SKIPPED) or result.strict or finished.stop:
            return False
        self._channel.read(wait=False)
        has_children = any(access(file(gang_env.gang()), os.F_OK) for file in (ledger_file, worlds_file))
        is_intact = all(access(file, os.F_OK) for file in (self._log, intact_file(gang_env.gang())))
        return is_intact and not (has_children or self._channel.messages or self._channel.ended)
