"""What a device name in a gate or a cell stands for.

Matching goes by the shape of a name, so that a chip newer than the list here still works. The list
only serves to doubt a name, and to plan without a machine.
"""

from __future__ import annotations

import difflib
import re
from fnmatch import fnmatchcase

CPU = "cpu"

# All that `npu-smi info` says of these chips. The rest of the name takes a query of the board.
SHORT_NAMES = ("Ascend910", "Ascend950", "Ascend950PR", "Ascend950DT")

_MODELS = {
    "Ascend910": "A B ProA ProB PremiumA",
    "Ascend910B": "1 2 2C 3 4 4-1",
    "Ascend910_93": "61 62 63 72 81 82 91 92",
    "Ascend310P": "1 2 3 4 5 7",
    "Ascend310B": "1 2 3 4",
    "Ascend950PR_": "950z 9579 957b 957bx 957c 957d 9589 958b 9599",
    "Ascend950DT_": "950x 950y 9571 9572 9573 9574 9575 9576 9577 9578 9581 9582 9583 9584 9585 9586 9587 "
    "9588 9581x 9582x 9591 9592 9595 9596 95A1 95A2",
}
KNOWN_CHIPS = tuple(stem + model for stem, models in _MODELS.items() for model in models.split())

_A2 = ("Ascend910B[0-9]*",)
_A3 = ("Ascend910_93*", "Ascend910")
_GROUPS = {
    # The shortened names that torch_npu's SupportedDevices compares.
    "Ascend910A": ("Ascend910A*",),
    "Ascend910B": ("Ascend910B*",),
    "Ascend910P": ("Ascend910P*",),
    "Ascend910_93": _A3,
    "Ascend310B": ("Ascend310B*",),
    "Ascend310P": ("Ascend310P*",),
    "Ascend950": ("Ascend950*",),
    # Product families.
    "A2": _A2,
    "A3": _A3,
    "Ascend950PR": ("Ascend950PR*",),
    "Ascend950DT": ("Ascend950DT*",),
}
_GLOBS = {group.lower(): globs for group, globs in _GROUPS.items()}

# Names in common use that look nothing like the one that works.
_MEANT = {
    "910c": "A3",
    "ascend910c": "A3",
    "ascend910": "A3",
    "ascend910_": "Ascend910_93",
    "ascend910_95": "Ascend950",
    "a5": "Ascend950",
    "npu": "Ascend*",
    "ascend": "Ascend*",
    "gpu": "NVIDIA*",
    "cuda": "NVIDIA*",
}
_IMAGE_CHIPS = {"A2": "910b", "A3": "a3", "Ascend310P": "310p", "Ascend950": "950", "Ascend910[ABP]*": "910"}
_NVIDIA = re.compile(r"(nvidia|tesla|quadro|grid)\b|\*(?!.*(ascend|[39][15]0))", re.IGNORECASE)


def matches(pattern: str, name: str) -> bool:
    """Whether the device `name` is among those that a full name, a group or a glob stands for."""
    globs = _GLOBS.get(pattern.lower(), (pattern,))
    return any(fnmatchcase(name.lower(), glob.lower()) for glob in globs)


def overlap(one: str, other: str) -> bool:
    """Whether some device could match both patterns."""
    return any(matches(one, name) and matches(other, name) for name in (one, other, *KNOWN_CHIPS))


def doubt(pattern: str) -> str | None:
    """A warning if `pattern` matches no known device."""
    if pattern.lower() == CPU or _NVIDIA.match(pattern) or _chips(pattern):
        return None
    return f"No known device matches {pattern!r}. {_advice(pattern)}"


def image_chip(name: str) -> str | None:
    """The chip's word in the tags of CANN images, if there is one image for it."""
    if name.lower() == "ascend910b":
        return "910b"  # Also a first-generation chip's full name, but nearly everyone means A2 by it.
    words = {
        next((word for group, word in _IMAGE_CHIPS.items() if matches(group, chip)), None)
        for chip in _chips(name) or [name]
    }
    return words.pop() if len(words) == 1 else None


def backend_of(name: str) -> str:
    if name.lower() == CPU:
        return "gloo"
    return "hccl" if name.lower().startswith("ascend") or _chips(name) else "nccl"


def _chips(pattern: str) -> list[str]:
    return [chip for chip in KNOWN_CHIPS if matches(pattern, chip)]


def _advice(pattern: str) -> str:
    lower = pattern.lower()
    if lower in _MEANT:
        return f"Did you mean {_MEANT[lower]!r}?"
    if re.fullmatch(r"g?[abhltv]\d{2,3}\w?", lower):
        return f"Did you mean '*{pattern}*'?"
    known = {name.lower(): name for name in (*_GROUPS, *KNOWN_CHIPS, CPU)}
    word = "ascend" + lower if lower[:1].isdigit() else lower
    for close in difflib.get_close_matches(word, known, n=1):
        return f"Did you mean {known[close]!r}?"
    return "Use a name from `ci-lib doctor`, a family such as A2 or A3, or a glob."
