"""Keeps Python's sockets of two gangs apart when both use one fixed port of this host."""

from __future__ import annotations

import contextlib
from types import ModuleType
from typing import Any

from ci_lib.linux import gang_env
from ci_lib.model.ipc.gang_files import PORTS_VARIABLE

_THIS_HOST = ("", "0.0.0.0", "::", "::1", "127.0.0.1", "localhost")


def map_socket_ports(module: ModuleType) -> None:
    bare = module.SocketType
    asked_for: dict[int, int] = {}

    def is_watched(sock: Any) -> bool:
        is_tcp = sock.family in (module.AF_INET, module.AF_INET6) and sock.type == module.SOCK_STREAM
        return is_tcp and PORTS_VARIABLE in gang_env.variables

    def mapped(sock: Any, address: Any, is_server: bool = False) -> Any:
        with contextlib.suppress(Exception):  # the real call says what is wrong with an address
            if is_watched(sock) and 0 < address[1] < 65536 and address[0] in _THIS_HOST:
                from ci_lib.ports import table

                port = table.for_socket(address[1], is_server)
                asked_for[port] = address[1]
                return (address[0], port, *address[2:])
        return address

    def as_asked(sock: Any, address: Any) -> Any:
        if asked_for and is_watched(sock):
            return (address[0], asked_for.get(address[1], address[1]), *address[2:])
        return address

    def bind(self: Any, address: Any) -> None:
        bare.bind(self, mapped(self, address, is_server=True))
        if is_watched(self) and address[1] == 0:
            from ci_lib.ports import table

            table.note_chosen(bare.getsockname(self)[1])

    module.socket.bind = bind
    module.socket.connect = lambda self, address: bare.connect(self, mapped(self, address))
    module.socket.connect_ex = lambda self, address: bare.connect_ex(self, mapped(self, address))
    module.socket.getsockname = lambda self: as_asked(self, bare.getsockname(self))
    module.socket.getpeername = lambda self: as_asked(self, bare.getpeername(self))
