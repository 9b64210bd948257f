"""The file of timing baselines: seconds by cell, test and figure."""

from __future__ import annotations

import contextlib
import fcntl
import json
import math
import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

FORMAT_VERSION = 1


class BaselineError(Exception):
    """Its text is the whole message: cause and remedy."""


@dataclass(frozen=True)
class Key:
    cell: str
    test: str
    figure: str


def look_up(path: Path, key: Key) -> float | None:
    seconds: float | None = _load(path).get(key.cell, {}).get(key.test, {}).get(key.figure)
    return seconds


def record(path: Path, key: Key, seconds: float) -> None:
    path = path.resolve()  # a link stays a link
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        # The lock is on the folder: the file is about to be replaced, and a lock file would be litter.
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX)
            cells = _load(path)
            cells.setdefault(key.cell, {}).setdefault(key.test, {})[key.figure] = float(f"{seconds:.4g}")
            document = {"format": FORMAT_VERSION, "seconds": cells}
            _replace(path, json.dumps(document, indent=2, sort_keys=True) + "\n")
        finally:
            os.close(folder)
    except OSError as error:
        raise BaselineError(
            f"Cannot write {path}: {error.strerror}. Make its folder writable, or name another file."
        ) from None


def _load(path: Path) -> Any:
    try:
        return _parse(path.read_text(encoding="utf-8-sig"))
    except FileNotFoundError:
        return {}
    except OSError as error:
        raise BaselineError(
            f"Cannot read {path}: {error.strerror}. Correct it, or name another file."
        ) from None
    except (ValueError, RecursionError) as error:
        raise BaselineError(
            f"The baselines in {path} are refused, and left as they are: {error}. "
            "Mend or restore the file, or delete it and record again."
        ) from None


def _parse(text: str) -> Any:
    document = json.loads(text, object_pairs_hook=_without_repeats)
    version = document.get("format") if isinstance(document, dict) else None
    if version != FORMAT_VERSION:
        raise ValueError(f"its format is {version!r}, and this ci-lib reads format {FORMAT_VERSION}")
    if document.keys() != {"format", "seconds"}:
        raise ValueError('it must have the keys "format" and "seconds", and no others')
    _check(document["seconds"], ["seconds"])
    return document["seconds"]


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A careless merge leaves a key twice, and the next record would silently drop one."""
    entries = {}
    for name, value in pairs:
        if name in entries:
            raise ValueError(f"{name!r} appears twice")
        entries[name] = value
    return entries


def _check(value: Any, place: list[str]) -> None:
    if len(place) == 4:  # under a cell, a test and a figure
        if type(value) not in (int, float) or not 0 < value < math.inf:
            raise ValueError(f"{' > '.join(place)} is not a time above zero")
    elif not isinstance(value, dict):
        raise ValueError(f"{' > '.join(place)} is not a mapping")
    else:
        for name, inner in value.items():
            _check(inner, [*place, name])


def _replace(path: Path, text: str) -> None:
    draft = path.with_name(f".{path.name}.draft")  # one name will do, under the lock
    try:
        with draft.open("w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        with contextlib.suppress(FileNotFoundError):
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
