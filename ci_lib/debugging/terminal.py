"""Lends the caller's terminal to pdb, in any process of a gang.

It concerns only a debugger that would read from /dev/null, or from that terminal. One that a test has given its own
input is left alone. One rank of a gang may stop, and so may the processes that are no rank.
"""

from __future__ import annotations

import contextlib
import fcntl
import functools
import os
import sys
from collections.abc import Iterator
from types import FrameType, ModuleType

from ci_lib.debugging import stops
from ci_lib.linux import descriptors, gang_env
from ci_lib.model.ipc.gang_files import debugged_rank_file, terminal_file

TYPE_CHECKING = False  # every test process imports pdb, and so this file
if TYPE_CHECKING:
    from typing import Any, TextIO

    from ci_lib.model.suite import Debug

_POLL_SECONDS = 0.1
_given_rank: int | None = None
_has_said_why_not = False
_prompts = 0  # that are open in this process; pdb's `debug` command nests them


def publish(job_folder: str, lent: Debug) -> None:
    from ci_lib.model.job_spec import DEBUGS

    with open(terminal_file(job_folder), "wb") as file:
        file.write(DEBUGS.encode(lent))


def is_lent() -> bool:
    return _lent() is not None


def begin_child(rank: int | None) -> None:
    """`rank` is what the child's arguments say. That counts until it has joined a group."""
    global _given_rank
    _given_rank = rank


def follow_pdb(module: ModuleType) -> None:
    set_trace, interaction = module.Pdb.set_trace, module.Pdb.interaction

    @functools.wraps(set_trace)
    def followed_set_trace(self: Any, frame: FrameType | None = None, **options: Any) -> None:
        if _needs_the_terminal(self):
            if _lent() is None:
                rank = _rank() or 0
                raise module.bdb.BdbQuit(
                    f"to stop at this breakpoint, run `ci-lib test` with --debug-rank {rank}"
                )
            if not may_stop():
                return
        set_trace(self, frame or sys._getframe(1), **options)  # last, since pdb traces whatever follows

    @functools.wraps(interaction)
    def followed_interaction(self: Any, *args: Any, **kwargs: Any) -> None:
        if not _needs_the_terminal(self) or _lent() is None:
            interaction(self, *args, **kwargs)
        elif may_stop():
            with borrowed(), _replaced(self, stdin=sys.stdin, stdout=sys.stdout):
                interaction(self, *args, **kwargs)
        else:
            self.set_continue()

    module.Pdb.set_trace, module.Pdb.interaction = followed_set_trace, followed_interaction


def post_mortem(error: BaseException) -> None:
    """Under pytest's --pdb, stop in a child that an exception is about to end."""
    lent = _lent()
    if lent and lent.is_post_mortem and error.__traceback__ and may_stop():
        import pdb

        from ci_lib.debugging import tracebacks

        with borrowed():
            print(tracebacks.format_exception(error), end="")
            pdb.post_mortem(error.__traceback__)


def may_stop() -> bool:
    """Say whether this process gets the terminal. If not, its output says why, once."""
    global _has_said_why_not
    lent, rank = _lent(), _rank()
    if lent is None or rank is None:
        return lent is not None
    chosen = _first_to_stop(rank) if lent.is_for_any_rank else lent.rank
    if rank != chosen and not _has_said_why_not:
        _has_said_why_not = True
        print(
            f"ci-lib: rank {rank} does not stop in the debugger, since the terminal is for rank {chosen}. "
            f"`ci-lib test --debug-rank {rank}` stops here.",
            file=sys.stderr,
        )
    return rank == chosen


