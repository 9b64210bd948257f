"""Maps a mask of visible devices that a test has written into the devices that its gang has leased.

A test may name a leased device by its own id, which it has read from the mask, or count from 0. Both work, and
mapping a mask twice changes nothing, so any process may do it without knowing whether another has.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from itertools import takewhile

_ASSIGNMENTS = r"(?:(?:export|env|exec|then|do|else)\s+|\w+=[^\s;&|]*\s+)*"


def parse_lease(mask: str) -> tuple[int | str, ...]:
    return tuple(int(word) if _is_id(word) else word for word in mask.split(","))


def confine(mask: str | None, lease: Sequence[int | str]) -> tuple[str, int]:
    """Return the mask to give the runtime, and how many devices the test's needs if it goes beyond the lease.

    The lease holds ids or UUIDs. A test counts UUIDs from 0.
    """
    if mask is None:
        return ",".join(map(str, lease)), 0
    leased = {entry if isinstance(entry, int) else place: str(entry) for place, entry in enumerate(lease)}
    spare = iter(number for number in leased if number >= len(lease))
    table = {number: number if number in leased else next(spare) for number in range(len(lease))}
    table.update(zip(leased, leased))
    words = mask.split(",")
    # Runtimes stop reading at the first entry that they do not know.
    count = next((at for at, word in enumerate(words) if not _is_id(word)), len(words))
    written, rest = [int(word) for word in words[:count]], words[count:]
    mapped = [table[number] for number in written if number in table]
    if written == sorted(written):  # Ascend wants that, and a mask that breaks its rule must stay broken
        mapped.sort()
    is_beyond = len(mapped) < len(written) or len(set(mapped)) < len(set(written))
    needed = max(len(lease) + 1, max(written) + 1) if is_beyond else 0
    uuids = takewhile(lambda word: word.startswith(("GPU-", "MIG-")), rest)
    return ",".join([*(leased[number] for number in mapped), *uuids]), needed


def in_shell_line(line: str, name: str, replace: Callable[[str], str]) -> str:
    """Put `replace(mask)` for each assignment to the variable with which a command starts."""
    pattern = rf"""((?:^|[;&|({{\n])\s*{_ASSIGNMENTS}){name}=(['"]?)(\d[\d,]*)\2(?=[\s;&|)]|$)"""
    quoted = [found.span() for found in re.finditer(r"""'[^']*'|"(?:\\.|[^"\\])*\"""", line)]

    def replaced(found: re.Match[str]) -> str:
        is_text = any(start < found.end(1) < end for start, end in quoted)
        return found[0] if is_text else found[1] + replace(found[3])

    return re.sub(pattern, replaced, line) if name in line else line


def _is_id(word: str) -> bool:
    return word.strip().isdecimal() and len(word) < 10
