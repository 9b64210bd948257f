"""The pairings of CANN, torch and torch_npu that Huawei lists. They are advice, not a limit.

pairings.json maps each CANN release to its torch_npu wheels, and each wheel to its span of Python
versions (null if not known). A wheel's version starts with that of the torch that it pins. Add a later
wheel of a pair after the others: stored cells and generated pipelines rely on the first.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from ci_lib.model.hardware.versions import agrees, is_version, satisfies, sort_key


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
    """Return the first wheel listed for the pair. An unlisted CANN, say 8.5.1, takes the wheels of its line."""
    line = ".".join(map(str, sort_key("cann", cann)[:2]))
    return next((pairing.torch_npu for pairing in _listed(cann, torch) or _listed(line, torch)), None)


def is_listed(cann: str, torch: str, torch_npu: str | None = None, python: str | None = None) -> bool:
    return any(
        (torch_npu is None or agrees("torch_npu", torch_npu, pairing.torch_npu))
        and (python is None or pairing.python is None or satisfies("python", python, pairing.python))
        for pairing in _listed(cann, torch)
    )


def cpu_build_on_arm(torch: str) -> str:
    """Return the version of torch's CPU build. PyPI's default build is one only up to 2.10."""
    is_cuda_build = "+" not in torch and is_version("torch", torch) and satisfies("torch", torch, ">=2.11")
    return f"{torch}+cpu" if is_cuda_build else torch


def clashes(versions: Mapping[str, str], accelerator: str) -> Iterator[str]:
    """Yield why torch_npu cannot load with this torch, which was built for `accelerator`."""
    if not all(is_version(name, versions.get(name, "")) for name in ("torch", "torch_npu")):
        return
    torch, torch_npu = (versions[name].partition("+")[0] for name in ("torch", "torch_npu"))
    if not agrees("torch", ".".join(torch_npu.split(".")[:2]), torch):
        yield f"torch_npu {torch_npu} is not built for torch {torch}"
    if accelerator:
        yield f"torch {torch} is a {accelerator.upper()} build, which torch_npu refuses; it needs torch=={torch}+cpu"


def problems(versions: Mapping[str, str]) -> Iterator[str]:
    """Yield what is wrong with the installed versions, each with its remedy."""
    if "cann" not in versions:
        yield "CANN was not found. Source its set_env.sh, or run the tests in an image."
    if not all(is_version(name, versions.get(name, "")) for name in ("cann", "torch", "torch_npu")):
        return
    cann, torch, torch_npu = (versions[name].partition("+")[0] for name in ("cann", "torch", "torch_npu"))
    if clash := next(clashes(versions, ""), ""):
        yield f"{clash}. Install the two at the same version."
    elif not is_listed(cann, torch, torch_npu):
        listed = torch_npu_for(cann, torch)
        advice = (
            f"install torch_npu {listed}" if listed and listed != torch_npu else "move to a listed pairing"
        )
        yield (
            f"CANN {cann} with torch {torch} and torch_npu {torch_npu} is not a pairing that Huawei lists. "
            f"It may well work; if it does not, {advice}."
        )


def _listed(cann: str, torch: str) -> list[Pairing]:
    return [
        pairing
        for pairing in pairings()
        if agrees("cann", cann, pairing.cann) and agrees("torch", torch, pairing.torch)
    ]
