"""Reading the stacks that `faulthandler` writes: each thread, innermost frame first."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from itertools import takewhile

from ci_lib.debugging import places
from ci_lib.imports.kinds import is_users

_FRAME = re.compile(r'File "(?P<file>.*)", line (?P<line>\d+) in (?P<function>.*)')
_RENDEZVOUS = re.compile(r"/torch/distributed/(distributed_c10d|rendezvous)\.py$")
_POOL = re.compile(r"/python[\d.]+t?/(multiprocessing/|concurrent/|asyncio/|threading\.py|selectors\.py)")
_HARNESS = re.compile(
    r'\s*File "(.*/(pluggy|unittest)/[^/]*|.*/_pytest/.*|<string>'
    r'|.*/ci_lib/(worker|warm|collectives|races|children|ports|debugging)/.*)"'
)
_EMPTY_THREAD = re.compile(r"^Thread .*first\):\n\n", re.MULTILINE)
_ROOT = "./"
_C_STACK = "Current thread's C stack trace"  # from Python 3.14, after the Python stacks


def from_root(dump: str, root: str) -> str:
    """Name the project's files from its root, as in "./tests/test_a.py"."""

    def renamed(frame: re.Match[str]) -> str:
        file = places.from_root(frame["file"], root) if is_users(frame["file"]) else "/"
        return frame[0] if file.startswith("/") else frame[0].replace(frame["file"], _ROOT + file, 1)

    return _FRAME.sub(renamed, dump)


def tidy(dump: str, source: Callable[[str, int], str]) -> str:
    """Drop pytest's frames, our own and the list of extension modules, and add the source lines that matter."""
    lines = dump.partition("\nExtension modules:")[0].splitlines()
    text = "\n".join(line for line in lines if not _HARNESS.match(line))
    text = _EMPTY_THREAD.sub("", text).strip()
    frames = _frames(text)
    for frame in sorted({*frames[:1], *_own(frames)[:1]}, key=lambda frame: -frame.end()):
        if code := source(frame["file"], int(frame["line"])).strip()[:200]:
            text = f"{text[: frame.end()]}\n    {code}{text[frame.end() :]}"
    return text


def place(stack: str) -> str:
    """Return the user's own line, as " in test_sum (tests/test_a.py:12), calling all_reduce", or nothing."""
    frames = _frames(stack)
    if not frames:
        return ""
    frame = (_own(frames) or frames)[0]
    call = "" if frame is frames[0] else f", calling {frames[0]['function']}"
    file = frame["file"].removeprefix(_ROOT) if _own([frame]) else frame["file"].rpartition("/")[2]
    return f" in {frame['function']} ({file}:{frame['line']}){call}"


def is_in_rendezvous(stack: str) -> bool:
    """Ranks also wait for each other where no record can tell: to make the first group, or with recording off."""
    return any(_RENDEZVOUS.search(frame["file"]) for frame in _frames(stack)[:1])


def is_between_tasks(stack: str) -> bool:
    """Say whether this is the stack of a pool's worker that has no task."""
    return any(frame["function"] in ("worker", "_process_worker") for frame in _in_pool_code(stack))


def awaits_pool(stack: str) -> bool:
    return any(
        re.search(r"/(pool\.py$|concurrent/|asyncio/)", frame["file"]) for frame in _in_pool_code(stack)
    )


def _in_pool_code(stack: str) -> Iterator[re.Match[str]]:
    return takewhile(lambda frame: _POOL.search(frame["file"]), _frames(stack))


def _frames(stack: str) -> list[re.Match[str]]:
    """Return the frames of the main thread, which comes last."""
    python = stack.partition(_C_STACK)[0]
    return list(_FRAME.finditer(python, max(0, python.rfind("(most recent call first):"))))


def _own(frames: list[re.Match[str]]) -> list[re.Match[str]]:
    return [frame for frame in frames if frame["file"].startswith(_ROOT) or is_users(frame["file"])]
