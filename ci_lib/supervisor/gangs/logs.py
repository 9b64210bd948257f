"""Reading a worker's log, never more than a bounded part of it at once."""

from __future__ import annotations

import os

_MOST_FOLLOWED = 1 << 20  # bytes at a time


class Log:
    def __init__(self, path: str) -> None:
        self.path = path
        self._start = 0
        self._followed = self._seen = 0

    def size(self) -> int:
        try:
            return os.stat(self.path).st_size
        except OSError:
            return 0

    def mark(self, size: int | None = None) -> None:
        """From now on, excerpts start at this size, or else at the present one."""
        self._start = self.size() if size is None else size

    def excerpt(self, limit: int) -> str:
        end = self.size()
        if end - self._start <= limit:
            return self._read(self._start, end)
        head, tail = self._start + limit // 4, end - limit * 3 // 4
        return f"{self._read(self._start, head)}\n[... {tail - head} bytes left out ...]\n{self._read(tail, end)}"

    def new_lines(self, is_last: bool) -> str:
        """Return what has come since the last call. A line that is still growing waits for the next one."""
        start, end = self._followed, self.size()
        is_growing, self._seen = end != self._seen and not is_last, end
        left_out = max(0, end - start - _MOST_FOLLOWED)
        data = self._read_bytes(start + left_out, end)
        if is_growing:
            data = data[: data.rfind(b"\n") + 1]
        self._followed = start + left_out + len(data)
        gap = f"[... {left_out} bytes left out ...]\n" if left_out else ""
        return gap + data.decode(errors="backslashreplace")

    def remove_if_empty(self) -> None:
        if os.path.exists(self.path) and not self.size():
            os.unlink(self.path)

    def _read(self, start: int, end: int) -> str:
        return self._read_bytes(start, end).decode(errors="backslashreplace")

    def _read_bytes(self, start: int, end: int) -> bytes:
        if end <= start:
            return b""
        with open(self.path, "rb") as file:
            file.seek(start)
            return file.read(end - start)
