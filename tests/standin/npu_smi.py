#!/usr/bin/env python3
"""A stand-in for npu-smi, driven by the variables that tests.standin.environment sets.

It is copied into the built folder and runs alone, so it imports nothing of the project.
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

NAME = os.environ.get("STANDIN_NAME") or "Ascend910B3"
CHIPS = range(int(os.environ.get("STANDIN_CHIPS") or 8))
FIRST = int(os.environ.get("STANDIN_FIRST_CHIP") or 0)
IS_A3, IS_950, IS_310 = NAME.startswith("Ascend910_93"), NAME.startswith("Ascend950"), "310" in NAME[:9]
SHORT_NAME = NAME.partition("_")[0] if IS_A3 or IS_950 else NAME.removeprefix("Ascend")
RULE = "+" + "=" * 96 + "+"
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


def place(chip: int) -> tuple[int, int]:
    """Return the chip's card, and its number there."""
    return divmod(FIRST + chip, 2) if IS_A3 else (chip if IS_950 else FIRST + chip, 0)


def row(left: str, right: str, middle: str, rest: str) -> None:
    print(f"| {left:<6}{' | ' if IS_950 else '   '}{right:<16} | {middle:<13} | {rest:<50} |")


def info() -> None:
    print(RULE, f"| {'npu-smi 25.2.0':<33}{'Version: 25.2.0':<61} |", RULE, sep="\n")
    row("NPU ID" if IS_950 else "NPU", "Name", "Health", "Power(W)    Temp(C)")
    row(
        "" if IS_950 else "Chip", "Phy-ID" if IS_A3 else "Device" if IS_310 else "", "Bus-Id", "HBM-Usage(MB)"
    )
    for chip in CHIPS:
        card, number = place(chip)
        second_id = FIRST + chip if IS_A3 else chip if IS_310 else ""
        print(RULE)
        row(str(card), SHORT_NAME, "Critical" if chip in ids("STANDIN_UNHEALTHY") else "OK", "90.0        40")
        row(
            "" if IS_950 else str(number),
            str(second_id),
            f"0000:{chip + 1:02X}:00.0",
            f"{memory_of(chip)} / 65536",
        )
    print(
        RULE,
        f"| {'NPU ID' if IS_950 else 'NPU     Chip':<25} | Process id    | {'Process name':<50} |",
        sep="\n",
    )
    for card in sorted({place(chip)[0] for chip in CHIPS}):
        users = [(place(chip)[1], user_of(chip)) for chip in CHIPS if place(chip)[0] == card]
        lines = [f"{card:<8}{'' if IS_950 else n:<17} | {pid:<13} | python" for n, pid in users if pid]
        print(RULE)
        for line in lines or [f"No running processes found in NPU {card}"]:
            print(f"| {line:<94} |")
    print(RULE)


def board() -> None:
    chip, _, model = NAME.partition("_")
    fields = (
        {"Chip Name": chip, "NPU Name": model} if model else {"Chip Type": "Ascend", "Chip Name": SHORT_NAME}
    )
    for key, value in fields.items():
        print(f"\t{key:<31}: {value}")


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
    elif arguments == ["info"]:
        info()
    elif arguments[:3] == ["info", "-t", "board"] and fault != "no-board" and ("-c" in arguments) != IS_950:
        board()
    else:
        print(f"The stand-in npu-smi does not answer {' '.join(arguments)!r}.")
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
