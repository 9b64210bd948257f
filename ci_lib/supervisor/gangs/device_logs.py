"""Finds a gang's lines in the logs of the device's runtime, and keeps them with the results.

The runtime reads its folder's name when it is loaded. So a forked process writes to the folder of its warm
parent, and in some releases even to that one's file. Each line names its process.
"""

from __future__ import annotations

import contextlib
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from ci_lib.model.ipc.gang_files import stack_file
from ci_lib.model.text import headline

_MOST_BYTES, _MOST_QUOTED = 8 << 20, 5


def folder_of(job_scratch: Path, gang: str) -> Path:
    return job_scratch / "device-logs" / gang


class DeviceLogs:
    def __init__(self, scratch: str, line_start: str, results: str, kept: str) -> None:
        """`scratch` is the gang's folder, and `kept` the one for its lines."""
        self._scratch, self._results, self._kept = scratch, results, Path(kept)
        self._line_start = re.compile(line_start.encode())
        self.folder = folder_of(Path(scratch).parent, Path(scratch).name)
        self._read_to: dict[Path, int] = {}
        self.from_other_nodes: dict[Path, list[bytes]] = {}

    def mark(self) -> None:
        """What has been written so far is no later test's."""
        self._read_to, self.from_other_nodes = dict(self._sizes()), {}

    def take(self) -> dict[Path, list[bytes]]:
        """Return the lines since the mark, by the file that they belong in."""
        pids, files = self._pids(), dict(self.from_other_nodes)
        for path, size in sorted(self._sizes()):
            with contextlib.suppress(OSError):
                if lines := list(self._own_lines(path, size, pids)):
                    files.setdefault(Path(*path.relative_to(self.folder.parent).parts[1:]), []).extend(lines)
        self.mark()
        return files

    def keep(self) -> str:
        """Return the first errors and the name of their file, as a hint for the user."""
        files = []
        for path, lines in self.take().items():
            with contextlib.suppress(OSError):
                target = self._kept / path
                target.parent.mkdir(parents=True, exist_ok=True)
                with target.open("ab") as file:
                    file.writelines(lines)
                files.append((os.path.relpath(target, self._results), list(filter(self._is_error, lines))))
        name, errors = next((file for file in files if file[1]), ("", []))
        if not errors:
            return f"The device's logs are in {os.path.relpath(self._kept, self._results)}." if files else ""
        quoted = (f"  {headline(line.decode(errors='replace'))}" for line in errors[:_MOST_QUOTED])
        return "\n".join([f"The first errors in the device's log, {name}:", *quoted])

    def remove(self) -> None:
        if self.folder.parent.exists():
            names = re.compile(rf"\D({'|'.join(self._pids()) or '(?!)'})_")
            for path, _ in self._sizes():
                if names.search(path.name):
                    path.unlink(missing_ok=True)
            shutil.rmtree(self.folder, ignore_errors=True)

    def _pids(self) -> set[str]:
        """Every Python process of a gang has a file for its stack."""
        stem = os.path.basename(stack_file(self._scratch, 0)).removesuffix("0")
        with contextlib.suppress(OSError):
            return {name.removeprefix(stem) for name in os.listdir(self._scratch) if name.startswith(stem)}
        return set()

    def _sizes(self) -> Iterator[tuple[Path, int]]:
        for parent, _, names in os.walk(self.folder.parent):
            for path in (Path(parent, name) for name in names):
                with contextlib.suppress(OSError):
                    yield path, path.stat().st_size

    def _own_lines(self, path: Path, size: int, pids: set[str]) -> Iterator[bytes]:
        is_all_ours = is_ours = self.folder in path.parents
        with path.open("rb") as file:
            file.seek(max(self._read_to.get(path, 0), size - _MOST_BYTES))
            for line in file.readlines(_MOST_BYTES):
                if start := self._line_start.match(line):  # or else it goes on from the line before
                    is_ours = is_all_ours or start["pid"].decode() in pids
                if is_ours:
                    yield line

    def _is_error(self, line: bytes) -> bool:
        start = self._line_start.match(line)
        return bool(start and start["level"] == b"ERROR")
