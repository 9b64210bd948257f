"""What a container needs from its host to use exactly these devices."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from ci_lib.devices.families import FAMILIES
from ci_lib.devices.family import Access, Family
from ci_lib.model.hardware.devices import Device


def access_to(
    family: Family, devices: Sequence[Device], runtimes: Collection[str], host: Path = Path("/")
) -> Access:
    # An image may ask for every device in these variables, and a default runtime would oblige.
    hidden = {
        f"{other.runtime.upper()}_VISIBLE_DEVICES": "void" for other in FAMILIES if other.runtime in runtimes
    }
    keys = [device.key for device in devices]
    access = family.container_access(keys, runtimes, host) if devices else Access()
    return replace(access, env={**hidden, **access.env})
