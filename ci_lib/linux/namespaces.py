"""A network with nothing but loopback, and a folder whose new entries are private. Neither needs privileges."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import fcntl
import os
import socket
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path

from ci_lib.linux.processes import libc
from ci_lib.model.errors import UsageError

_CLONE_NEWNS, _CLONE_NEWUSER, _CLONE_NEWNET = 0x20000, 0x10000000, 0x40000000
_MS_BIND, _MS_REC, _MS_SLAVE = 0x1000, 0x4000, 0x80000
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


def cover_folder(folder: str, cover: str, names: Iterable[str]) -> None:
    """For this process and its descendants, `cover` takes the place of `folder`, with these of its entries.

    `cover` must hold an empty file or folder for each. Never call this where there are devices: Ascend's
    driver takes a new mount namespace for another container.
    """
    with _unshared(_CLONE_NEWNS):
        _mount("none", "/", _MS_REC | _MS_SLAVE)
        # In this order, nothing that removes `cover` can reach the project's files through it.
        covered = os.open(folder, os.O_PATH)
        _mount(cover, folder, _MS_BIND | _MS_REC)
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                _mount(f"/proc/self/fd/{covered}/{name}", f"{folder}/{name}", _MS_BIND | _MS_REC)
        os.close(covered)
    os.chdir(folder)


def can_cover(folder: str) -> bool:
    """Root in a user namespace would lose its rights to other users' files, so that does not count."""
    pid = os.fork()
    if pid == 0:
        code = 1
        try:
            if os.geteuid() or libc.unshare(_CLONE_NEWNS) == 0:
                cover_folder(folder, folder, ())
                code = 0
        finally:
            os._exit(code)
    return os.waitpid(pid, 0)[1] == 0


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


def _mount(source: str, target: str, flags: int) -> None:
    _check(libc.mount(os.fsencode(source), os.fsencode(target), None, ctypes.c_ulong(flags), None))


def _check(result: int) -> None:
    if result != 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
