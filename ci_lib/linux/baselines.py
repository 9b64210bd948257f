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

from ci_lib.linux import atomic
from ci_lib.model.codec import Codec

FORMAT_VERSION = 1
FILE_VARIABLE = "CI_LIB_BASELINES"
# In a copy of the project, these name that copy and a log of the recordings, which the caller replays.
COPY_VARIABLE, LOG_VARIABLE, LOG = "CI_LIB_PROJECT_COPY", "CI_LIB_BASELINE_LOG", "baselines.jsonl"


class BaselineError(Exception):
    """Its text is the whole message: cause and remedy."""


@dataclass(frozen=True)
class Key:
    cell: str
    test: str
    figure: str
    processor: str = ""


@dataclass(frozen=True)
class Recording:
    file: str  # from the project's root, or absolute if it is outside the project
    key: Key
    seconds: float


_RECORDINGS: Codec[Recording] = Codec(Recording)


def this_processor() -> str:
    """Return its model. Arm's have only numbers, for the maker and the part."""
    lines = Path("/proc/cpuinfo").read_text(errors="replace").splitlines()
    fields = (line.partition(":") for line in lines)
    names = ("model name", "CPU implementer", "CPU part")
    return " ".join(
        dict.fromkeys(" ".join(value.split()) for name, _, value in fields if name.strip() in names)
    )


def look_up(path: Path, key: Key) -> float | None:
    document = _load(path)
    seconds: float | None = (
        document["seconds"].get(_cell(document, key), {}).get(key.test, {}).get(key.figure)
    )
    return seconds


def _cell(document: Any, key: Key) -> str:
    """A cell's own name belongs to the first processor that has recorded in it."""
    first = document.get("processors", {}).get(key.cell, key.processor)
    return key.cell if first == key.processor else f"{key.cell} on {key.processor}"


def log_for_caller(path: Path, key: Key, seconds: float) -> None:
    if log := os.environ.get(LOG_VARIABLE):
        path, root = path.resolve(), Path(os.environ[COPY_VARIABLE]).resolve()
        file = path.relative_to(root) if path.is_relative_to(root) else path
        with open(log, "ab", buffering=0) as lines:
            lines.write(_RECORDINGS.encode(Recording(str(file), key, seconds)))


def replay(log: Path, root: Path) -> set[Path]:
    """Record each figure of the log by itself, so that other jobs' figures stay. Return the files outside `root`."""
    outside = set()
    for line in log.read_bytes().splitlines() if log.exists() else ():
        try:
            recording = _RECORDINGS.decode(line)
        except ValueError:
            raise BaselineError(
                f"{log} is damaged, so not all baselines were kept. Record them again."
            ) from None
        file = Path(recording.file)
        if file.is_absolute() or ".." in file.parts:
            outside.add(file)
        else:
            record(root / file, recording.key, recording.seconds)
    return outside


def record(path: Path, key: Key, seconds: float) -> None:
    path = path.resolve()  # a link stays a link
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        # The lock is on the folder: the file is about to be replaced, and a lock file would be litter.
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX)
            document = _load(path)
            if key.processor:
                document.setdefault("processors", {}).setdefault(key.cell, key.processor)
            tests = document["seconds"].setdefault(_cell(document, key), {})
            tests.setdefault(key.test, {})[key.figure] = float(f"{seconds:.4g}")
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
        return {"format": FORMAT_VERSION, "seconds": {}}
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
    if document.keys() - {"processors"} != {"format", "seconds"}:
        raise ValueError('it must have the keys "format" and "seconds", and no other but "processors"')
    if not isinstance(document.get("processors", {}), dict):
        raise ValueError("processors is not a mapping")
    _check(document["seconds"], ["seconds"])
    return document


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
    with atomic.replacing(path, is_only_writer=True) as draft:  # under the lock
        draft.write(text.encode())
        draft.flush()
        os.fsync(draft.fileno())
        with contextlib.suppress(FileNotFoundError):
            shutil.copymode(path, draft.name)
