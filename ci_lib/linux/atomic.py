"""Replaces a file so that readers find the old one or the new one, and never a part."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO


@contextlib.contextmanager
def replacing(path: Path, is_only_writer: bool = False) -> Iterator[IO[bytes]]:
    """Yield a draft beside the path, which takes its place if the block ends without an error.

    An only writer always uses the same draft, so the next write removes the draft that a kill has left.
    """
    draft = path.with_name(f".{path.name}.draft" if is_only_writer else f".draft-{os.urandom(6).hex()}")
    with replacing_by(draft, path), draft.open("wb" if is_only_writer else "xb") as file:
        yield file


@contextlib.contextmanager
def replacing_by(draft: Path, path: Path) -> Iterator[Path]:
    """The block makes the draft. It then takes the path's place, or is removed after an error."""
    try:
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
