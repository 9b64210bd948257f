"""Where a gang's traces are. The supervisor can read only its own node's, so other nodes send theirs."""

from __future__ import annotations

import os
from collections.abc import Iterator

from ci_lib.model.ipc.protocol import TraceChunk

_CHUNK = 1 << 20


def folder_in(gang: str) -> str:
    return f"{gang}/training"


def chunks(gang: str, rank: int) -> Iterator[TraceChunk]:
    for name in (name for name in os.listdir(folder_in(gang)) if name.split(".")[1] == str(rank)):
        yield TraceChunk(name, "")
        with open(f"{folder_in(gang)}/{name}") as file:
            while text := file.read(_CHUNK):
                yield TraceChunk(name, text)


def add_chunk(gang: str, chunk: TraceChunk) -> None:
    os.makedirs(folder_in(gang), exist_ok=True)
    with open(f"{folder_in(gang)}/{os.path.basename(chunk.name)}", "a") as file:
        file.write(chunk.text)