@contextlib.contextmanager
def borrowed() -> Iterator[None]:
    """Make the terminal this process's standard input and output. No deadline passes meanwhile."""
    global _prompts
    lent = _lent()
    assert lent
    with contextlib.ExitStack() as stack:
        stack.enter_context(stops.stopped())
        if not _prompts:
            stack.enter_context(_turn())
            streams = _streams(lent, os.getpid())
            for fd, stream in enumerate(streams):
                stack.enter_context(descriptors.redirected(fd, stream.fileno()))
            # `input` edits lines only on these very descriptors.
            stdin, stdout = _standard_streams() if streams[0].isatty() else streams
            stack.enter_context(_replaced(sys, stdin=stdin, stdout=stdout))
            stack.callback(stdout.flush)
            _introduce(os.getpid())
        _prompts += 1
        try:
            yield
        finally:
            _prompts -= 1


@functools.cache
def _introduce(pid: int) -> None:
    rank, test = _rank(), os.environ.get("PYTEST_CURRENT_TEST", "").rpartition(" ")[0]
    who = f"process {pid}" if rank is None else f"rank {rank}"
    print(f"\n{who}{test and ' of '}{test} has the terminal.")


@functools.cache
def _streams(lent: Debug, _pid: int) -> tuple[TextIO, TextIO]:
    """They stay open, since commands from a pipe may have been read ahead."""
    stdin = os.open(lent.stdin, os.O_RDONLY | os.O_NOCTTY)
    stdout = os.open(lent.stdout, os.O_WRONLY | os.O_APPEND | os.O_NOCTTY)
    return os.fdopen(stdin), os.fdopen(stdout, "w", buffering=1, errors="backslashreplace")


def _standard_streams() -> tuple[TextIO, TextIO]:
    return os.fdopen(0, closefd=False), os.fdopen(1, "w", 1, errors="backslashreplace", closefd=False)


@contextlib.contextmanager
def _turn() -> Iterator[None]:
    """Wait until the terminal is free. A gang keeps it to its end, so that steps in two tests do not alternate."""
    from ci_lib.linux.clock import sleep

    gang = gang_env.gang()
    owner = f"{terminal_file(gang)}.owner"
    while True:
        with open(terminal_file(gang), "rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            try:
                if _take(owner, gang):
                    yield
                    return
            finally:
                fcntl.flock(lock, fcntl.LOCK_UN)  # a fork may have the file open too
        sleep(_POLL_SECONDS)


def _take(owner: str, gang: str) -> bool:
    """A session that has collected lives on beside the tests, so only a gang that is in a test keeps the terminal."""
    if os.path.exists(owner):  # the link's target, which goes when that gang ends
        return os.readlink(owner) == gang
    with contextlib.suppress(FileNotFoundError):
        os.unlink(owner)
    if "PYTEST_CURRENT_TEST" in os.environ:
        os.symlink(gang, owner)
    return True


@contextlib.contextmanager
def _replaced(owner: object, **values: object) -> Iterator[None]:
    earlier = {name: getattr(owner, name) for name in values}
    vars(owner).update(values)
    try:
        yield
    finally:
        vars(owner).update(earlier)


def _needs_the_terminal(debugger: Any) -> bool:
    try:
        source = os.fstat((sys.stdin if debugger.use_rawinput else debugger.stdin).fileno())
        lent = _lent()
        return any(
            os.path.samestat(source, os.stat(path)) for path in (os.devnull, *([lent.stdin] if lent else []))
        )
    except (AttributeError, OSError, ValueError):  # it is no file
        return False


def _lent() -> Debug | None:
    try:
        with open(terminal_file(gang_env.gang()), "rb") as file:
            line = file.read()
    except (KeyError, OSError):  # it is in no gang, or its job has no terminal
        return None
    from ci_lib.model.job_spec import DEBUGS

    return DEBUGS.decode(line)


def _rank() -> int | None:
    dist: Any = sys.modules.get("torch.distributed")
    if getattr(dist, "is_initialized", bool)():
        return int(dist.get_rank())
    rank = os.environ.get("RANK", "")
    return int(rank) if _given_rank is None and rank.isdecimal() else _given_rank


def _first_to_stop(rank: int) -> int:
    link = debugged_rank_file(gang_env.gang())
    with contextlib.suppress(FileExistsError):
        os.symlink(str(rank), link)
    return int(os.readlink(link))
