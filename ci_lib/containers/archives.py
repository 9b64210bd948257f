"""Files on their way into and out of a container. They are copied, since the engine may not see ours."""

from __future__ import annotations

import contextlib
import functools
import os
import shutil
import tarfile
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import IO


class Archive:
    """An archive to unpack at a container's root. All in it belongs to the invoking user."""

    def __init__(self, file: IO[bytes], is_compressed: bool = False) -> None:
        self._file = file
        opening = (
            functools.partial(tarfile.TarFile.gzopen, None, compresslevel=1)
            if is_compressed
            else tarfile.TarFile
        )
        self._archive = opening(fileobj=file, mode="w", format=tarfile.GNU_FORMAT)

    def add_folder(self, name: str) -> None:
        self._add_entry(name, tarfile.DIRTYPE)

    def add_link(self, name: str, target: str) -> None:
        self._add_entry(name, tarfile.SYMTYPE, target)

    def add(self, name: str, path: Path, leave_out: Callable[[Path], bool] = lambda _: False) -> None:
        # What we may not read, the tests could not read here either.
        with contextlib.suppress(PermissionError, FileNotFoundError):
            entry = self._archive.gettarinfo(path, name)
            if entry is None or entry.isdev():
                return
            entry.uid, entry.gid, entry.uname, entry.gname = os.getuid(), os.getgid(), "", ""
            entry.mode |= 0o700 if entry.isdir() else 0o400
            if entry.isfile():
                with path.open("rb") as file:
                    self._archive.addfile(entry, file)
                return
            self._archive.addfile(entry)
            for child in sorted(path.iterdir()) if entry.isdir() else ():
                if not leave_out(child):
                    self.add(f"{name}/{child.name}", child, leave_out)

    def sealed(self) -> IO[bytes]:
        self._archive.close()
        self._file.seek(0)
        return self._file

    def _add_entry(self, name: str, kind: bytes, target: str = "") -> None:
        entry = tarfile.TarInfo(name.lstrip("/"))
        entry.type, entry.linkname, entry.mode = kind, target, 0o755
        entry.uid, entry.gid = os.getuid(), os.getgid()
        self._archive.addfile(entry)


def unpack(file: IO[bytes], folder: Path) -> None:
    """Write the plain files under the archive's top folder, as the caller's own. None replaces a file."""
    with tarfile.open(fileobj=file) as archive:
        for entry in archive:
            parts = PurePosixPath(entry.name).parts[1:]
            path = folder.joinpath(*parts)
            if ".." in parts or not (entry.isfile() or entry.islnk()) or os.path.lexists(path):
                continue
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("xb") as copy:
                if content := archive.extractfile(entry):
                    shutil.copyfileobj(content, copy)
