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
    default_env = MappingProxyType({"GLOO_SOCKET_IFNAME": "lo", "TP_SOCKET_IFNAME": "lo"})
    loopback_env = default_env
    peer_gone = (r"gloo/transport/.*(Read|Write|writev) ",)


FAMILY = Cpu()
