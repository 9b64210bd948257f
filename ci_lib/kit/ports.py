"""Ports for a test's own servers."""

from __future__ import annotations

import contextlib
import json
import os
import socket
from typing import Any

from ci_lib.model.hardware.ports import PortBlock
from ci_lib.model.ipc.gang_files import PORTS_VARIABLE


def spare_ports(store: Any) -> tuple[int, ...]:
    if PORTS_VARIABLE in os.environ:
        return tuple(PortBlock(int(os.environ[PORTS_VARIABLE])).spare)
    # Another launcher leases nothing. The first rank to ask picks ports that are free for now.
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in PortBlock(0).spare]
        free = [held.getsockname()[1] for held in sockets]
    return tuple(json.loads(store.compare_set("ports", "", json.dumps(free))))
