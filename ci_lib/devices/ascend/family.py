"""Ascend NPUs over HCCL."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import count, takewhile
from pathlib import Path
from types import MappingProxyType

from ci_lib.devices.ascend import cann, containers, error_codes, names, npu_smi, pairings
from ci_lib.devices.ascend.npu_smi import Chip
from ci_lib.devices.family import Access, Explanation, Family
from ci_lib.devices.vendor_tool import find_tool, run_tool
from ci_lib.model.errors import InfrastructureError, UsageError, closest
from ci_lib.model.hardware import emulation
from ci_lib.model.hardware.devices import Device

_TOOL_PLACES = ("/usr/local/bin", "/usr/local/sbin", "/usr/local/Ascend/driver/tools")
_USABLE = ("OK", "Warning")  # a Warning is a minor alarm, and the chip still computes
_HCCL_PORTS = 32
_RING = 4  # first-generation chips are linked as 0 to 3, and 4 to 7


class Ascend(Family):
    name = device_type = "npu"
    backend = "hccl"
    plugins = ("torch_npu",)
    mask_variable = "ASCEND_RT_VISIBLE_DEVICES"
    tool = "npu-smi info"
    name_shape, known_names, groups, product_names = "ascend", names.KNOWN, names.GROUPS, ("A2", "A3")
    cache_variables = ("ASCEND_CACHE_PATH", "ACL_OP_COMPILER_CACHE_DIR")
    world_variables = ("RANK_TABLE_FILE",)  # torch_npu would wait for all the ranks of that table
    # A killed process loses what it has buffered. CANN's own crash handler starts a thread in every forked
    # process, and a process with two threads cannot make a user namespace.
    plugin_env = MappingProxyType({"ASCEND_LOG_SYNC_SAVE": "1", "ASCEND_COREDUMP_SIGNAL": "none"})
    log_variable = "ASCEND_PROCESS_LOG_PATH"
    log_line = r"\[(?P<level>[A-Z]+)\] ?\w+\((?P<pid>\d+),"
    loopback_env = MappingProxyType({"HCCL_SOCKET_IFNAME": "lo", "HCCL_IF_IP": None})
    peer_gone = (r"\bEI000[26]\b",)
    import_advice = "Source CANN's set_env.sh first."
    native_variables = ("HCCL_*", "ACL_*", "NPU_[!V]*", "ASCEND_[!RV]*", "TASK_QUEUE_*", "INF_NAN_*")
    image, runtime, uses_default_cell = "ascend", containers.RUNTIME, True
    container_options = "-e ASCEND_VISIBLE_DEVICES"

    def __init__(self, dev: Path = Path("/dev")) -> None:
        self._dev = dev
        self._full_names: dict[str, str] = {}
        self._driver: str | None = None

    def is_present(self) -> bool:
        return bool(find_tool("npu-smi", _TOOL_PLACES) or self._nodes())

    def devices(self) -> tuple[Device, ...]:
        mask = os.environ.get(self.mask_variable)
        if mask in ("", "-1") or not self.is_present():
            return ()
        tool = find_tool("npu-smi", _TOOL_PLACES)
        if not tool:
            raise InfrastructureError(
                f"{self._dev}/davinci{self._nodes()[0]} exists, but npu-smi is not on PATH. Add its folder "
                "to PATH; in a container, mount the host's /usr/local/bin/npu-smi and /usr/local/dcmi."
            )
        chips = self._chips(tool)
        numbered = sorted(zip(_logical_ids(tool, chips), chips), key=lambda pair: pair[0])
        nodes = self._nodes()
        devices = []
        for position, (logical_id, chip) in enumerate(numbered):
            node = _physical_id(chip, nodes[position] if len(nodes) == len(chips) else None)
            devices.append(
                Device(
                    id=logical_id,
                    name=self._name(tool, chip),
                    healthy=chip.health in _USABLE,
                    busy=bool(chip.pids) or chip.megabytes > _idle_megabytes(chip),
                    physical_id=None if node == logical_id else node,
                    health=chip.health or "",
                )
            )
        return tuple(devices) if mask is None or not devices else _within(mask, devices)

    def versions(self) -> dict[str, str]:
        # Containers often lack the driver's own file, so npu-smi's banner serves too.
        driver = self._driver if _is_emulated() else cann.driver_version() or self._driver
        return {**({"driver": driver} if driver else {}), **cann.cann_versions()}

    def version_problems(self, versions: Mapping[str, str]) -> Iterable[str]:
        return pairings.problems(versions)

    def gang_env(self, devices: Sequence[int], base_port: int, logs: Path) -> dict[str, str]:
        env = {**super().gang_env(devices, base_port, logs), "HCCL_IF_BASE_PORT": str(base_port)}
        # An inherited range would override the base port, and every gang would share it.
        if os.environ.get("HCCL_HOST_SOCKET_PORT_RANGE", "auto") != "auto":
            env["HCCL_HOST_SOCKET_PORT_RANGE"] = f"{base_port}-{base_port + _HCCL_PORTS - 1}"
        return env

    def linked(self, devices: Sequence[Device], count: int) -> list[Sequence[Device]]:
        if count > _RING or not any(device.name in names.FIRST_GENERATION for device in devices):
            return [devices]
        rings = dict.fromkeys(device.number // _RING for device in devices)
        return [[device for device in devices if device.number // _RING == ring] for ring in rings]

    def can_join(self, device: Device, count: int) -> bool:
        if names.is_virtual(device.name):
            return count == 1
        return device.name not in names.FIRST_GENERATION or count in (1, 2, 4, 8)

    def limitation_of(self, device: Device) -> str:
        if not names.is_virtual(device.name):
            return ""
        return "is a virtual NPU, on which HCCL does not work. For tests with collectives, use whole chips."

    def explain(self, text: str) -> Explanation | None:
        return error_codes.explain(text)

    def container_access(self, keys: Sequence[str], runtimes: Collection[str], host: Path) -> Access:
        return containers.access(keys, self.runtime in runtimes, host)

    def guess_name(self, pattern: str) -> str | None:
        if pattern[:1].isdigit() and pattern.lower() not in names.MEANT:
            return closest(f"Ascend{pattern}", (*names.GROUPS, *names.KNOWN))
        return names.MEANT.get(pattern.lower())

    def remark_on(self, name: str) -> str:
        return "`npu-smi info -t board` did not give the full name" if name in names.SHORT else ""

    def image_chip(self, name: str) -> str | None:
        if name.lower() == "ascend910b":
            return "910b"  # Also a first-generation chip's full name, but nearly everyone means A2 by it.
        words = {
            next((w for group, w in names.IMAGE_CHIPS.items() if self.matches(group, chip)), None)
            for chip in self.known_matches(name) or [name]
        }
        return words.pop() if len(words) == 1 else None

    def _nodes(self) -> list[int]:
        if _is_emulated():
            return []
        numbers = (path.name.removeprefix("davinci") for path in self._dev.glob("davinci*"))
        return sorted(int(number) for number in numbers if number.isdecimal())

    def _chips(self, tool: str) -> tuple[Chip, ...]:
        reply = run_tool(tool, "info")
        if "There is no NPU card" in reply.text:
            return ()
        if explanation := error_codes.explain(reply.text):
            raise reply.error(f"`{reply.command}` failed. {explanation.line}")
        self._driver = npu_smi.driver_version(reply.text)
        return reply.read(npu_smi.parse_info)

    def _name(self, tool: str, chip: Chip) -> str:
        """Ask one board for each short name: the tool is slow, and a host's chips are alike."""
        name = npu_smi.torch_name(chip.name)
        if name in names.SHORT and name not in self._full_names:
            self._full_names[name] = name  # family gates work with this, should the board not answer
            which = ("-i", str(chip.card)) + (() if chip.number is None else ("-c", str(chip.number)))
            with contextlib.suppress(InfrastructureError):
                self._full_names[name] = run_tool(tool, "info", "-t", "board", *which).read(
                    npu_smi.parse_board
                )
        return self._full_names.get(name, name)


