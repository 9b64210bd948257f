"""The writing end of a rank's ring of events."""

from __future__ import annotations

import mmap
import posix
from _thread import RLock
from typing import Any

from ci_lib.model.ipc.call_log import HEADER_BYTES, RING_BYTES, WRITTEN, encode


class Ring:
    def __init__(self, path: str) -> None:
        file = posix.open(path, posix.O_RDWR | posix.O_CREAT | posix.O_EXCL)
        try:
            posix.posix_fallocate(file, 0, HEADER_BYTES + RING_BYTES)  # or a full disk would mean SIGBUS
            self._map = mmap.mmap(file, HEADER_BYTES + RING_BYTES)
        finally:
            posix.close(file)
        self._map.madvise(mmap.MADV_RANDOM)  # or the first write would have megabytes read ahead
        self.header = memoryview(self._map)[:HEADER_BYTES].cast("Q")
        self._lock = RLock()

    def write(self, record: tuple[Any, ...]) -> None:
        data = encode(record)
        with self._lock:
            written = self.header[WRITTEN]
            start, size = written % RING_BYTES, len(data)
            if start + size <= RING_BYTES:
                self._map[HEADER_BYTES + start : HEADER_BYTES + start + size] = data
            else:
                room = RING_BYTES - start
                self._map[HEADER_BYTES + start :] = data[:room]
                self._map[HEADER_BYTES : HEADER_BYTES + size - room] = data[room:]
            self.header[WRITTEN] = written + size
