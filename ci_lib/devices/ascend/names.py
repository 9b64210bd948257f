"""The names of Ascend chips, as torch_npu spells them."""

from __future__ import annotations

# All that `npu-smi info` says of these chips. The rest of the name takes a query of the board.
SHORT = ("Ascend910", "Ascend950", "Ascend950PR", "Ascend950DT")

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
KNOWN = tuple(stem + model for stem, models in _MODELS.items() for model in models.split())

FIRST_GENERATION = tuple(f"Ascend910{model}" for model in _MODELS["Ascend910"].split())

_A3 = ("Ascend910_93*", "Ascend910")
GROUPS = {
    # The shortened names that torch_npu's SupportedDevices compares.
    "Ascend910A": ("Ascend910A*",),
    "Ascend910B": ("Ascend910B*",),
    "Ascend910P": ("Ascend910P*",),
    "Ascend910_93": _A3,
    "Ascend310B": ("Ascend310B*",),
    "Ascend310P": ("Ascend310P*",),
    "Ascend950": ("Ascend950*",),
    # Product lines.
    "A2": ("Ascend910B[0-9]*",),
    "A3": _A3,
    "Ascend950PR": ("Ascend950PR*",),
    "Ascend950DT": ("Ascend950DT*",),
}

# Names in common use that look nothing like the one that works.
MEANT = {
    "910c": "A3",
    "ascend910c": "A3",
    "ascend910": "A3",
    "ascend910_": "Ascend910_93",
    "ascend910_95": "Ascend950",
    "a5": "Ascend950",
    "npu": "Ascend*",
    "ascend": "Ascend*",
}

# Each group's word in the tags of CANN images.
IMAGE_CHIPS = {"A2": "910b", "A3": "a3", "Ascend310P": "310p", "Ascend950": "950", "Ascend910[ABP]*": "910"}


def is_virtual(name: str) -> bool:
    """Return whether this is a slice of a chip, such as Ascend310Pvir04."""
    return "vir" in name
