"""Points a file descriptor elsewhere for a while, so that native code follows too."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator


@contextlib.contextmanager
def redirected(fd: int, to: int) -> Iterator[None]:
    earlier = os.dup(fd)
    os.dup2(to, fd)
    try:
        yield
    finally:
        os.dup2(earlier, fd)
        os.close(earlier)
