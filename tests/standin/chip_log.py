"""Reads the log in which the stand-in notes each chip that a process opens."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Opening:
    """A process holds the chip from then until it ends, however it ends."""

    chip: int  # physical id
    pid: int
    at: float  # seconds since the epoch
    base_port: int  # its HCCL_IF_BASE_PORT, which tells gangs apart; 0 if unset
    shared_with: int  # the pid of a process that held the chip at that moment; 0 if none did
    was_refused: bool  # since the chip had just been abandoned
    found_memory: bool  # that an ended process had not freed yet
    is_finalised: bool


def openings(log: Path) -> list[Opening]:
    rows = map(str.split, log.read_text().splitlines()) if log.exists() else ()
    return [
        Opening(
            int(chip),
            int(pid),
            float(at),
            int(port),
            int(other),
            refused == "1",
            memory == "1",
            refused == "0" and not Path(f"{log}.{chip}.{pid}").exists(),
        )
        for chip, pid, at, port, other, refused, memory in rows
    ]
