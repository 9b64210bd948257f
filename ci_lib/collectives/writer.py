"""Writes a rank's events to a series of mapped files. The reader deletes each one that it has finished."""

from __future__ import annotations

import itertools
import mmap
import posix
from _thread import RLock
from collections.abc import Callable
from typing import Any

from ci_lib.collectives.records import HEADER_BYTES, encode

FILE_BYTES = 1 << 20


class LogWriter:
    def __init__(self, path: str, on_loss: Callable[[], None]) -> None:
        self._paths, self._on_loss = (f"{path}.{index}" for index in itertools.count()), on_loss
        self._lock, self._is_lost = RLock(), False
        self.position = HEADER_BYTES
        self._begin_file()

    def write(self, record: tuple[Any, ...]) -> None:
        data = encode(record)
        with self._lock:
            if self.position + len(data) > FILE_BYTES and not self._is_lost:
                try:
                    self._begin_file()
                except OSError:
                    self._is_lost = True
            if self._is_lost:
                self._on_loss()
                return
            start = self.position
            self.position = end = start + len(data)
            self._map[start:end] = data
            self._header[0] = end - HEADER_BYTES

    def _begin_file(self) -> None:
        file = posix.open(next(self._paths), posix.O_RDWR | posix.O_CREAT | posix.O_EXCL)
        try:
            posix.posix_fallocate(file, 0, FILE_BYTES)  # or a full disk would mean SIGBUS
            self._map = mmap.mmap(file, FILE_BYTES)
        finally:
            posix.close(file)
        self._map.madvise(mmap.MADV_RANDOM)  # or the first write would have the whole file read ahead
        self._header, self.position = memoryview(self._map)[:HEADER_BYTES].cast("Q"), HEADER_BYTES
