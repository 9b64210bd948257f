"""The emulated `npu-smi`. It shows idle, healthy chips, in the real tool's layouts.

It is copied into the built folder and runs alone, so it imports nothing of ci_lib.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import sys
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

CHIP_COUNT = 8
DRIVER_VERSION = "25.2.0"
NAMES = {"A2": "Ascend910B3", "A3": "Ascend910_9391"}  # as in cann/chips.c

_COLUMNS = (27, 15, 52)
_THIN, _THICK = (f"+{'+'.join(line * width for width in _COLUMNS)}+" for line in "-=")
_WHOLE = f"+{'-' * 96}+"


class Chip(NamedTuple):
    name: str  # as torch_npu spells it
    logical_id: int
    physical_id: int
    health: str = "OK"
    megabytes: int = 3000  # in use
    pid: int = 0

    @property
    def is_half_a_card(self) -> bool:
        return self.name.startswith("Ascend910_93")

    @property
    def card(self) -> int:
        return self.physical_id // 2 if self.is_half_a_card else self.physical_id

    @property
    def number(self) -> int:
        return self.physical_id % 2 if self.is_half_a_card else 0

    @property
    def short_name(self) -> str:
        return self.name.partition("_")[0] if self.is_half_a_card else self.name.removeprefix("Ascend")


def answer(chips: Sequence[Chip], arguments: Sequence[str]) -> list[str] | None:
    """Return the lines to print, or None if the command is not emulated. A bad id raises LookupError."""
    parser = argparse.ArgumentParser("npu-smi", add_help=False)
    for flag in ("-l", "-m", "-v"):
        parser.add_argument(flag, action="store_true")
    for flag, kind in (("-t", str), ("-i", int), ("-c", int)):
        parser.add_argument(flag, type=kind)
    asked, words = parser.parse_known_args(arguments)
    if asked.v and not words:
        return [f"npu-smi version: {DRIVER_VERSION}"]
    if words != ["info"]:
        return None
    if asked.t is None:
        return list(_cards(chips) if asked.l else _mapping(chips) if asked.m else _overview(chips))
    if asked.t not in ("board", "health", "memory", "usages"):
        return None
    chosen = [chip for chip in chips if chip.card == asked.i and asked.c in (None, chip.number)]
    if not chosen:
        raise LookupError("Invalid card id or chip id. `npu-smi info -m` lists them.")
    if asked.t == "board":
        return _board(chosen, is_of_chip=asked.c is not None)
    lines = fields({"NPU ID": asked.i, "Chip Count": len(chosen)})
    for chip in chosen:
        lines += ["", *fields({**_state(chip, asked.t), "Chip ID": chip.number})]
    return lines


def fields(values: dict[str, object]) -> list[str]:
    return [f"\t{key:<31}: {value}" for key, value in values.items()]


def _row(*cells: str) -> str:
    return f"|{'|'.join(f' {cell}'.ljust(width) for cell, width in zip(cells, _COLUMNS))}|"


def _overview(chips: Sequence[Chip]) -> Iterator[str]:
    has_pairs = chips[0].is_half_a_card
    yield from (_WHOLE, f"| {f'npu-smi {DRIVER_VERSION}':<33}{f'Version: {DRIVER_VERSION}':<62}|", _THIN)
    yield _row("NPU   Name", "Health", "Power(W)    Temp(C)           Hugepages-Usage(page)")
    yield _row(
        "Chip  Phy-ID" if has_pairs else "Chip", "Bus-Id", "AICore(%)   Memory-Usage(MB)  HBM-Usage(MB)"
    )
    for chip in chips:
        yield _WHOLE if chip.number else _THICK
        yield _row(f"{chip.card:<6}{chip.short_name}", chip.health, "90.0        40                0    / 0")
        ids = f"{chip.number:<6}{chip.physical_id if has_pairs else ''}"
        yield _row(ids, _bus(chip), f"0           0    / 0          {chip.megabytes:<5}/ 65536")
    yield from (_THICK, _THIN)
    yield _row("NPU     Chip", "Process id", "Process name             | Process memory(MB)")
    for card in dict.fromkeys(chip.card for chip in chips):
        yield _THICK
        used = [chip for chip in chips if chip.card == card and chip.pid]
        for chip in used:
            yield _row(f"{card:<8}{chip.number}", str(chip.pid), f"{'python':<25}| {chip.megabytes}")
        if not used:
            yield f"| {f'No running processes found in NPU {card}':<95}|"
    yield _THICK


def _cards(chips: Sequence[Chip]) -> Iterator[str]:
    cards = [chip.card for chip in chips]
    yield from fields({"Total Count": len(set(cards))})
    for card in dict.fromkeys(cards):
        yield from ("", *fields({"NPU ID": card, "Chip Count": cards.count(card)}))


def _mapping(chips: Sequence[Chip]) -> Iterator[str]:
    for chip in chips:
        row: dict[str, object] = {
            "NPU ID": chip.card,
            "Chip ID": chip.number,
            "Chip Logic ID": chip.logical_id,
        }
        if chip.is_half_a_card:
            row.update({"Chip Phy-ID": chip.physical_id, "Chip Name": chip.short_name})
        else:
            row["Chip Name"] = f"Ascend {chip.short_name}"
        for cells in (row, row.values()) if chip is chips[0] else (row.values(),):
            yield "\t" + "".join(f"{cell!s:<31}" for cell in cells).rstrip()


def _board(chips: Sequence[Chip], is_of_chip: bool) -> list[str]:
    chip = chips[0]
    if not is_of_chip:
        card = {"Software Version": DRIVER_VERSION, "PCIe Bus Info": _bus(chip), "Chip Count": len(chips)}
        return fields({"NPU ID": chip.card, **card})
    family, _, model = chip.name.partition("_")
    name = (
        {"Chip Name": family, "NPU Name": model}
        if model
        else {"Chip Type": "Ascend", "Chip Name": chip.short_name}
    )
    return fields({"NPU ID": chip.card, "Chip ID": chip.number, **name})


def _state(chip: Chip, topic: str) -> dict[str, object]:
    if topic == "health":
        return {"Health": chip.health}
    memory: dict[str, object] = {"DDR Capacity(MB)": 0, "HBM Capacity(MB)": 65536}
    if topic == "memory":
        return memory
    return {**memory, "HBM Usage Rate(%)": chip.megabytes * 100 // 65536, "Aicore Usage Rate(%)": 0}


def _bus(chip: Chip) -> str:
    return f"0000:{chip.physical_id + 1:02X}:00.0"


def _record_gap(name: str) -> None:
    """Write the line that ci_lib.emulator.gaps would."""
    if gang := os.environ.get("CI_LIB_GANG"):
        with contextlib.suppress(OSError), open(f"{gang}/gaps", "a") as gaps:
            gaps.write(f"{time.monotonic():.9f} {name}\n")


def main(arguments: Sequence[str]) -> int:
    name = NAMES.get(os.environ.get("CI_LIB_EMULATE", ""), NAMES["A2"])
    try:
        lines = answer([Chip(name, number, number) for number in range(CHIP_COUNT)], arguments)
    except LookupError as error:
        print(error)
        return 1
    if lines is None:
        command = " ".join(
            ["npu-smi", *(word for word in " ".join(arguments).split() if not word.isdecimal())]
        )
        _record_gap(command)
        print(f"not emulated: {command}", file=sys.stderr)
        return 1
    print("\n".join(lines))
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
