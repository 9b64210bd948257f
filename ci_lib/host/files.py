"""Reading and replacing whole files, in folders that may hold the user's files too.

A file is replaced or removed only if it is empty, or begins as the file that ci-lib writes there does.
"""

from __future__ import annotations

import contextlib
import errno
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from ci_lib.linux import atomic
from ci_lib.model.errors import UsageError

T = TypeVar("T")

MAX_BYTES = 128 << 20
JUNIT = rb"(<\?xml[^>]*>)?\s*<testsuite"
_HEAD_BYTES = 8192


def is_foreign(path: Path, beginning: bytes) -> bool:
    """Say whether writing to the path would destroy a file whose start does not match that pattern."""
    if not path.is_file() or _own_stream(path):
        return False
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    return bool(head) and not re.match(beginning, head)


def refuse_foreign(path: Path, beginning: bytes, flag: str) -> None:
    if is_foreign(path, beginning):
        raise UsageError(
            f"{path} is not a report of ci-lib's, so it stays as it is. Move it away, or change {flag}."
        )


def write_whole(path: Path, content: bytes) -> None:
    """Readers find the old file or the new one, never a part. A link stays, and leads to the new file."""
    if stream := _own_stream(path):
        sys.stdout.flush()
        with open(stream, "wb", closefd=False) as file:
            file.write(content)
        return
    if path.exists() and not path.is_file():  # a pipe or a device
        path.write_bytes(content)
        return
    target = Path(os.path.realpath(path))
    target.parent.mkdir(parents=True, exist_ok=True)
    with atomic.replacing(target) as draft:
        draft.write(content)


def remove_stale(path: Path, beginning: bytes) -> None:
    """Remove an earlier run's file, which must not pass for that of a run that gets killed."""
    if path.is_file() and not _own_stream(path) and not is_foreign(path, beginning):
        os.unlink(os.path.realpath(path))


def read_whole(path: Path, parse: Callable[[bytes], T]) -> T:
    """Parse the file. This raises OSError, also for a file that is too large, or ValueError."""
    content = bytearray()
    try:
        with path.open("rb") as file:
            while chunk := file.read(1 << 20):  # a pipe has no size to ask for
                content += chunk
                if len(content) > MAX_BYTES:
                    raise OSError(errno.EFBIG, f"it is over {MAX_BYTES >> 20} MiB")
        return parse(bytes(content))
    except MemoryError:
        raise OSError(errno.ENOMEM, "it does not fit in memory") from None
    except RecursionError:
        raise ValueError("its values nest too deep") from None


def _own_stream(path: Path) -> int | None:
    """Return the descriptor of our own output that the path leads to, as /dev/stdout does."""
    for stream in (1, 2):
        with contextlib.suppress(OSError):
            if os.path.samestat(path.stat(), os.fstat(stream)):
                return stream
    return None