FAMILY = Ascend()


def _is_emulated() -> bool:
    """Then the host's own driver and device nodes say nothing about the chips."""
    return emulation.VARIABLE in os.environ


def _idle_megabytes(chip: Chip) -> int:
    """Idle chips show up to 1.7 GB on a 310P, 3.6 GB on a 310B, A2 or A3, and 5.3 GB on a 950. This adds a margin."""
    name = npu_smi.torch_name(chip.name)
    return 3000 if name.startswith("Ascend310P") else 7000 if name.startswith("Ascend950") else 5000


def _logical_ids(tool: str, chips: Sequence[Chip]) -> list[int]:
    printed = [chip.logical_id for chip in chips if chip.logical_id is not None]
    if len(printed) == len(chips):
        return printed
    # Chips count in the order listed, unless one that failed to start has dropped out of the numbering.
    if any(chip.health == "UNKNOWN" for chip in chips):
        with contextlib.suppress(InfrastructureError):
            mapping = run_tool(tool, "info", "-m").read(npu_smi.parse_mapping)
            ids = {(chip.card, chip.number): chip.logical_id for chip in mapping}
            spare = (number for number in count() if number not in ids.values())
            known = (ids.get((chip.card, chip.number)) for chip in chips)
            return [next(spare) if number is None else number for number in known]
    return list(range(len(chips)))


def _physical_id(chip: Chip, node: int | None) -> int | None:
    """`node` is the device node in this chip's position, if there is a node for each chip."""
    if chip.physical_id is not None:
        return chip.physical_id
    if node is not None:
        return node
    return chip.card if chip.logical_id is None else None  # on 910 and A2 servers a card is one chip


def _within(mask: str, devices: Sequence[Device]) -> tuple[Device, ...]:
    """Read the mask as the runtime does: up to the first entry that is not the id of a chip."""
    by_id = {str(device.id): device for device in devices}
    chosen = tuple(by_id[word] for word in takewhile(by_id.__contains__, mask.split(",")))
    if not chosen or any(earlier.id >= later.id for earlier, later in zip(chosen, chosen[1:])):
        raise UsageError(
            f"{Ascend.mask_variable} is {mask!r}, which leaves the runtime with no chip. "
            f"It takes logical ids in ascending order; here they are {','.join(by_id)}."
        )
    return chosen
