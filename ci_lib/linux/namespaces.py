"""A network with nothing but loopback. It needs no privileges."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import fcntl
import os
import socket
import struct
from collections.abc import Iterator
from pathlib import Path

from ci_lib.linux.processes import libc
from ci_lib.model.errors import UsageError

_CLONE_NEWUSER, _CLONE_NEWNET = 0x10000000, 0x40000000
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 0x1
_CAPABILITY_VERSION = 0x20080522


def enter_private_network() -> None:
    try:
        with _unshared(_CLONE_NEWNET), socket.socket() as control:
            fcntl.ioctl(control, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    except OSError as error:
        if error.errno == errno.EINVAL and len(os.listdir("/proc/self/task")) > 1:
            raise UsageError(
                "a library has started a thread in a forked process, so that cannot make a network namespace. "
                "CANN does, unless ASCEND_COREDUMP_SIGNAL is `none`. Or remove `private_network` from the suite."
            ) from None
        raise UsageError(
            f"the kernel refuses a network namespace ({error.strerror}), as it does in a default Docker "
            "container. Remove `private_network` from the suite: torch's store ports are isolated without it."
        ) from None


@contextlib.contextmanager
def _unshared(kind: int) -> Iterator[None]:
    """An ordinary user has the privileges of a new user namespace only until the block ends."""
    user, group = os.geteuid(), os.getegid()
    if libc.unshare(kind) == 0:
        yield
        return
    _check(libc.unshare(_CLONE_NEWUSER | kind))
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
    Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    yield
    if user:
        _check(libc.capset(struct.pack("Ii", _CAPABILITY_VERSION, 0), bytes(24)))


def _check(result: int) -> None:
    if result != 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
