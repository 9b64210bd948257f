"""The reading end of a gang's file of gaps. It is the supervisor's seam, as `Gang.gaps`."""

from __future__ import annotations

import posix  # its functions are those of `os`, which tests patch
from collections.abc import Iterable

from ci_lib.emulator.gaps import file_of
from ci_lib.emulator.gaps.rules import Gap, Gaps


class GapLog:
    def __init__(self, gang: str) -> None:
        self.gang = gang
        self._read_to = self._taken = 0
        self._gaps: list[Gap] = []

    def since(self, moment: float = 0.0) -> Gaps:
        """Return the gaps from that moment on, whether or not they have been taken."""
        self._read()
        return Gaps(self._gaps).between(moment)

    def during(self, spans: Iterable[tuple[float, float]]) -> Gaps:
        """Return the gaps within any of these times, each from its start to its end."""
        known = self.since()
        return Gaps(gap for span in spans for gap in known.between(*span))

    def has_new(self) -> bool:
        self._read()
        return len(self._gaps) > self._taken

    def take(self) -> Gaps:
        """Return the gaps that have been written since the last call."""
        self._read()
        taken, self._taken = self._gaps[self._taken :], len(self._gaps)
        return Gaps(taken)

    def _read(self) -> None:
        try:
            file = posix.open(file_of(self.gang), posix.O_RDONLY)
        except FileNotFoundError:
            return
        try:
            text = posix.pread(file, posix.fstat(file).st_size - self._read_to, self._read_to)
        finally:
            posix.close(file)
        *lines, unfinished = text.split(b"\n")
        self._read_to += len(text) - len(unfinished)
        self._gaps += map(_parse, lines)


def _parse(line: bytes) -> Gap:
    seconds, _, name = line.decode(errors="replace").partition(" ")
    try:
        return Gap(float(seconds), name)
    except ValueError:  # a full disk has torn it, and its writer has reported that
        return Gap(float("inf"), name)
