"""The processes of a launch's ranks, as the test process sees them."""

from __future__ import annotations

import contextlib
import linecache
import os
import select
import signal
import sys
from collections.abc import Mapping, Sequence
from subprocess import Popen  # by name: tests patch the module

from ci_lib.judging import stacks
from ci_lib.linux import clock, gang_env, processes
from ci_lib.linux.channel import Channel
from ci_lib.model.ipc.gang_files import STACK_SIGNAL, stack_file
from ci_lib.model.ipc.protocol import Finished, Task
from ci_lib.model.results.records import RankResult
from ci_lib.model.text import clip

PROGRAM = os.path.join(os.path.dirname(__file__), "program", "launched_rank.py")
_STACK_SECONDS, _STACK_LIMIT = 0.5, 12_000
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.001, 0.02


class RankProcess:
    def __init__(self, task: Task, env: Mapping[str, str], stack_folder: str) -> None:
        """Its standard input is its channel, since a program with further descriptors gets no snapshot."""
        self.rank, self._stack_folder = task.rank or 0, stack_folder
        self.channel, theirs = Channel.pair()
        try:
            self._popen = Popen([sys.executable, PROGRAM], env=env, stdin=theirs)
        except BaseException:
            self.channel.close()
            raise
        finally:
            os.close(theirs)
        self.pid = self._popen.pid
        self.alive_at = clock.monotonic()  # when it was last seen alive
        self.channel.send(task)

    def exit_code(self) -> int | None:
        """It stays a zombie until `end_all`, so that no other process can take its number."""
        now = clock.monotonic()
        try:
            found = os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError:  # the test has SIGCHLD ignored, or has waited for any child
            return 0
        if found is None:
            self.alive_at = now
            return None
        return found.si_status if found.si_code == os.CLD_EXITED else -found.si_status

    def report(self) -> RankResult | None:
        while not self.channel.ended and self.channel.read(wait=False):
            pass
        message = self.channel.messages.popleft() if self.channel.messages else None
        return message.result if isinstance(message, Finished) else None

    def cpu_ticks(self) -> int:
        process = processes.look_up(self.pid)
        return process.cpu_ticks if process else 0

    @property
    def stack_file(self) -> str:
        return stack_file(self._stack_folder, self.pid)

    def stack(self) -> str:
        """Return what it last wrote, on a crash or when it was asked."""
        with contextlib.suppress(OSError), open(self.stack_file, errors="replace") as file:
            root = gang_env.task.root if gang_env.task else os.getcwd()
            dump = stacks.from_root(clip(file.read(), _STACK_LIMIT), root)
            return stacks.tidy(dump, lambda path, line: linecache.getline(os.path.join(root, path), line))
        return ""

    def reap(self) -> None:
        self.channel.close()
        self._popen.wait()


def wait_for_news(ranks: Sequence[RankProcess], seconds: float) -> None:
    poll = select.poll()
    for rank in ranks:
        if not rank.channel.ended:
            poll.register(rank.channel.fileno(), select.POLLIN)
    is_exiting = any(rank.channel.ended for rank in ranks)
    poll.poll(1000 * (_SHORTEST_PAUSE if is_exiting else seconds))


def wait_for_exits(ranks: Sequence[RankProcess], seconds: float) -> None:
    deadline, pause = clock.monotonic() + seconds, _SHORTEST_PAUSE
    while any(rank.exit_code() is None for rank in ranks) and clock.monotonic() < deadline:
        clock.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE)


def ask_for_stacks(ranks: Sequence[RankProcess]) -> None:
    paths = []
    for rank in ranks:
        with contextlib.suppress(OSError):
            os.truncate(rank.stack_file, 0)
            if processes.ask(rank.pid, STACK_SIGNAL):
                paths.append(rank.stack_file)
    deadline, sizes = clock.monotonic() + _STACK_SECONDS, [0] * len(paths)
    while paths and clock.monotonic() < deadline:
        clock.sleep(_LONGEST_PAUSE)
        earlier, sizes = sizes, list(map(os.path.getsize, paths))
        if all(sizes) and sizes == earlier:
            return


def kill(ranks: Sequence[RankProcess]) -> None:
    """Kill the ranks, and all that they have started. Python's and torch's helpers tidy up, and end by themselves."""
    if not ranks:
        return
    everyone, doomed = processes.everyone(), {rank.pid for rank in ranks}
    found = {process.pid: process for process in everyone if {process.pid, process.group} & doomed}
    while below := {p.pid: p for p in everyone if p.parent in found and p.pid not in found}:
        found.update(below)
    for process in found.values():
        if process.pid in doomed or not processes.is_helper(process):
            processes.send(process.pid, signal.SIGKILL)


def end_all(ranks: Sequence[RankProcess]) -> None:
    kill(ranks)
    for rank in ranks:
        rank.reap()
