"""Parsers for the output of npu-smi. Each raises ValueError for text that it cannot vouch for."""

from __future__ import annotations

import re
from dataclasses import dataclass

_Cells = list[str]


@dataclass(frozen=True)
class Chip:
    """A chip as npu-smi prints it. None stands for what its layout does not show."""

    card: int  # the NPU ID
    number: int | None  # within the card
    name: str
    health: str | None = None
    logical_id: int | None = None
    physical_id: int | None = None
    pids: tuple[int, ...] | None = None
    megabytes: int = 0  # of its memory, in use


def driver_version(text: str) -> str | None:
    found = re.search(r"npu-smi .*Version: *([^\s|]+)", text)
    return found[1] if found else None


def parse_info(text: str) -> tuple[Chip, ...]:
    """Read `npu-smi info`: two lines of headings, two lines a chip, then perhaps a table of processes."""
    lines = [line.strip() for line in text.splitlines()]
    rows = [[cell.strip() for cell in line.strip("|").split("|")] for line in lines if line.startswith("|")]
    start = next((index for index, row in enumerate(rows) if "Health" in row), None)
    if start is None:
        raise ValueError("it has no table of chips")
    end = next((index for index, row in enumerate(rows) if "Process id" in row), len(rows))
    body = rows[start + 2 : end]
    if not body or len(body) % 2:
        raise ValueError("its table of chips is cut short")
    processes = _processes(rows[end + 1 :]) if end < len(rows) else None
    heading = rows[start + 1][0]
    chips = tuple(_chip(first, second, heading, processes) for first, second in zip(body[::2], body[1::2]))
    if len({(chip.card, chip.number) for chip in chips}) < len(chips):
        raise ValueError("it lists a chip twice")
    return chips


def parse_mapping(text: str) -> tuple[Chip, ...]:
    """Read `npu-smi info -m`, without management chips and chips that are down, which have no logical id."""
    rows = [re.split(r"\s{2,}|\t", line.strip()) for line in text.splitlines() if line.strip()]
    start = next((index for index, row in enumerate(rows) if {"NPU ID", "Chip Name"} <= set(row)), None)
    if start is None:
        raise ValueError("it has no table of chips")
    chips = []
    for row in rows[start + 1 :]:
        if len(row) != len(rows[start]):
            raise _strange(row)
        cells = dict(zip(rows[start], row))
        logical_id = _number(cells.get("Chip Logic ID", cells["NPU ID"]))
        if logical_id is not None:
            chips.append(
                Chip(
                    card=int(cells["NPU ID"]),
                    number=_number(cells.get("Chip ID", "")),
                    name=cells["Chip Name"],
                    logical_id=logical_id,
                    physical_id=_number(cells.get("Chip Phy-ID", "")),
                )
            )
    return tuple(chips)


def parse_board(text: str) -> str:
    """Read `npu-smi info -t board` for the chip's full name."""
    fields = {key.strip(): value.strip() for key, _, value in (s.partition(":") for s in text.splitlines())}
    chip, model = fields.get("Chip Name", "NA"), fields.get("NPU Name", "NA")
    if chip in ("", "NA"):
        raise ValueError("it names no chip")
    return torch_name(chip if model in ("", "NA") else f"{chip}_{model}")


def torch_name(name: str) -> str:
    """Return a name from npu-smi as torch_npu spells it."""
    bare = name.replace(" ", "").removeprefix("Ascend")
    # Some drivers print product codes. That of an A3 does not tell its model.
    bare = re.sub(r"^910C\d*$", "910", bare)
    return "Ascend" + re.sub(r"^I2(?=\d?$)", "310P", re.sub(r"^A2G(?=\d)", "910B", bare))


def _chip(
    first: _Cells, second: _Cells, heading: str, processes: list[tuple[int, int | None, int]] | None
) -> Chip:
    # A 950 has its id and name in two cells, and no chip number. The others share one cell.
    title = re.fullmatch(r"(\d+)\s+([\w-]+(?: [\w-]+)?)", " ".join(first[:-2]))
    if not title or not re.fullmatch(r"[A-Za-z]+", first[-2]):
        raise _strange(first)
    ids = [_number(word) for word in second[0].split()]
    if len(second) != len(first) or len(ids) != len(heading.split()) or (ids and ids[0] is None):
        raise _strange(second)
    columns = dict(zip(heading.split(), ids))
    card, number = int(title[1]), columns.get("Chip")
    return Chip(
        card=card,
        number=number,
        name=title[2],
        health=first[-2],
        logical_id=card if number is None else columns.get("Device"),
        physical_id=columns.get("Phy-ID"),
        pids=None if processes is None else tuple(row[2] for row in processes if row[:2] == (card, number)),
        megabytes=int(used[-1]) if (used := re.findall(r"(\d+) */ *[1-9]", second[-1])) else 0,  # HBM is last
    )


def _processes(rows: list[_Cells]) -> list[tuple[int, int | None, int]]:
    """Return the card, the chip number and the pid of each process."""
    processes = []
    for row in rows:
        if row[0].startswith("No running processes"):
            continue
        found = re.fullmatch(r"(\d+)(?:\s+(\d+))?\|(\d+)", "|".join(row[:2]))
        if not found:
            raise _strange(row)
        processes.append((int(found[1]), _number(found[2] or ""), int(found[3])))
    return processes


def _number(text: str) -> int | None:
    return int(text) if text.isdecimal() else None


def _strange(row: _Cells) -> ValueError:
    return ValueError(f"unexpected row {' | '.join(' '.join(cell.split()) for cell in row)[:120]!r}")
