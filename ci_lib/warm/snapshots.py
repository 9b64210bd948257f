"""This finds the snapshots that suit a program, and has new ones recorded.

A key has one line for each *step* of a program's first imports. A `spawn` child has a step for each module that its
target names, so one snapshot serves all the programs whose keys begin with its own.
"""

from __future__ import annotations

import contextlib
import posix
import signal
import socket
from dataclasses import replace

from ci_lib.linux import processes
from ci_lib.linux.clock import monotonic
from ci_lib.warm import messages, pool, standbys
from ci_lib.warm.messages import RecordingBegan, Refused, SafePoint, Snapshot, Stopped
from ci_lib.warm.pool import Kind, Parent, Traits
from ci_lib.warm.program import ProgramRequest

_IMPORT_SECONDS, _IDLE_SECONDS, _IDLE_TICKS = 120.0, 2.0, 4


def suitable(request: ProgramRequest, traits: Traits) -> list[Parent]:
    """Those that have done the most come first."""
    key = request.key
    found = (known for known in pool.of_kind(Kind.SNAPSHOT, traits) if key.startswith(known.key))
    return sorted(found, key=lambda snapshot: -len(snapshot.key))


def record(origin: Parent, request: ProgramRequest) -> Parent | Refused | None:
    """Return a snapshot that has done more of the first imports than `origin`, if there can be one.

    A recorder that has to stop has gone too far, so a second one goes only to its last safe point.
    """
    if request.key == origin.key or origin.why_last or request.key in origin.failed_keys:
        return None
    for _ in range(2):
        known = pool.stops.get(request.key, Stopped(""))
        answer, received = pool.ask(origin, replace(request, records=True, until=known.safe_point))
        if isinstance(answer, Refused):
            return answer
        assert isinstance(answer, RecordingBegan)
        with socket.socket(fileno=received[0]) as connection:
            outcome = _follow(connection, answer.pid)
            if isinstance(outcome, Snapshot):
                added = pool.add(Kind.SNAPSHOT, connection.dup(), origin.traits, key=outcome.key)
                added.why_last = known.why if outcome.is_last else ""
                return added
        if isinstance(outcome, Refused):
            pool.cold_keys[request.key] = outcome.why
            return outcome
        if not outcome.safe_point or outcome.safe_point == known.safe_point:
            origin.failed_keys[request.key] = outcome.why
            break
        pool.stops[request.key] = outcome
    return None


def _follow(connection: socket.socket, recorder: int) -> Snapshot | Stopped | Refused:
    """An import that waits, perhaps for this very process, ends the recording."""
    point, deadline, ticks = "", monotonic() + _IMPORT_SECONDS, 0
    try:
        while monotonic() < deadline:
            if not standbys.has_message(connection, _IDLE_SECONDS):
                earlier, ticks = ticks, getattr(processes.look_up(recorder), "cpu_ticks", 0)
                if ticks - earlier < _IDLE_TICKS:
                    break
                continue
            message, _ = messages.receive(connection)
            if isinstance(message, SafePoint):
                point = message.module
                continue
            assert isinstance(message, (Snapshot, Stopped, Refused))
            recorder = 0
            return replace(message, safe_point=point) if isinstance(message, Stopped) else message
        return Stopped("an import waits", point)
    except (OSError, EOFError):
        recorder = 0
        return Stopped("an import ends its process", point)
    finally:
        if recorder:
            with contextlib.suppress(ProcessLookupError):
                posix.kill(recorder, signal.SIGKILL)
