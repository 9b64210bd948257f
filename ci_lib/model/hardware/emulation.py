"""The names of the emulator, for code that does not run it."""

from __future__ import annotations

CHIPS = ("A2", "A3")
EMULATED = "emulated"  # in the id of a cell, and as a suite's `fallback`
VARIABLE = "CI_LIB_EMULATE"  # names the chip, in every process that has emulated ones


def cell_id(real: str) -> str:
    return f"{real}-{EMULATED}"
