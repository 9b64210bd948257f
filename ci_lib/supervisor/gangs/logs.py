"""Reading a worker's log, never more than a bounded part of it at once."""

from __future__ import annotations

import os


class Log:
    def __init__(self, path: str) -> None:
        self.path = path
        self._start = 0
        self._followed = 0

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

    def new_lines(self) -> list[str]:
        start, self._followed = self._followed, self.size()
        return self._read(max(start, self._followed - 64_000), self._followed).splitlines()

    def remove_if_empty(self) -> None:
        if os.path.exists(self.path) and not self.size():
            os.unlink(self.path)

    def _read(self, start: int, end: int) -> str:
        if end <= start:
            return ""
        with open(self.path, "rb") as file:
            file.seek(start)
            return file.read(end - start).decode(errors="backslashreplace")
