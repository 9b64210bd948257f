"""Keeps folders that are built once. Runs may ask at the same time, and a build may be killed at any point."""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from ci_lib.linux import user_cache
from ci_lib.model.errors import InfrastructureError

_DRAFT = "draft-"


def find_or_make(name: str, make: Callable[[Path], None], on_wait: Callable[[], None]) -> Path:
    """Return the folder of that name. `make` fills a draft, which gets the name only when it is whole."""
    place = next((place for place in _places() if os.path.isdir(place / name) or _is_writable(place)), None)
    if place is None:
        raise InfrastructureError(
            "There is no folder to build the emulator in. "
            "Set XDG_CACHE_HOME to one that you can write to, and from which programs may run."
        )
    if (place / name).is_dir():
        return place / name
    on_wait()
    lock = os.open(place, os.O_RDONLY)  # every user of a shared cache can lock the folder itself
    try:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (place / name).is_dir():
            _make(place / name, make)
    finally:
        os.close(lock)
    return place / name


def _make(folder: Path, make: Callable[[Path], None]) -> None:
    for abandoned in folder.parent.glob(f"{_DRAFT}*"):
        shutil.rmtree(abandoned, ignore_errors=True)
    # Each draft has a new name, since the compiler of a killed build may still be writing to its own.
    draft = folder.with_name(_DRAFT + os.urandom(6).hex())
    draft.mkdir()
    try:
        make(draft)
        draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _places() -> Iterator[Path]:
    """A folder with a colon or a semicolon cannot be on a search path."""
    if (cache := user_cache.folder("emulator")) and not {":", ";"} & set(str(cache)):
        yield cache
    spare = Path(tempfile.gettempdir(), f"ci-lib-emulator-{os.geteuid()}")
    if _is_private(spare):
        yield spare


def _is_private(folder: Path) -> bool:
    """Another user could have made the temporary folder, and put a library of their own there."""
    with contextlib.suppress(OSError):
        folder.mkdir(0o700, exist_ok=True)
        status = folder.lstat()
        return status.st_uid == os.geteuid() and not status.st_mode & 0o022
    return False


def _is_writable(place: Path) -> bool:
    with contextlib.suppress(OSError):
        place.mkdir(parents=True, exist_ok=True)
        return os.access(place, os.W_OK) and not os.statvfs(place).f_flag & os.ST_NOEXEC
    return False
