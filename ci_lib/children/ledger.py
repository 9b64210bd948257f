"""The writing end of the gang's ledger. `children.rules.deaths` decides what the entries mean."""

from __future__ import annotations

import contextlib
import sys
import traceback
from collections.abc import Callable, Iterator
from os import getpid  # by name: tests patch the module

from ci_lib.children.entries import ENTRIES, BeyondLease, Conflict, Ended, Entry, Noticed, Survived
from ci_lib.debugging import places, tracebacks
from ci_lib.linux import gang_env
from ci_lib.linux.clock import monotonic
from ci_lib.model.ipc.gang_files import ledger_file
from ci_lib.model.text import clip, headline

_SKIPS = ("SkipTest", "Skipped")
_FAILED_WAIT = "_ci_lib_failed_wait"
_shared_fixtures = 0  # how many are being set up


@contextlib.contextmanager
def shared_fixture() -> Iterator[None]:
    """Mark the processes that start within this block as serving later tests too."""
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


def report_survived(error: BaseException, thread: str) -> None:
    """Report a thread's exception, or else a failed example's. The latter matters only where there are peers."""
    is_rank = getattr(sys.modules.get("torch.distributed"), "is_initialized", bool)()
    if thread or (is_rank and not is_skip(error)):
        end = ended_by(error)
        said = (end.message, end.detail, thread)
        write(Survived(end.pid, end.at, *said, bool(is_rank), end.is_failed_wait, end.place))


def mark_failed_wait(error: BaseException) -> None:
    vars(error)[_FAILED_WAIT] = True


def is_failed_wait(error: BaseException) -> bool:
    """Say whether the exception came from a recorded wait for a collective, or from a store's timeout."""
    store_error = getattr(sys.modules.get("torch.distributed"), "DistStoreError", None)
    return _FAILED_WAIT in vars(error) or type(error) is store_error


def ends_in_failed_wait(error: BaseException) -> bool:
    """Say whether the exception, or the last one of a group, came from such a wait."""
    return ends_in_failed_wait(members[-1]) if (members := _members(error)) else is_failed_wait(error)


def first_error(error: BaseException) -> tuple[str, str]:
    """Describe and place the exception that a group or a chain began with, if that can be the cause of the rest."""
    line = [error]
    while (earlier := _before(line[-1])) is not None and all(earlier is not seen for seen in line):
        line.append(earlier)
    first = line[-1]
    if first is error or is_skip(first) or is_failed_wait(first):
        return "", ""
    return describe(first), places.of_exception(first)


def describe(error: BaseException) -> str:
    """Return the exception's message, followed by its frames."""
    said = "".join(traceback.format_exception_only(type(error), error))
    return clip(said + tracebacks.format_frames(error), 8000)


def _members(error: BaseException) -> tuple[BaseException, ...]:
    is_group = any(cls.__name__ == "BaseExceptionGroup" for cls in type(error).__mro__)  # or the backport's
    return tuple(error.exceptions) if is_group else ()  # type: ignore[attr-defined]


def _before(error: BaseException) -> BaseException | None:
    if members := _members(error):
        return members[0]
    return error.__cause__ if error.__suppress_context__ else error.__context__


def is_skip(error: BaseException | None) -> bool:
    return any(cls.__name__ in _SKIPS for cls in type(error).__mro__)


def ended_by(error: BaseException, code: int = 1) -> Ended:
    message = headline(str(error) if is_skip(error) else f"{type(error).__name__}: {error}")
    detail = clip(tracebacks.format_exception(error), 16_000)
    first, first_place = first_error(error)
    return Ended(
        getpid(),
        code,
        monotonic(),
        message,
        detail,
        is_skip(error),
        first,
        is_failed_wait(error),
        places.of_exception(error),
        first_place,
    )
