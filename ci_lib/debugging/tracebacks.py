"""Tracebacks without the frames that only start ranks and wait for them."""

from __future__ import annotations

import re
import traceback
from collections.abc import Iterator, Sequence

from ci_lib.imports import kinds

_LAUNCHER = re.compile(
    r"/torch/(multiprocessing/spawn\.py|distributed/(elastic/|launcher/|run\.py|launch\.py)"
    r"|testing/_internal/common_distributed\.py)"
)


def is_folded(file: str) -> bool:
    return kinds.is_ours(file) or bool(_LAUNCHER.search(file))


def shown(files: Sequence[str]) -> list[int]:
    """Return the indices of the frames to show, given their files from the outermost on.

    All that comes before the user's first frame has only started it. Where none is the user's, all are shown.
    """
    first = next((index for index, file in enumerate(files) if kinds.is_users(file)), None)
    if first is None:
        return list(range(len(files)))
    return [index for index in range(first, len(files)) if not is_folded(files[index])]


def format_exception(error: BaseException) -> str:
    whole = traceback.TracebackException(type(error), error, error.__traceback__)
    for part in _parts(whole):
        part.stack[:] = [part.stack[index] for index in shown([frame.filename for frame in part.stack])]
    return "".join(whole.format())


def format_frames(error: BaseException) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    return "".join(traceback.format_list([frames[index] for index in shown([f.filename for f in frames])]))


def _parts(whole: traceback.TracebackException) -> Iterator[traceback.TracebackException]:
    """Yield the exception, those of its chain, and the members of a group. Python has broken any circle."""
    waiting = [whole]
    while waiting:
        yield (part := waiting.pop())
        waiting += filter(None, (part.__cause__, part.__context__, *(getattr(part, "exceptions", ()) or ())))
