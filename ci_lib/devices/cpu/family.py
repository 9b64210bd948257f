"""The CPU over gloo: no devices to lease, and any number of ranks."""

from __future__ import annotations

from types import MappingProxyType

from ci_lib.devices.family import Family


class Cpu(Family):
    name = device_type = image = "cpu"
    backend = "gloo"
    uses_devices = False
    known_names = ("cpu",)
    # TP is TensorPipe, which torch's RPC uses.
    interface_variables = ("GLOO_SOCKET_IFNAME", "TP_SOCKET_IFNAME")
    loopback_env = MappingProxyType(dict.fromkeys(interface_variables, "lo"))
    peer_gone = (r"gloo/transport/.*(Read|Write|writev) ",)


FAMILY = Cpu()
