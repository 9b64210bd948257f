"""The files in which ranks record their steps: one for each rank of each launch.

A line is a step's number and JSON. A rank writes whenever an optimizer has stepped, so a kill loses
nothing that was finished. Several optimizers may add to one step.
"""

from __future__ import annotations

import base64
import contextlib
import json
import os
import struct
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ci_lib.linux import gang_env
from ci_lib.training.rules import numbering
from ci_lib.training.rules.records import (
    BANDS,
    BEFORE,
    KINDS,
    SUMS,
    Activation,
    Incomparable,
    Piece,
    RankStep,
    Step,
)

_SKETCH = struct.Struct(f"<{BANDS * SUMS}f")
_LOST = "Its disk may have been full."


class TraceWriter:
    def __init__(self, folder: str, launch: int, rank: int, size: int) -> None:
        self._path = f"{folder}/{launch}.{rank}.{size}"
        with contextlib.suppress(OSError):  # the next line reports it
            os.makedirs(folder, exist_ok=True)
        gang_env.append_evidence(self._path, b"")

    def write(self, step: int, pieces: Mapping[str, Sequence[Piece]], facts: Mapping[str, Any]) -> None:
        content = {kind: [_encoded(piece) for piece in some] for kind, some in pieces.items()}
        line = json.dumps({**content, **facts}, separators=(",", ":"))
        gang_env.append_evidence(self._path, f"{step} {line}\n".encode())


def _encoded(piece: Piece) -> list[Any]:
    return [*piece[:-1], base64.b64encode(_SKETCH.pack(*piece.sketch)).decode()]


def _decoded(fields: list[Any]) -> Piece:
    return Piece._make([*fields[:-1], _SKETCH.unpack(base64.b64decode(fields[-1]))])


class _RankFile:
    def __init__(self, path: str) -> None:
        self._path = path
        self._starts: list[int] = []  # of each step
        self._end = 0
        with open(path, "rb") as file:
            for line in file:
                if not line.endswith(b"\n"):  # a kill has torn it
                    break
                if int(line[: line.index(b" ")]) > len(self._starts):
                    self._starts.append(self._end)
                self._end += len(line)

    def __len__(self) -> int:
        return len(self._starts)

    def read(self, index: int) -> RankStep:
        start, end = [*self._starts[index : index + 2], self._end][:2]
        with open(self._path, "rb") as file:
            lines = os.pread(file.fileno(), end - start, start).splitlines()
        step = RankStep()
        for line in lines:
            _add(step, json.loads(line.partition(b" ")[2]))
        return step


def _add(step: RankStep, line: dict[str, Any]) -> None:
    """What a wrapping optimizer has left replaces what the one inside it had."""
    for kind in KINDS:
        by_name: dict[str, list[Piece]] = {}
        for piece in map(_decoded, line.get(kind, ())):
            by_name.setdefault(piece.names[0], []).append(piece)
        known = step.pieces[kind]
        step.pieces[kind] = {**by_name, **known} if kind == BEFORE else {**known, **by_name}
    step.activations += map(Activation._make, line.get("activations", ()))
    for names, settings in line.get("settings", ()):
        step.settings.update(dict.fromkeys(names, settings))
    step.devices.update(line.get("devices", ()))
    step.place = step.place or line.get("place", "")
    step.may_reduce = step.may_reduce or line.get("may_reduce", False)
    step.problem = step.problem or line.get("problem", "")


class _Launch:
    """The steps that all its ranks have finished."""

    def __init__(self, files: dict[int, _RankFile]) -> None:
        self.files = files

    def __len__(self) -> int:
        return min(map(len, self.files.values()))

    def __getitem__(self, index: int) -> Step:
        return {rank: file.read(index) for rank, file in sorted(self.files.items())}


class Trace:
    """One run. Its steps are read when they are asked for."""

    def __init__(self, folder: str) -> None:
        found: dict[int, dict[int, _RankFile]] = {}
        sizes = {}
        for name in os.listdir(folder) if os.path.isdir(folder) else ():
            launch, rank, sizes[int(name.partition(".")[0])] = map(int, name.split("."))
            found.setdefault(launch, {})[rank] = _RankFile(f"{folder}/{name}")
        self._places: list[list[tuple[_Launch, int]]] = []  # of each step. A resumed run repeats some.
        self.counts: dict[int, int] = {}  # of each rank's steps in the last launch
        for launch, files in sorted(found.items()):
            if not any(files.values()):
                continue
            if len(files) < sizes[launch]:
                raise Incomparable(f"only {len(files)} of {sizes[launch]} ranks have left a record. {_LOST}")
            self.counts = {rank: len(file) for rank, file in files.items()}
            self._append(_Launch(files))

    def _append(self, launch: _Launch) -> None:
        start = numbering.steps_before(launch[0], len(self), self.latest) if len(launch) and len(self) else 0
        for index in range(len(launch)):
            if start + index == len(self):
                self._places.append([])
            self._places[start + index].append((launch, index))

    def __len__(self) -> int:
        return len(self._places)

    def versions(self, number: int) -> Iterator[Step]:
        """Yield the step each time that it was made. Steps count from 1."""
        return (launch[index] for launch, index in self._places[number - 1])

    def latest(self, number: int) -> Step:
        launch, index = self._places[number - 1][-1]
        return launch[index]
