#!/usr/bin/env python3
"""The emulator's npu-smi, with the other chips and the faults that tests.standin.environment asks for.

It is copied into the built folder beside the emulator's, and imports nothing else of the project.
"""

from __future__ import annotations

import contextlib
import fcntl
import glob
import os
import signal
import struct
import sys
from pathlib import Path

sys.dont_write_bytecode = True
import emulated_npu_smi as emulated  # noqa: E402

NAME = os.environ.get("STANDIN_NAME") or "Ascend910B3"
CHIPS = range(int(os.environ.get("STANDIN_CHIPS") or 8))
FIRST = int(os.environ.get("STANDIN_FIRST_CHIP") or 0)
IS_950, IS_310 = NAME.startswith("Ascend950"), NAME.startswith("Ascend310")
MAX_PIDS = 1 << 22  # as in chips.c
LOG, LATE_FREES = os.environ.get("STANDIN_LOG", ""), int(os.environ.get("STANDIN_LATE_FREES") or 0)


def ids(variable: str) -> list[int]:
    """The variable holds a list of logical ids, or after "@" the path of a file that holds one."""
    text = os.environ.get(variable, "")
    if text.startswith("@"):
        text = Path(text[1:]).read_text()
    return [int(word) for word in text.replace(",", " ").split()]


def user_of(chip: int) -> int:
    """Return the pid of a process on the chip, or 0. Real ones show only if there is a log for them to lock."""
    return MAX_PIDS + chip if chip in ids("STANDIN_BUSY") else holder(chip)


def memory_of(chip: int) -> int:
    """An abandoned chip frees its memory only after it has been shown so many times. See chips.c."""
    is_full = chip in ids("STANDIN_FULL")
    for mark in glob.glob(f"{glob.escape(LOG)}.{FIRST + chip}.*") if LOG else ():
        with contextlib.suppress(FileNotFoundError), open(mark, "r+") as file:
            if not holder(chip, int(mark.rpartition(".")[2])) and file.read().count("shown") < LATE_FREES:
                file.write("shown\n")
                is_full = True
    return 40000 if is_full else 1500 if IS_310 else 3000


def holder(chip: int, pid: int = 0) -> int:
    if not os.path.exists(LOG):
        return 0
    with open(LOG) as log:
        start, length = (FIRST + chip) * MAX_PIDS + pid, 1 if pid else MAX_PIDS
        query = struct.pack("hhqqi4x", fcntl.F_WRLCK, os.SEEK_SET, start, length, 0)
        kind, *_, pid = struct.unpack("hhqqi4x", fcntl.fcntl(log, fcntl.F_GETLK, query))
    return 0 if kind == fcntl.F_UNLCK else pid


def describe(chip: int) -> emulated.Chip:
    health = "Critical" if chip in ids("STANDIN_UNHEALTHY") else "OK"
    return emulated.Chip(NAME, chip, chip if IS_950 else FIRST + chip, health, memory_of(chip), user_of(chip))


def other_layout(chips: list[emulated.Chip]) -> list[str]:
    """Return `npu-smi info` for a 950, which has no chip numbers, or for a 310, which shows logical ids."""
    between = " | " if IS_950 else "   "
    rows = ["npu-smi 25.2.0    Version: 25.2.0"]
    rows += [f"{'NPU ID' if IS_950 else 'NPU'}{between}Name | Health | Power(W)"]
    rows += [f"{between if IS_950 else 'Chip   Device'} | Bus-Id | HBM-Usage(MB)"]
    for chip in chips:
        rows += [f"{chip.card}{between}{chip.short_name.partition('_')[0]} | {chip.health} | 90.0"]
        rows += [f"{between if IS_950 else f'0   {chip.logical_id}'} | NA | {chip.megabytes} / 65536"]
    rows += [f"{'NPU ID' if IS_950 else 'NPU   Chip'} | Process id | Process name"]
    rows += [f"{chip.card}   {'' if IS_950 else 0} | {chip.pid} | python" for chip in chips if chip.pid]
    return [f"| {row} |" for row in rows]


def answer(arguments: list[str]) -> list[str] | None:
    chips = [describe(chip) for chip in CHIPS]
    if arguments == ["info"] and (IS_950 or IS_310):
        return other_layout(chips)
    if "board" in arguments and IS_950:
        return None if "-c" in arguments else emulated.answer(chips, [*arguments, "-c", "0"])
    return emulated.answer(chips, arguments)


def main(arguments: list[str]) -> int:
    fault = os.environ.get("STANDIN_SMI")
    if fault == "hang":
        signal.pause()
    elif fault == "garbled":
        sys.stdout.buffer.write(b"| npu-smi \xff\xfe\x00 |\n| 0  \x1b[2J | ?\n")
    elif fault == "held":
        print("dcmi model initialized failed, because the device is used. ret is -8020")
        return 1
    elif not CHIPS:
        print("There is no NPU card on this server.")
        return 1
    elif not (fault == "no-board" and "board" in arguments) and (lines := answer(arguments)):
        print("\n".join(lines))
    else:
        print(f"The stand-in npu-smi does not answer {' '.join(arguments)!r}.")
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
