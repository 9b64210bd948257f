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
import threading
from collections.abc import Sequence
from typing import IO

from ci_lib.linux import processes
from ci_lib.nodes.link import in_background

_BEAT_SECONDS, _EXIT_SECONDS = 5, 15


class NodeStreams:
    def __init__(self, commands: Sequence[Sequence[str]], archive: IO[bytes], submission: bytes) -> None:
        self._lines: queue.Queue[tuple[bool, bytes] | None] = queue.Queue(1000)
        self._ending = threading.Event()
        self.has_ended = self.is_over = False
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        self._processes = [
            # Ctrl-C is for us. Should we be killed, a job that is still queued is withdrawn.
            subprocess.Popen(command, start_new_session=True, preexec_fn=processes.stop_with_parent, **pipes)  # type: ignore[call-overload]
            for command in commands
        ]
        for process in self._processes:
            in_background(functools.partial(self._feed, process.stdin, archive, submission))
            in_background(functools.partial(self._read_all, process))

    def read_line(self, seconds: float) -> tuple[bool, bytes] | None:
        """Return a line, and whether it is node 0's output. Return None at its end, or after so long a silence."""
        for _ in range(math.ceil(seconds)):  # so that a pause of this process counts as one second
            with contextlib.suppress(queue.Empty):
                line = self._lines.get(timeout=1)
                self.has_ended = line is None
                return line
        return None

    def end_input(self) -> None:
        self._ending.set()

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

    def _feed(self, stdin: IO[bytes], archive: IO[bytes], submission: bytes) -> None:
        with contextlib.suppress(OSError, ValueError), stdin:
            size = os.fstat(archive.fileno()).st_size
            stdin.write(b"%d\n" % size)
            for start in range(0, size, 1 << 20):
                stdin.write(os.pread(archive.fileno(), 1 << 20, start))
            stdin.write(submission)
            stdin.flush()
            while not self._ending.wait(_BEAT_SECONDS):
                stdin.write(b"\n")
                stdin.flush()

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


def _ends_soon(process: subprocess.Popen[bytes]) -> bool:
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(_EXIT_SECONDS)
    return process.returncode is not None
