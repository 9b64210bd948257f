"""This starts a process's Python children from a warm parent, wherever that means what a cold start means.

`subprocess`, `spawn` and `forkserver` all start their programs through one function, which this replaces.
"""

from __future__ import annotations

import os
import posix
import signal
import socket
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ci_lib.linux import boot, processes
from ci_lib.warm import (
    entry,
    hash_seeds,
    hidden,
    hints,
    imports,
    messages,
    parent,
    pool,
    python_command,
    snapshots,
    standbys,
    variables,
)
from ci_lib.warm.messages import ParentStarted, ProgramStarted, Refused, StartParent
from ci_lib.warm.pool import Kind, Parent, Traits
from ci_lib.warm.program import ProgramRequest
from ci_lib.warm.python_command import PythonCommand

_PREEXEC_FN = 20 if sys.version_info < (3, 11) else 21  # its place among the arguments of `fork_exec`


def fork_exec(cold: Callable[..., int], args: Sequence[Any], pickled: bytes | None, may_be_warm: bool) -> int:
    """`args` are for `_posixsubprocess.fork_exec`, and `pickled` is what `multiprocessing` has for the child."""
    try:
        env = variables.current() if args[5] is None else _decoded(args[5])
        folder = os.path.realpath(os.fsdecode(args[4] or "."))
        files = (os.path.join(folder, os.fsdecode(file)) for file in args[1])
        file = next((file for file in files if os.path.isfile(file) and os.access(file, os.X_OK)), "")
        command = python_command.parse(file, list(map(os.fsdecode, args[0])), env) if file else None
    except (OSError, ValueError, TypeError):  # the real call says what is wrong
        command = None
    if command is None:
        pool.dismiss_before_another_program()
    if command is None or boot.is_ours(command.target):
        return cold(*args)
    is_tracker = "multiprocessing.resource_tracker" in command.target
    chosen = {hash_seeds.CHOSEN: "1"} if is_tracker else hash_seeds.for_child(env, command.is_torchrun)
    own_env = {name: value for name, value in {**env, **chosen}.items() if name != hash_seeds.CHOSEN}
    name, why = hints.name_of(command), ""
    if may_be_warm and not is_tracker:
        why = _obstacle(command, env, folder, args) or hints.why_cold(name)
    if may_be_warm and not is_tracker and not why:
        request, fds = _request(command, name, own_env, folder, args, pickled)
        with pool.lock:
            answer = _start(request, fds)
        if isinstance(answer, ProgramStarted):
            return answer.pid
        why = answer.why
    pid = cold(*_with_variables(args, env, chosen))
    if is_tracker:
        imports.log_helper(pid, "the resource tracker of `multiprocessing`")
    elif why:
        imports.log_program(name, pid, os.getpid(), why)
    return pid


def _with_variables(args: Sequence[Any], env: Mapping[str, str], added: Mapping[str, str]) -> list[Any]:
    changed, preexec_fn = list(args), args[_PREEXEC_FN]

    def add_then_call() -> None:
        for name, value in added.items():
            os.putenv(name, value)
        preexec_fn()

    if args[5] is None and preexec_fn:  # the child inherits what that function leaves in the environment
        changed[_PREEXEC_FN] = add_then_call
    else:
        changed[5] = [os.fsencode(f"{name}={value}") for name, value in {**env, **added}.items()]
    return changed


def _decoded(entries: Sequence[bytes]) -> dict[str, str]:
    return dict(os.fsdecode(entry).partition("=")[::2] for entry in entries)


def _streams(args: Sequence[Any]) -> list[int]:
    """Return the descriptors that become the child's standard streams."""
    return [fd if fd >= 0 else own for own, fd in enumerate((args[6], args[9], args[11]))]


def _obstacle(command: PythonCommand, env: Mapping[str, str], folder: str, args: Sequence[Any]) -> str:
    implied = {"-u": "PYTHONUNBUFFERED", "-B": "PYTHONDONTWRITEBYTECODE"}
    options = [option for option in command.options if not env.get(implied.get(option, ""))]
    is_own = command.is_multiprocessing and not _has_own_options()
    settings = args[_PREEXEC_FN - 4 : _PREEXEC_FN + 1]  # group, groups, user and umask come before it
    streams = _streams(args)
    if options and not is_own:
        return f"the interpreter is given the option {options[0]}"
    if not command.kind:
        return "the program comes from standard input"
    if tuple(settings) != (None, None, None, -1, None) or not args[2]:
        return "it is started with `preexec_fn`, `close_fds=False`, or another user or umask"
    if not all(_is_inherited(own) for own, fd in enumerate(streams) if fd == own):
        return "one of its standard streams is closed"
    if any(map(os.isatty, streams)):
        return "it has a terminal"
    if not env.get("PYTHONHASHSEED", "").isdecimal():
        return "PYTHONHASHSEED is not set, so each interpreter draws its own"
    if len(args[3]) + 4 > messages.MAX_FDS:
        return "it is given too many descriptors"
    if command.kind == "script" and not _is_source(os.path.join(folder, command.target)):
        return "the program is no Python source file"
    if hints.prepares_for_torch(command, folder):
        return "it seems to set something up before it imports torch"
    return ""


def _is_inherited(fd: int) -> bool:
    try:
        return os.get_inheritable(fd)
    except OSError:
        return False


