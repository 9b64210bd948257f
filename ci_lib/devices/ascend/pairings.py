"""The pairings of CANN, torch and torch_npu that Huawei lists. They are advice, not a limit.

pairings.json maps each CANN release to its torch_npu wheels, and each wheel to its span of Python
versions (null if not known). A wheel's version starts with that of the torch that it pins.
"""

from __future__ import annotations

import json
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from ci_lib.model.hardware.versions import agrees, satisfies, sort_key


@dataclass(frozen=True)
class Pairing:
    cann: str
    torch_npu: str
    python: str | None  # a range

    @property
    def torch(self) -> str:
        return re.split(r"\.post|rc", self.torch_npu)[0]


@cache
def pairings() -> tuple[Pairing, ...]:
    table = json.loads(Path(__file__).with_suffix(".json").read_bytes())
    return tuple(Pairing(cann, *wheel) for cann, wheels in table.items() for wheel in wheels.items())


def torch_npu_for(cann: str, torch: str) -> str | None:
    """The newest wheel listed for the pair. An unlisted CANN, say 8.5.1, takes the wheels of its line."""
    line = ".".join(map(str, sort_key("cann", cann)[:2]))
    wheels = [pairing.torch_npu for pairing in _listed(cann, torch) or _listed(line, torch)]
    return max(wheels, key=lambda wheel: sort_key("torch_npu", wheel), default=None)


def is_listed(cann: str, torch: str, torch_npu: str | None = None, python: str | None = None) -> bool:
    return any(
        (torch_npu is None or agrees("torch_npu", torch_npu, pairing.torch_npu))
        and (python is None or pairing.python is None or satisfies("python", python, pairing.python))
        for pairing in _listed(cann, torch)
    )


def _listed(cann: str, torch: str) -> list[Pairing]:
    return [one for one in pairings() if agrees("cann", cann, one.cann) and agrees("torch", torch, one.torch)]
