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
# Such as A100, L40S, GH200 or T4. A2, A3 and A5 are Ascend's product lines.
_MODEL = r"(?:g?[abhlptv]\d{2,4}|[lpt]4)[a-z]?"
_IDLE_MEGABYTES = 2048  # with a margin: older drivers count what they reserve as used
_MOST_GPUS = 64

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
    name_shape = rf"({_BRANDS}|{_MODEL})\b|\*(.*\W)?({_BRANDS}|({_MODEL}|[2-5]0[5-9]0|\d+GB)\b)"
    loopback_env = MappingProxyType({"NCCL_SOCKET_IFNAME": "lo"})
    peer_gone = ("remote process exited", "ncclRemoteError")
    native_variables = ("NCCL_*", "CUBLAS_*", "CUDNN_*", "CUDA_[!V]*")
    runtime = "nvidia"
    container_options = "--gpus all -e CUDA_VISIBLE_DEVICES"

    def __init__(self, dev: Path = Path("/dev")) -> None:
        self._dev = dev
        self._driver: str | None = None
        self._uuids: dict[int, str] = {}  # by index, on a host where CUDA does not count as nvidia-smi does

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
        installed = _query_gpus(tool)
        answering = [gpu for gpu in installed if gpu.uuid]
        if not answering:
            return ()
        self._driver = answering[0].driver
        gpus = _visible(tool, installed, mask)
        is_irregular = any(gpu.is_split or not gpu.uuid for gpu in installed)
        self._uuids = {gpu.index: gpu.uuid for gpu in gpus} if is_irregular else {}
        which = ",".join(str(gpu.index) for gpu in answering)
        running = run_tool(tool, *nvidia_smi.PROCESS_QUERY, f"--id={which}").read(nvidia_smi.parse_busy)
        return tuple(
            Device(
                gpu.index,
                gpu.name or answering[0].name,  # a lost GPU must not shut the gates for its neighbours
                healthy=not gpu.fault,
                busy=gpu.uuid in running or _has_hidden_user(gpu),
                health=gpu.fault or "OK",
                uuid=gpu.uuid,
            )
            for gpu in gpus
        )

    def versions(self) -> dict[str, str]:
        return {"driver": self._driver} if self._driver else {}

    def gang_env(self, devices: Sequence[int], base_port: int, logs: Path) -> dict[str, str]:
        # Left alone, CUDA counts from the fastest GPU, and nvidia-smi by bus.
        env = {**super().gang_env(devices, base_port, logs), "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
        if self._uuids:  # only then, since many programs expect numbers in the mask
            env[self.mask_variable] = ",".join(self._uuids[index] for index in sorted(devices))
        return env

    def limitation_of(self, device: Device) -> str:
        if not device.uuid.startswith("MIG-"):
            return ""
        return "is a MIG instance. NCCL cannot join those, so only this one is used. For more ranks, use whole GPUs."

    def container_access(self, keys: Sequence[str], runtimes: Collection[str], host: Path) -> Access:
        return Access(gpus=tuple(keys), env={"NVIDIA_VISIBLE_DEVICES": ",".join(keys)})

    def matches(self, pattern: str, name: str) -> bool:
        """A pattern may also be some whole words of the name, as H100 is of NVIDIA H100 80GB HBM3."""
        words = re.search(rf"\b{re.escape(pattern)}\b", name, re.IGNORECASE)
        return super().matches(pattern, name) or bool(words and self.owns(name))

    def overlap(self, first: str, second: str) -> bool:
        """A model alone stands for a name that begins with the brand."""
        names = (first, second, f"NVIDIA {first}", f"NVIDIA {second}")
        return any(self.matches(first, name) and self.matches(second, name) for name in names)

    def guess_name(self, pattern: str) -> str | None:
        return "NVIDIA*" if pattern.lower() in ("gpu", "cuda") else None

    def explain(self, text: str) -> Explanation | None:
        words = min((words for words in _ERRORS if words in text), key=text.index, default=None)
        if words is None:
            return None
        remedy, infrastructure = _ERRORS[words]
        return Explanation(f'NVIDIA error "{words}": {remedy}', infrastructure, words == _STILL_TAKEN)


FAMILY = Nvidia()


def _query_gpus(tool: str) -> Sequence[Gpu]:
    reply = run_tool(tool, *nvidia_smi.GPU_QUERY)
    if nvidia_smi.LOST not in reply.text:
        return () if nvidia_smi.NO_DEVICES in reply.text else reply.read(nvidia_smi.parse_gpus)
    # Once a GPU is lost, some drivers list no other one, unless they are asked about each in turn.
    gpus: list[Gpu] = []
    for index in range(_MOST_GPUS):
        single = run_tool(tool, *nvidia_smi.GPU_QUERY, f"--id={index}")
        if nvidia_smi.LOST in single.text:
            gpus.append(Gpu(index, fault="that it is lost"))
        elif nvidia_smi.NO_DEVICES in single.text:
            break
        else:
            gpus += single.read(nvidia_smi.parse_gpus)
    if not any(gpu.uuid for gpu in gpus):
        raise reply.error("No GPU answers nvidia-smi. Reset them, or restart the host.")
    return gpus


def _visible(tool: str, installed: Sequence[Gpu], mask: str | None) -> Sequence[Gpu]:
    """Return the whole GPUs within the mask, or else its first MIG instance: NCCL cannot join several."""
    instances: Sequence[Gpu] = ()
    if split := [gpu.index for gpu in installed if gpu.is_split]:
        instances = nvidia_smi.parse_instances(run_tool(tool, *nvidia_smi.INSTANCE_QUERY).text)
    whole = [gpu for gpu in installed if not gpu.is_split]
    if not whole and not instances:
        raise InfrastructureError(
            f"GPU {split[0]} is in MIG mode, and has no instance that this process may use. "
            "Ask for an instance or a whole GPU. To test on the CPU, use the gloo backend."
        )
    if mask is not None:
        named = _named_by(mask, [*whole, *instances])
        whole, instances = [gpu for gpu in whole if gpu in named], named
    return whole or instances[:1]


def _named_by(mask: str, gpus: Sequence[Gpu]) -> list[Gpu]:
    """Read the mask as CUDA does: indices or starts of UUIDs, up to the first entry that names no GPU."""
    chosen = []
    for word in map(str.strip, mask.split(",")):
        is_uuid = word.startswith(("GPU-", "MIG-"))
        named = [gpu for gpu in gpus if (gpu.uuid.startswith(word) if is_uuid else word == str(gpu.index))]
        if not named or (is_uuid and len(named) > 1):
            break
        chosen.append(named[0])
    if not chosen:
        indices = ",".join(dict.fromkeys(str(gpu.index) for gpu in gpus))
        raise UsageError(
            f"{Nvidia.mask_variable} is {mask!r}, which names no GPU. "
            f"Use the UUIDs that `nvidia-smi -L` shows, or indices; here those are {indices}."
        )
    return chosen


def _has_hidden_user(gpu: Gpu) -> bool:
    """A container is not shown the processes of other containers, but it sees the memory that they use."""
    return gpu.megabytes > _IDLE_MEGABYTES and not gpu.has_display