def _has_own_options() -> bool:
    """`multiprocessing` repeats this interpreter's options. Those that come from variables are no obstacle."""
    words = getattr(sys, "orig_argv", None) or processes.command_line(os.getpid()).split()
    return words[1:2] not in (["-c"], ["-m"], ["-u"]) and "".join(words[1:2]).startswith("-")


def _request(
    command: PythonCommand,
    name: str,
    env: dict[str, str],
    folder: str,
    args: Sequence[Any],
    pickled: bytes | None,
) -> tuple[ProgramRequest, list[int]]:
    given = dict(enumerate(_streams(args)))
    given.update({fd: fd for fd in args[3] if fd != args[13] and fd not in given})
    group = args[16] if sys.version_info >= (3, 11) and args[16] >= 0 else os.getpgrp()
    spawn = entry.read_spawn(pickled) if pickled and command.tracker_fd is not None else None
    request = ProgramRequest(
        command,
        env,
        folder,
        fds=tuple(given),
        group=None if args[15] else group,
        parent=posix.getpid(),
        program=name,
        ignored_signals=processes.ignored_signals(),
        spawn=spawn,
        gang_variables=dict(hidden.accepted_variables),
    )
    fds = list(given.values())
    return hints.add_expectations(request, fds), fds


def _start(request: ProgramRequest, fds: list[int]) -> ProgramStarted | Refused:
    if not request.base and not request.key:
        return Refused("it was not known to import anything slow; the next one may start warm")
    if why := pool.cold_keys.get(request.key):
        return Refused(why)
    hints.note_child()
    traits = pool.present_traits(request.env)
    is_launcher = request.is_launcher or (request.has_children and pool.of_kind(Kind.STANDBY, traits))
    suits_standbys = is_launcher and request.group is not None  # they are in this process's session
    if suits_standbys and (connection := standbys.connect_launcher(traits, request.key)):
        with connection:
            return _start_launcher(replace(request, is_launcher=True), [*fds, connection.fileno()], traits)
    return _start_from_any(replace(request, is_launcher=False), fds, traits)


def _start_launcher(request: ProgramRequest, fds: list[int], traits: Traits) -> ProgramStarted | Refused:
    for standby in [known for known in pool.of_kind(Kind.STANDBY, traits) if known.key == request.key]:
        if isinstance(answer := _fork(standby, request, fds), ProgramStarted):
            pool.forget(standby)
            return answer
        pool.drop(standby)
    return _start_from_any(request, fds, traits)


def _start_from_any(request: ProgramRequest, fds: list[int], traits: Traits) -> ProgramStarted | Refused:
    why = _why_no_base(traits)
    for warm in (*snapshots.suitable(request, traits), *pool.of_kind(Kind.BASE, traits)):
        answer = _start_from(warm, request, fds)
        if isinstance(answer, ProgramStarted) or answer.is_final:
            return answer
        if warm.kind is Kind.BASE:
            why = f"one more warm parent, since {answer.why}"
    return _start_from(_new_base(request.env, traits, why), request, fds)


def _why_no_base(traits: Traits) -> str:
    others = [base.traits for base in pool.of_kind(Kind.BASE)]
    if pool.why_dismissed:
        return f"a new warm parent, since {pool.why_dismissed}, and must not find the old ones"
    if traits.hash_seed != imports.START_ENV.get(hash_seeds.VARIABLE):
        return "a warm parent for another hash seed; with PYTHONHASHSEED set, all children have one"
    if all(other.hash_seed != traits.hash_seed for other in others):
        return "a warm parent for the children of a process that had already run code of the project"
    return "a warm parent for children with other limits, priority, umask, session or signal mask"


def _new_base(env: dict[str, str], traits: Traits, why: str) -> Parent:
    """If this process has standbys, the parent is started below them, so that they can use it too."""
    order = StartParent(env, traits.inherited, frozenset(signal.pthread_sigmask(signal.SIG_BLOCK, ())))
    for successor in pool.of_kind(Kind.SUCCESSOR):
        answer, received = pool.ask(successor, order)
        if isinstance(answer, ParentStarted):
            if answer.is_interpreter:
                imports.log_helper(answer.pid, why)
            return pool.add(Kind.BASE, socket.socket(fileno=received[0]), traits)
    connection, pid = parent.start_interpreter(env)
    imports.log_helper(pid, why)
    return pool.add(Kind.BASE, connection, traits, pid)


def _start_from(warm: Parent, request: ProgramRequest, fds: list[int]) -> ProgramStarted | Refused:
    """Fork the program from this parent, or better from a snapshot that goes on from there."""
    further = snapshots.record(warm, request)
    if isinstance(further, Refused):
        return further
    if further:
        answer = _start_from(further, request, fds)
        if isinstance(answer, ProgramStarted) or answer.is_final:
            return answer
        warm.failed_keys[request.key] = answer.why
    why = warm.why_last or warm.failed_keys.get(request.key, "")
    return _fork(warm, replace(request, why_repeats=why), fds)


def _fork(warm: Parent, request: ProgramRequest, fds: list[int]) -> ProgramStarted | Refused:
    answer, _ = pool.ask(warm, request, fds)
    assert isinstance(answer, (ProgramStarted, Refused))
    return answer


def _is_source(file: str) -> bool:
    return os.path.isfile(file) and os.access(file, os.R_OK) and not file.endswith((".pyc", ".zip", ".pyz"))
