"""Keeps the C library from asking a name server about loopback."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator

from ci_lib.linux.processes import libc


@contextlib.contextmanager
def without_name_servers() -> Iterator[None]:
    """Torch's store looks up the name of each peer, as ::ffff:127.0.0.1, which no hosts file lists.

    So every rank asks the name server, and waits 5 s or more whenever that does not answer. The setting
    is the whole process's, so it is left alone if another thread might want a name meanwhile.
    """
    configure = getattr(libc, "__nss_configure_lookup", None)  # glibc's
    if configure is None or threading.active_count() > 1:
        yield
        return
    sources = _sources()
    configure(b"hosts", b"files myhostname" if b"myhostname" in sources else b"files")
    try:
        yield
    finally:
        configure(b"hosts", sources)


def _sources() -> bytes:
    with contextlib.suppress(OSError), open("/etc/nsswitch.conf", "rb") as file:
        for line in file:
            database, _, sources = line.partition(b"#")[0].partition(b":")
            if database.strip() == b"hosts":
                return sources.strip()
    return b"files dns"
