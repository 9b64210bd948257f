"""Which network interface has an address. Gloo takes only an interface's name."""

from __future__ import annotations

import ctypes
import ipaddress
import socket

from ci_lib.linux.processes import libc

_PLACES = {socket.AF_INET: slice(4, 8), socket.AF_INET6: slice(8, 24)}  # within a `sockaddr`


class _Entry(ctypes.Structure):
    """These are the first fields of a `struct ifaddrs`."""

    _fields_ = (
        ("next", ctypes.c_void_p),
        ("name", ctypes.c_char_p),
        ("flags", ctypes.c_uint),
        ("address", ctypes.c_void_p),
    )


def interface_of(address: str) -> str:
    wanted, first = ipaddress.ip_address(address.partition("%")[0]).packed, ctypes.c_void_p()
    if libc.getifaddrs(ctypes.byref(first)):
        raise OSError(ctypes.get_errno(), "cannot list the network interfaces")
    try:
        pointer = first.value
        while pointer:
            entry = _Entry.from_address(pointer)
            place = entry.address and _PLACES.get(ctypes.c_ushort.from_address(entry.address).value)  # type: ignore[call-overload]
            if place and ctypes.string_at(entry.address, place.stop)[place] == wanted:
                return str(entry.name.decode())
            pointer = entry.next
    finally:
        libc.freeifaddrs(first)
    return "lo"  # which has all of 127.0.0.0/8, and lists one address
