"""What ci_lib needs to know about one vendor's hardware.

To add a family, make a folder beside this file. Its `family.py` sets `FAMILY` to an instance of a
subclass, which overrides what differs from the defaults here.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import ClassVar

from ci_lib.model.hardware.devices import Device
from ci_lib.model.mounts import Mount


@dataclass(frozen=True)
class Explanation:
    line: str  # the error, what it means and what to do
    infrastructure: bool  # the machine is to blame, so a retry may help
    is_still_taken: bool = False  # by a process that has ended, so the device will work in a while


@dataclass(frozen=True)
class Access:
    """What a container needs from its host to use some devices."""

    nodes: tuple[str, ...] = ()  # host:container
    groups: tuple[str, ...] = ()  # that own the nodes
    mounts: tuple[Mount, ...] = ()
    gpus: tuple[str, ...] = ()
    runtime: str | None = None
    env: dict[str, str] = field(default_factory=dict)


class Family:
    # A family needs these, `devices`, and `name_shape` or `known_names`. All the rest is optional.
    name: ClassVar[str]  # also names the lock files of its devices, so it never changes
    backend: ClassVar[str]  # of torch.distributed; several families may share one
    device_type: ClassVar[str]  # as in torch.device
    plugins: ClassVar[tuple[str, ...]] = ()  # the modules that teach torch this device type
    mask_variable: ClassVar[str] = ""  # hides the devices that it does not list

    tool: ClassVar[str] = ""  # the command that shows who is using a device
    uses_devices: ClassVar[bool] = True  # if not, there is nothing to lease, and any number of ranks can run

    # The names of its devices
    name_shape: ClassVar[str] = "(?!)"  # a regular expression for the start of a name or a glob
    known_names: ClassVar[tuple[str, ...]] = ()  # with none, every name of that shape is accepted
    groups: ClassVar[Mapping[str, tuple[str, ...]]] = {}  # names that stand for several globs
    product_names: ClassVar[tuple[str, ...]] = ()  # the groups that a cell spells in one way

    # Its libraries
    cache_variables: ClassVar[tuple[str, ...]] = ()  # folders that each gang must have to itself
    # Unless they are set, these name the loopback interface, or the one that leads to the other nodes.
    interface_variables: ClassVar[tuple[str, ...]] = ()
    world_variables: ClassVar[tuple[str, ...]] = ()  # about the caller's ranks, so no gang inherits them
    # Globs for the variables that their native code reads. `--affected` cannot see such a read, so it runs every
    # test when one of them changes. They must not match the mask, which differs from one lease to the next.
    native_variables: ClassVar[tuple[str, ...]] = ()
    plugin_env: ClassVar[Mapping[str, str]] = {}  # defaults wherever its plugins are installed
    log_variable: ClassVar[str] = ""  # names the folder of the device's logs
    log_line: ClassVar[str] = "(?!)"  # a regular expression for a line's start, with `level` and `pid`
    loopback_env: ClassVar[Mapping[str, str | None]] = {}  # in a private network; None unsets a variable
    peer_gone: ClassVar[tuple[str, ...]] = ()  # regular expressions for the error after a peer's exit
    import_advice: ClassVar[str] = ""  # if a plugin cannot be imported

    # Containers
    image: ClassVar[str] = ""  # the shipped image that is made for it
    # For `docker run`, where a CI service starts the container. A bare `-e` passes on the runner's own value,
    # which keeps the runners of one host apart.
    container_options: ClassVar[str] = ""
    runtime: ClassVar[str] = ""  # its Docker runtime, which reads <RUNTIME>_VISIBLE_DEVICES
    uses_default_cell: ClassVar[bool] = False  # a suite's `default` applies on its machines

    def devices(self) -> tuple[Device, ...]:
        """Return the installed devices within the caller's mask, as they are now, in ascending ids.

        Read the mask as the vendor's runtime does, since each has its own rules for a wrong entry.
        Raises InfrastructureError if the probe is broken, and UsageError if the mask is.
        """
        return ()

    def versions(self) -> dict[str, str]:
        """Return the versions of the driver and the toolkit. It runs no tool, so call `devices` first."""
        return {}

    def version_problems(self, versions: Mapping[str, str]) -> Iterable[str]:
        """Tell `doctor` what is missing or does not fit together, each with its remedy."""
        return ()

    def gang_env(self, devices: Sequence[int], base_port: int, logs: Path) -> dict[str, str]:
        """Return the variables that confine a gang to these devices, 32 ports and a log folder."""
        env = {self.mask_variable: ",".join(map(str, sorted(devices))), self.log_variable: str(logs)}
        return {name: value for name, value in env.items() if name}

    def linked(self, devices: Sequence[Device], count: int) -> list[Sequence[Device]]:
        """Return the sets of devices within one of which a lease of `count` must stay."""
        return [devices]

    def can_join(self, device: Device, count: int) -> bool:
        """Return whether so many such devices can form one process group."""
        return True

    def limitation_of(self, device: Device) -> str:
        """Return what `doctor` should say of a healthy device that lacks something, after "Device N"."""
        return ""

    def container_access(self, keys: Sequence[str], runtimes: Collection[str], host: Path) -> Access:
        """Return what the devices with these keys need, given the engine's runtimes and the host's root."""
        return Access()

    def explain(self, text: str) -> Explanation | None:
        """Explain the first known error in a traceback or in a rank's output."""
        return None

    def owns(self, pattern: str) -> bool:
        """Return whether a name, a group or a glob is about this family's devices."""
        return bool(re.match(self.name_shape, pattern, re.IGNORECASE) or self.known_matches(pattern))

    def matches(self, pattern: str, name: str) -> bool:
        """Return whether the device `name` is among those that one of this family's patterns stands for."""
        groups = {group.lower(): globs for group, globs in self.groups.items()}
        return any(matches_glob(glob, name) for glob in groups.get(pattern.lower(), (pattern,)))

    def overlap(self, first: str, second: str) -> bool:
        """Return whether some device could match both of this family's patterns."""
        names = (first, second, *self.known_names)
        return any(self.matches(first, name) and self.matches(second, name) for name in names)

    def known_matches(self, pattern: str) -> list[str]:
        return [name for name in self.known_names if self.matches(pattern, name)]

    def guess_name(self, pattern: str) -> str | None:
        """Return what the user may have meant by a name that matches nothing."""
        return None

    def remark_on(self, name: str) -> str:
        """Return what a user should know about a probed name, when a gate refuses it."""
        return ""

    def image_chip(self, name: str) -> str | None:
        """Return the device's word in the tags of the vendor's images, if there is one image for it."""
        return None


def matches_glob(glob: str, name: str) -> bool:
    return fnmatchcase(name.lower(), glob.lower())
