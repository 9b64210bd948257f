"""The files of baselines, by cell and test. One has the seconds of timings, and the other the steps of training."""

from __future__ import annotations

import contextlib
import fcntl
import json
import math
import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ci_lib.linux import atomic
from ci_lib.model.codec import Codec
from ci_lib.model.ipc.gang_files import RECORD_VARIABLE

FORMAT_VERSION = 1
FILE_VARIABLE = "CI_LIB_BASELINES"
# In a copy of the project, these name that copy and a log of the recordings, which the caller replays.
COPY_VARIABLE, LOG_VARIABLE, LOG = "CI_LIB_PROJECT_COPY", "CI_LIB_BASELINE_LOG", "baselines.jsonl"
_SECONDS, _TRAINING = "seconds", "training"  # the section that a file has

Steps = dict[str, dict[str, str]]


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
    steps: dict[str, dict[str, str]] = field(default_factory=dict)  # of a training, in place of `seconds`


_RECORDINGS: Codec[Recording] = Codec(Recording)


def is_recording(value: str) -> bool:
    if value not in ("", "0", "1"):
        raise ValueError(f"{RECORD_VARIABLE} is {value!r}. Set it to 1 to record, or to 0 to compare.")
    return value == "1"


def this_processor() -> str:
    """Return its model. Arm's have only numbers, for the maker and the part."""
    lines = Path("/proc/cpuinfo").read_text(errors="replace").splitlines()
    fields = (line.partition(":") for line in lines)
    names = ("model name", "CPU implementer", "CPU part")
    return " ".join(
        dict.fromkeys(" ".join(value.split()) for name, _, value in fields if name.strip() in names)
    )


def look_up(path: Path, key: Key) -> float | None:
    document = _load(path, _SECONDS)
    seconds: float | None = document[_SECONDS].get(_cell(document, key), {}).get(key.test, {}).get(key.figure)
    return seconds


def _cell(document: Any, key: Key) -> str:
    """A cell's own name belongs to the first processor that has recorded in it."""
    first = document.get("processors", {}).get(key.cell, key.processor)
    return key.cell if first == key.processor else f"{key.cell} on {key.processor}"


def training_file(timings: Path) -> Path:
    return timings.with_name(f"{timings.stem}.training.json")


def look_up_training(path: Path, key: Key) -> Steps | None:
    steps: Steps | None = _load(path, _TRAINING)[_TRAINING].get(key.cell, {}).get(key.test)
    return steps


def record_training(path: Path, key: Key, steps: Steps) -> None:
    _record_training(path, key, steps)
    log_for_caller(path, key, 0.0, steps)


def _record_training(path: Path, key: Key, steps: Steps) -> None:
    with _rewriting(path, _TRAINING) as document:
        cells = document[_TRAINING]
        cells[key.cell] = dict(sorted({**cells.get(key.cell, {}), key.test: steps}.items()))
        document[_TRAINING] = dict(sorted(cells.items()))


def log_for_caller(path: Path, key: Key, seconds: float, steps: Steps | None = None) -> None:
    if log := os.environ.get(LOG_VARIABLE):
        path, root = path.resolve(), Path(os.environ[COPY_VARIABLE]).resolve()
        file = path.relative_to(root) if path.is_relative_to(root) else path
        with open(log, "ab", buffering=0) as lines:
            lines.write(_RECORDINGS.encode(Recording(str(file), key, seconds, steps or {})))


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
        elif recording.steps:
            _record_training(root / file, recording.key, recording.steps)
        else:
            record(root / file, recording.key, recording.seconds)
    return outside


def record(path: Path, key: Key, seconds: float) -> None:
    with _rewriting(path, _SECONDS) as document:
        if key.processor:
            document.setdefault("processors", {}).setdefault(key.cell, key.processor)
        tests = document[_SECONDS].setdefault(_cell(document, key), {})
        tests.setdefault(key.test, {})[key.figure] = float(f"{seconds:.4g}")


@contextlib.contextmanager
def _rewriting(path: Path, section: str) -> Iterator[Any]:
    path = path.resolve()  # a link stays a link
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        # The lock is on the folder: the file is about to be replaced, and a lock file would be litter.
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX)
            document = _load(path, section)
            yield document
            _replace(path, json.dumps(document, indent=2, sort_keys=section == _SECONDS) + "\n")
        finally:
            os.close(folder)
    except OSError as error:
        raise BaselineError(
            f"Cannot write {path}: {error.strerror}. Make its folder writable, or name another file."
        ) from None


def _load(path: Path, section: str) -> Any:
    try:
        return _parse(path.read_text(encoding="utf-8-sig"), section)
    except FileNotFoundError:
        return {"format": FORMAT_VERSION, section: {}}
    except OSError as error:
        raise BaselineError(
            f"Cannot read {path}: {error.strerror}. Correct it, or name another file."
        ) from None
    except (ValueError, RecursionError) as error:
        raise BaselineError(
            f"The baselines in {path} are refused, and left as they are: {error}. "
            "Mend or restore the file, or delete it and record again."
        ) from None


def _parse(text: str, section: str) -> Any:
    document = json.loads(text, object_pairs_hook=_without_repeats)
    version = document.get("format") if isinstance(document, dict) else None
    if version != FORMAT_VERSION:
        raise ValueError(f"its format is {version!r}, and this ci-lib reads format {FORMAT_VERSION}")
    if document.keys() - {"processors"} != {"format", section}:
        raise ValueError(f'it must have the keys "format" and "{section}", and no other but "processors"')
    if not isinstance(document.get("processors", {}), dict):
        raise ValueError("processors is not a mapping")
    _check(document[section], [section])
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
    if place[0] == _TRAINING and len(place) == 5:  # under a cell, a test, a step and a label
        if not isinstance(value, str):
            raise ValueError(f"{' > '.join(place)} is not a text")
    elif place[0] == _SECONDS and len(place) == 4:  # under a cell, a test and a figure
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
