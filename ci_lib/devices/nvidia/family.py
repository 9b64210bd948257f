"""NVIDIA GPUs over NCCL."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from types import MappingProxyType

from ci_lib.devices.family import Access, Explanation, Family
from ci_lib.devices.nvidia import nvidia_smi
from ci_lib.devices.nvidia.nvidia_smi import Gpu
from ci_lib.devices.vendor_tool import find_tool, run_tool
from ci_lib.model.errors import InfrastructureError, UsageError
from ci_lib.model.hardware.devices import Device

_TOOL_PLACES = ("/usr/bin", "/usr/local/nvidia/bin", "/usr/lib/wsl/lib")

_BRANDS = r"(nvidia|tesla|quadro|grid|geforce|rtx|gtx|titan)"
_MODEL = r"g?[abhlptv]\d{1,4}[a-z]?"  # such as A100, L40S or GH200

_STILL_TAKEN = "busy or unavailable"
# By the words that CUDA and NCCL print: the remedy, and whether the machine is to blame.
_ERRORS = {
    "uncorrectable ECC error": ("The GPU's memory is faulty. Reset it, or take it out of service.", True),
    _STILL_TAKEN: ("Another process holds the GPU. Retry once it has left.", True),
    "driver version is insufficient": ("The driver is too old for this CUDA. Update the host's.", False),
    "Duplicate GPU detected": ("Two ranks chose one GPU. Set each rank's device from LOCAL_RANK.", False),
    "Error while creating shared memory segment": (
        "/dev/shm is too small. Raise Docker's --shm-size.",
        False,
    ),
}


class Nvidia(Family):
    name = device_type = image = "cuda"
    backend = "nccl"
    mask_variable = "CUDA_VISIBLE_DEVICES"
    tool = "nvidia-smi"
    name_shape = rf"{_BRANDS}\b|\*(.*\W)?({_BRANDS}|({_MODEL}|[2-5]0[5-9]0|\d+GB)\b)"
    loopback_env = MappingProxyType({"NCCL_SOCKET_IFNAME": "lo"})
    peer_gone = ("remote process exited", "ncclRemoteError")
    runtime = "nvidia"

    def __init__(self, dev: Path = Path("/dev")) -> None:
        self._dev = dev
        self._driver: str | None = None

    def is_present(self) -> bool:
        return bool(find_tool("nvidia-smi", _TOOL_PLACES)) or any(self._dev.glob("nvidia[0-9]*"))

    def devices(self) -> tuple[Device, ...]:
        mask = os.environ.get(self.mask_variable)
        if mask in ("", "-1", "NoDevFiles") or not self.is_present():
            return ()
        tool = find_tool("nvidia-smi", _TOOL_PLACES)
        if not tool:
            raise InfrastructureError(
                f"{self._dev} has NVIDIA devices, but nvidia-smi is not on PATH. Add its folder to PATH; "
                "in a container, add `utility` to NVIDIA_DRIVER_CAPABILITIES."
            )
        reply = run_tool(tool, *nvidia_smi.GPU_QUERY)
        if "No devices were found" in reply.text:
            return ()
        gpus = reply.read(nvidia_smi.parse_gpus)
        self._driver = gpus[0].driver
        busy = run_tool(tool, *nvidia_smi.PROCESS_QUERY).read(nvidia_smi.parse_busy)
        return tuple(
            Device(
                gpu.index, gpu.name, healthy=not gpu.fault, busy=gpu.uuid in busy, health=gpu.fault or "OK"
            )
            for gpu in (gpus if mask is None else _within(mask, gpus))
        )

    def versions(self) -> dict[str, str]:
        return {"driver": self._driver} if self._driver else {}

    def gang_env(self, devices: Sequence[int], base_port: int, logs: Path) -> dict[str, str]:
        # Left alone, CUDA counts from the fastest GPU, and nvidia-smi by bus.
        return {**super().gang_env(devices, base_port, logs), "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}

    def container_access(self, numbers: Sequence[str], runtimes: Collection[str], host: Path) -> Access:
        return Access(gpus=tuple(numbers), env={"NVIDIA_VISIBLE_DEVICES": ",".join(numbers)})

    def guess_name(self, pattern: str) -> str | None:
        if pattern.lower() in ("gpu", "cuda"):
            return "NVIDIA*"
        return f"*{pattern}*" if re.fullmatch(_MODEL, pattern, re.IGNORECASE) else None

    def explain(self, text: str) -> Explanation | None:
        words = min((words for words in _ERRORS if words in text), key=text.index, default=None)
        if words is None:
            return None
        remedy, infrastructure = _ERRORS[words]
        return Explanation(f'NVIDIA error "{words}": {remedy}', infrastructure, words == _STILL_TAKEN)


FAMILY = Nvidia()


def _within(mask: str, gpus: Sequence[Gpu]) -> list[Gpu]:
    """Reads the mask as CUDA does: indices or starts of UUIDs, up to the first entry that names no GPU."""
    chosen: set[Gpu] = set()
    for word in map(str.strip, mask.split(",")):
        named = [
            gpu
            for gpu in gpus
            if word == str(gpu.index) or (word[:4] == "GPU-" and gpu.uuid.startswith(word))
        ]
        if len(named) != 1:
            break
        chosen.update(named)
    if not chosen:
        raise UsageError(
            f"{Nvidia.mask_variable} is {mask!r}, which names no whole GPU. "
            f"Use UUIDs or indices; here those are {','.join(str(gpu.index) for gpu in gpus)}."
        )
    return [gpu for gpu in gpus if gpu in chosen]
