"""A network namespace with nothing but loopback."""

from __future__ import annotations

import ctypes
import fcntl
import os
import socket
import struct
from pathlib import Path

from ci_lib.linux.processes import libc
from ci_lib.model.errors import UsageError

_CLONE_NEWUSER, _CLONE_NEWNET = 0x10000000, 0x40000000
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 0x1


def enter_private_network() -> None:
    """Leaves the mount namespace alone: Ascend's driver takes a new one for another container."""
    user, group = os.getuid(), os.getgid()
    try:
        if libc.unshare(_CLONE_NEWNET) != 0:
            if libc.unshare(_CLONE_NEWUSER | _CLONE_NEWNET) != 0:
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
            Path("/proc/self/setgroups").write_text("deny")
            Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
            Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
        with socket.socket() as control:
            fcntl.ioctl(control, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    except OSError as error:
        raise UsageError(
            f"the kernel refuses a network namespace ({error.strerror}), as it does in a default Docker "
            "container. Remove `private_network` from the suite: torch's store ports are isolated without it."
        ) from None
