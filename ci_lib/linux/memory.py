"""Makes a process cheaper to fork."""

from __future__ import annotations

import ctypes
from pathlib import Path

from ci_lib.linux.processes import libc

_MADV_COLLAPSE = 25


def use_huge_pages() -> None:
    """Most of a fork, and of the child's exit, is counting references to pages; huge ones count at once.

    It changes only memory that is in use already. Before Linux 6.1 it does nothing.
    """
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, permissions, _, _, _, *name = line.split()
        if permissions == "rw-p" and name in ([], ["[heap]"]):
            start, end = (int(address, 16) for address in span.split("-"))
            libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), _MADV_COLLAPSE)
