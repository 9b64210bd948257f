"""Ports for a test's own servers."""

from __future__ import annotations

import contextlib
import json
import os
import socket
from typing import Any

from ci_lib.model.ipc.gang_files import FIRST_NODE_VARIABLE, PORTS_VARIABLE
from ci_lib.ports.blocks import PortBlock


def spare_ports(store: Any) -> tuple[int, ...]:
    if base := os.environ.get(FIRST_NODE_VARIABLE, "").rpartition(":")[2] or os.environ.get(PORTS_VARIABLE):
        return tuple(PortBlock(int(base)).spare)
    # Another launcher leases nothing. The first rank to ask picks ports that are free for now.
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in PortBlock(0).spare]
        free = [held.getsockname()[1] for held in sockets]
    return tuple(json.loads(store.compare_set("ports", "", json.dumps(free))))
