"""The writing end of the gang's ledger. `decisions.children` decides what the entries mean."""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Callable, Iterator
from os import getpid  # by name: tests patch the module

from ci_lib.linux.clock import monotonic
from ci_lib.model.ipc.child_entries import ENTRIES, BeyondLease, Conflict, Ended, Entry, Noticed
from ci_lib.model.ipc.gang_files import ledger_file
from ci_lib.model.text import clip, headline
from ci_lib.worker import gang_env

_SKIPS = ("SkipTest", "Skipped")
_shared_fixtures = 0  # how many are being set up


@contextlib.contextmanager
def shared_fixture() -> Iterator[None]:
    """What starts meanwhile will serve later tests too."""
    global _shared_fixtures
    _shared_fixtures += 1
    try:
        yield
    finally:
        _shared_fixtures -= 1


def is_in_shared_fixture() -> bool:
    return _shared_fixtures > 0


def write(entry: Entry, file: Callable[[str], str] = ledger_file) -> None:
    gang_env.append_evidence(file(gang_env.gang()), ENTRIES.encode(entry))


def notice(pid: int) -> None:
    write(Noticed(pid))


def report_conflict(why: str) -> None:
    write(Conflict(getpid(), why))


def report_mask(setting: str, needed: int) -> None:
    write(BeyondLease(setting, needed))


def is_skip(error: BaseException | None) -> bool:
    return any(cls.__name__ in _SKIPS for cls in type(error).__mro__)


def ended_by(error: BaseException, code: int = 1) -> Ended:
    message = headline(str(error) if is_skip(error) else f"{type(error).__name__}: {error}")
    frames = error.__traceback__
    while frames and str(frames.tb_frame.f_globals.get("__name__")).startswith("ci_lib.worker"):
        frames = frames.tb_next
    detail = clip("".join(traceback.format_exception(type(error), error, frames)), 16_000)
    return Ended(getpid(), code, monotonic(), message, detail, is_skip(error))
