"""Runs a round, waits for a save, and runs the next."""

from __future__ import annotations

import contextlib
import filecmp
import linecache
import os
import select
import shutil
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from ci_lib.execution.cancellation import Cancelled
from ci_lib.host import provenance
from ci_lib.host.job import Request, Run, execute
from ci_lib.host.placement import Invocation
from ci_lib.model.errors import UsageError
from ci_lib.model.ipc.gang_files import ACCESSES_LOG
from ci_lib.model.job_record import JobRecord
from ci_lib.model.job_spec import Watch
from ci_lib.reports.failure_text import printable
from ci_lib.watch_mode.changes import Changes
from ci_lib.watch_mode.executor import Resident

_MOST_NAMED = 3


def run(request_for: Callable[[Invocation], Request], invocation: Invocation, this_run: Run) -> int:
    """Return only when a signal or the deadline has ended the command."""
    if invocation.nodes > 1:
        raise UsageError("--watch works on one node. Add --nnodes 1.")
    resident, stop = Resident(), this_run.stop
    request = request_for(replace(invocation, run_here=resident.run))
    kept: dict[tuple[str, int], list[Path]] = {}
    own = [this_run.results, *filter(None, [this_run.junit])]
    with contextlib.suppress(Cancelled, KeyboardInterrupt), contextlib.ExitStack() as stack:
        stack.callback(resident.close)
        changes = stack.enter_context(contextlib.closing(Changes(this_run.root, request.paths, own)))
        while True:
            began = time.time_ns()
            job = execute(request, this_run)
            changes.end_round(Path(job.folder, ACCESSES_LOG), began, resident.ended)
            if stop.fault:
                break
            _wait_for_a_save(changes, this_run.root)
            resident.watch = Watch(_failures(job, resident.watch), changes.shares_files)
            _remove_results(Path(job.folder), kept)
            # A new command would not remember these.
            linecache.clearcache()
            provenance.commit_of.cache_clear()
    assert stop.fault
    return stop.fault.exit_code


def _wait_for_a_save(changes: Changes, root: Path) -> None:
    is_announced = False
    while not (decision := changes.look()).saved:
        if decision.given_up:
            _say(
                f"warning: {_names(decision.given_up, root)} changed during several rounds in a row. ci-lib takes "
                "that for the work of the tests, and starts no round for it."
            )
        if not is_announced:
            keys = "Enter runs the tests again, and Ctrl-C stops" if _has_terminal() else "Ctrl-C stops"
            _say(f"waiting for a file to be saved; {keys}")
            is_announced = True
        if _has_terminal() and select.select([0], [], [], 0)[0] and os.read(0, 4096):
            return
    _say(f"\nchanged: {_names(decision.saved, root)}")


def _has_terminal() -> bool:
    """A job in the background would be stopped if it read from its terminal."""
    try:
        return os.tcgetpgrp(0) == os.getpgrp()
    except OSError:
        return False


def _failures(job: JobRecord, earlier: Watch) -> dict[str, float]:
    """A failure stands until its test has run again. After a syntax error, for one, it has not."""
    failed = dict(earlier.failed)
    for test, attempts in job.attempts.items():
        failed.pop(test.partition("::")[0], None)
        if attempts and attempts[-1].is_own_failure:
            failed[test] = attempts[-1].seconds
        elif attempts and not attempts[-1].outcome.is_bad and not job.all_faults():
            failed.pop(test, None)
    return failed


def _remove_results(folder: Path, kept: dict[tuple[str, int], list[Path]]) -> None:
    """A round's results take the place of the last one's.

    What a test has left in `files` may be the only copy of something, so it goes only if an earlier round has left
    the same. `kept` has those files, by name and size.
    """
    with contextlib.suppress(OSError):
        old = Path(tempfile.mkdtemp(prefix=f"{folder.name}-", dir=folder.parent))
        folder.rename(old)
        has_kept = False
        for path in [path for path in old.rglob("*") if path.is_symlink() or not path.is_dir()]:
            alike = kept.get(key := (path.name, path.lstat().st_size), [])
            if path.is_relative_to(old / "files") and not any(_is_copy(path, other) for other in alike):
                kept[key] = [path, *alike]
                has_kept = True
            else:
                path.unlink()
        if not has_kept:
            shutil.rmtree(old)


def _is_copy(path: Path, other: Path) -> bool:
    try:
        if path.is_symlink() or other.is_symlink():
            return path.readlink() == other.readlink()
        return filecmp.cmp(path, other, shallow=False)
    except OSError:
        return False


def _names(paths: Sequence[str], root: Path) -> str:
    more = f" and {len(paths) - _MOST_NAMED} more" if len(paths) > _MOST_NAMED else ""
    return ", ".join(os.path.relpath(path, root) for path in paths[:_MOST_NAMED]) + more


def _say(text: str) -> None:
    print(printable(text), flush=True)
