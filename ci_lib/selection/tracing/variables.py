"""Notes the variables that a process reads. A walk over the environment reads all of them."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from os import fsdecode

from ci_lib.selection import log
from ci_lib.selection.tracing import callers, writer

TYPE_CHECKING = False  # `typing` is slow to import
if TYPE_CHECKING:
    from typing import Any

# These are the very objects that our own walks gave as names, and that we will read.
_copying: dict[object, object] = {}


def install() -> None:
    environ: Any = type(os.environ)
    read, walk = environ.__getitem__, environ.__iter__

    def noted_read(self: Any, name: Any) -> Any:
        _note_read(name)
        return read(self, name)

    def noted_walk(self: Any) -> Iterator[Any]:
        names = tuple(walk(self))
        _note_walk(names)
        return iter(names)

    environ.__getitem__, environ.__iter__ = noted_read, noted_walk
    for note in (_note_read, _note_walk):
        vars(note)["_dynamo_marked_constant"] = True  # so `torch.compile` calls it, and does not trace it


def _note_read(name: object) -> bool:
    if isinstance(name, (str, bytes)) and _copying.pop(name, None) is not name:
        writer.note(log.VARIABLE, fsdecode(name).replace("\0", ""))
    return True


def _note_walk(names: tuple[object, ...]) -> bool:
    if callers.is_our_walk(sys._getframe(2)):
        _copying.update(zip(names, names))
    else:
        writer.note(log.VARIABLE, log.EVERY_VARIABLE)
    return True
