"""The processes that stand for the nodes' standard streams: srun, or a `kubectl attach` for each pod.

The first one's output is node 0's.
"""

from __future__ import annotations

import contextlib
import functools
import math
import os
import queue
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import IO

from ci_lib.linux import processes
from ci_lib.nodes.link import in_background

_BEAT_SECONDS, _EXIT_SECONDS = 5, 15


@dataclass(frozen=True)
class Attachment:
    commands: Sequence[Sequence[str]]
    env: Mapping[str, str] | None = None  # by default, ours
    first_address: str = ""  # of node 0, if it is known yet


class NodeStreams:
    def __init__(self, attachment: Attachment, archive: IO[bytes]) -> None:
        """Each node gets the archive first."""
        self._lines: queue.Queue[tuple[bool, bytes] | None] = queue.Queue(1000)
        self._inputs: list[queue.SimpleQueue[bytes]] = [queue.SimpleQueue() for _ in attachment.commands]
        self.has_ended = self.is_over = False
        self._processes = [_start(command, attachment.env) for command in attachment.commands]
        for process, lines in zip(self._processes, self._inputs):
            in_background(functools.partial(_feed, process.stdin, archive, lines))
            in_background(functools.partial(self._read_all, process))

    def send(self, line: bytes) -> None:
        for lines in self._inputs:
            lines.put(line)

    def read_line(self, seconds: float) -> tuple[bool, bytes] | None:
        """Return a line, and whether it is node 0's output. Return None at its end, or after so long a silence."""
        for _ in range(math.ceil(seconds)):  # so that a pause of this process counts as one second
            with contextlib.suppress(queue.Empty):
                line = self._lines.get(timeout=1)
                self.has_ended = line is None
                return line
        return None

    def end_input(self) -> None:
        self.send(b"")

    def close(self) -> None:
        """srun cancels its job when it is told to end."""
        self.end_input()
        for process in self._processes:
            if self.is_over and _ends_soon(process):
                continue
            process.terminate()
            if not _ends_soon(process):
                process.kill()
                _ends_soon(process)

    def _read_all(self, process: subprocess.Popen[bytes]) -> None:
        is_first = process is self._processes[0]
        complaints = in_background(functools.partial(self._read, process.stderr, False))
        self._read(process.stdout, is_first)
        complaints.join()
        if is_first:
            self._lines.put(None)

    def _read(self, stream: IO[bytes] | None, is_output: bool) -> None:
        assert stream
        with stream:
            for line in stream:
                if is_output or line.strip():
                    self._lines.put((is_output, line))


def _start(command: Sequence[str], env: Mapping[str, str] | None) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        command,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env=env,
        start_new_session=True,  # Ctrl-C is for us
        preexec_fn=processes.stop_with_parent,  # should we be killed, a job that is still queued is withdrawn
    )


def _feed(stdin: IO[bytes] | None, archive: IO[bytes], lines: queue.SimpleQueue[bytes]) -> None:
    assert stdin
    with contextlib.suppress(OSError, ValueError), stdin:
        size = os.fstat(archive.fileno()).st_size
        stdin.write(b"%d\n" % size)
        for start in range(0, size, 1 << 20):
            stdin.write(os.pread(archive.fileno(), 1 << 20, start))
        while line := _next_or_beat(lines):
            stdin.write(line)
            stdin.flush()


def _next_or_beat(lines: queue.SimpleQueue[bytes]) -> bytes:
    try:
        return lines.get(timeout=_BEAT_SECONDS)
    except queue.Empty:
        return b"\n"


def _ends_soon(process: subprocess.Popen[bytes]) -> bool:
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(_EXIT_SECONDS)
    return process.returncode is not None
