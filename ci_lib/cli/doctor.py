"""`ci-lib doctor`: what this machine has, and what to do about what it lacks."""

from __future__ import annotations

import argparse
import json
import os
from collections.abc import Iterator

from ci_lib.devices.holders import Holder
from ci_lib.execution import local
from ci_lib.host import diagnosis
from ci_lib.host.diagnosis import Diagnosis
from ci_lib.model.errors import Exit
from ci_lib.model.hardware import emulation
from ci_lib.reports.failure_text import printable


def run(args: argparse.Namespace) -> int:
    found = diagnosis.examine(local.choose_python(args.python))
    print(json.dumps(_plain(found), indent=2) if args.json else "\n".join(_lines(found)))
    return Exit.INFRASTRUCTURE if found.is_broken else Exit.PASSED


def _plain(found: Diagnosis) -> dict[str, object]:
    leases, queue = (found.chips.leases(), found.chips.queue()) if found.chips else ([], [])
    leased = {number for ids, _ in leases for number in ids}
    devices = [
        {
            "id": device.id,
            "name": device.name,
            "healthy": device.healthy,
            "busy": device.busy or device.id in leased,
        }
        for device in found.devices
    ]
    return {
        # A probe that failed has not found "no devices".
        "devices": devices if found.backend else None,
        "leases": [{"devices": ids, **_holder(holder)} for ids, holder in leases],
        "queue": list(map(_holder, queue)),
        **({"emulated": chip} if (chip := os.environ.get(emulation.VARIABLE)) else {}),
        "backend": found.backend or None,
        "versions": {**dict.fromkeys(("cann", "torch", "torch_npu")), **found.versions},
        "docker": found.has_docker,
        "problems": list(found.problems),
    }


def _holder(holder: Holder | None) -> dict[str, object]:
    return {
        name: getattr(holder, name, None) for name in ("user", "pid", "suite", "test", "count", "seconds")
    }


def _lines(found: Diagnosis) -> Iterator[str]:
    if not found.backend:
        yield "Devices: unknown, because the probe failed"
    else:
        yield (
            f"Devices ({found.backend}):"
            if found.devices
            else f"Devices: none; tests run on the CPU, over {found.backend}"
        )
    if found.devices and os.environ.get(emulation.VARIABLE):
        yield f"  These are emulated, since {emulation.VARIABLE} is set."
    leased = found.chips.leased() if found.chips else set()
    for device in found.devices:
        health = "healthy" if device.healthy else f"unhealthy ({device.health})"
        use = "leased" if device.id in leased else "busy" if device.busy else "free"
        yield f"  {device.id:2}  {device.name}  {health}  {use}"
    yield from map(printable, found.chips.describe_holders() if found.chips else ())
    yield f"Versions ({found.python}):"
    width = max(map(len, found.versions), default=0)
    for name, version in found.versions.items():
        yield f"  {name:{width}}  {version}"
    yield f"Docker: {found.docker}"
    yield "Problems:" if found.problems else "No problems found."
    for problem in found.problems:
        yield "  - " + problem.replace("\n", "\n    ")
