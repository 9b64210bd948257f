"""Moves the ports of torch's `TCPStore` onto the gang's lease.

`env://`, `tcp://`, RPC and a nested torchrun all make their stores through that one class.
"""

from __future__ import annotations

import contextlib
import ipaddress
import socket
from types import ModuleType
from typing import Any

from ci_lib.linux import gang_env
from ci_lib.linux.clock import monotonic, sleep
from ci_lib.linux.resolver import without_name_servers
from ci_lib.model.ipc.gang_files import PORTS_VARIABLE
from ci_lib.ports import table, usage

_SERVER_WAIT_SECONDS = 1.0
_LOOPBACK = ("127.0.0.1", "localhost")


def map_store_ports(module: ModuleType) -> None:
    store = module.TCPStore
    init, port_of = store.__init__, store.port
    asked_for: dict[int, int] = {}

    def mapped_init(self: Any, *args: Any, **kwargs: Any) -> None:
        given = {**dict(zip(("host_name", "port", "world_size", "is_master"), args)), **kwargs}
        port = given.get("port")
        if gang_env.first_node():  # other nodes would not know of a move
            if (
                not given.get("is_master")
                and isinstance(port, int)
                and _is_this_host(str(given.get("host_name")))
            ):
                _await_server(port)
        elif isinstance(port, int) and port and PORTS_VARIABLE in gang_env.variables:
            is_server = bool(given.get("is_master"))
            if is_server or _is_this_host(str(given.get("host_name"))):
                moved = table.for_store(port)
                asked_for[moved] = port
                if "port" in kwargs:
                    kwargs["port"] = moved
                else:
                    args = (args[0], moved, *args[2:])
                if not is_server:
                    _await_server(moved)
        needs_no_name = given.get("host_name") in (*_LOOPBACK, gang_env.first_node())
        with without_name_servers() if needs_no_name else contextlib.nullcontext():
            init(self, *args, **kwargs)

    def original_port(self: Any) -> Any:
        port = port_of.fget(self)
        return asked_for.get(port, port)

    mapped_init.__wrapped__ = init  # type: ignore[attr-defined]
    store.__init__, store.port = mapped_init, property(original_port)


def _is_this_host(host: str) -> bool:
    try:
        for family, _, _, _, address in socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM):
            if not ipaddress.ip_address(address[0]).is_loopback:
                with socket.socket(family) as probe:
                    probe.bind(address)
            return True
    except (OSError, ValueError):
        return False
    return False


def _await_server(port: int) -> None:
    """A client that comes too early would sleep for half a second before it tried again."""
    deadline = monotonic() + _SERVER_WAIT_SECONDS
    while usage.is_free(port) and monotonic() < deadline:
        sleep(0.002)
