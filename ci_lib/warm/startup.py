"""What every watched interpreter needs of warm starts. Each imports this at its start, so it stays tiny."""

from __future__ import annotations

import _posixsubprocess
import contextlib
import functools
import os
import sys
from _thread import get_ident
from collections.abc import Callable, Sequence
from types import ModuleType

from ci_lib.linux import gang_env
from ci_lib.model.ipc.gang_files import GANG_VARIABLE, learned_file
from ci_lib.warm import hash_seeds, imports

TYPE_CHECKING = False  # `typing` is slow to import
if TYPE_CHECKING:
    from typing import Any

_MOST_PICKLED = 1_000_000
_pickles: dict[int, bytes] = {}  # by thread


def take_own_hash_seed() -> None:
    """Start this interpreter again if it has only inherited its hash seed."""
    hash_seeds.restart_if_inherited(os.environ[GANG_VARIABLE])


def install(
    *,
    on_parent: Callable[[], None],
    on_environment: Callable[[dict[str, str]], None],
    on_program: Callable[[Sequence[str]], None],
    on_late_conflict: Callable[[str], None],
) -> None:
    """Watch this process's imports. The arguments are the worker's part in a warm start.

    `on_parent` is called in a new warm parent, `on_environment` before a program's first import, and
    `on_program` in the child itself. `on_late_conflict` hears why a child's warm start did not hold.
    """
    imports.on_parent = on_parent
    imports.on_environment = on_environment
    imports.on_program = on_program
    imports.on_late_conflict = on_late_conflict
    imports.log_start()
    with contextlib.suppress(AttributeError):  # the supervisor has checked it, and says so
        imports.install()


def start_children_warm(subprocess: ModuleType) -> None:
    cold = _posixsubprocess.fork_exec

    def fork_exec(*args: Any) -> int:
        pickled = _pickles.pop(get_ident(), None)
        if "ci_lib.warm.pool" not in sys.modules and not may_be_python(args[1], args[4]):
            return cold(*args)
        from ci_lib.warm import starting

        return starting.fork_exec(cold, args, pickled, os.access(learned_file(gang_env.gang()), os.F_OK))

    _posixsubprocess.fork_exec = fork_exec
    if hasattr(subprocess, "_fork_exec"):  # from Python 3.11
        vars(subprocess)["_fork_exec"] = fork_exec


def may_be_python(candidates: Sequence[bytes], folder: Any) -> bool:
    """Take a quick look, so that a process which starts only other programs need not load the rest."""
    for candidate in candidates:
        with contextlib.suppress(OSError, TypeError, ValueError):
            file = os.open(os.path.join(os.fsencode(folder or "."), candidate), os.O_RDONLY | os.O_NONBLOCK)
            try:
                first_line = os.read(file, 256).partition(b"\n")[0]
            finally:
                os.close(file)
            return b"python" in (first_line if first_line.startswith(b"#!") else os.path.basename(candidate))
    return False


def keep_last_pickle(module: ModuleType) -> None:
    """`spawn` pickles a child's target just before it starts the child. That tells what the child imports."""
    dump = module.dump

    @functools.wraps(dump)
    def noted_dump(thing: object, file: Any, *args: Any, **kwargs: Any) -> None:
        dump(thing, file, *args, **kwargs)
        if hasattr(thing, "_popen") and hasattr(file, "getbuffer"):
            _pickles[get_ident()] = bytes(file.getbuffer()[:_MOST_PICKLED])

    module.dump = noted_dump  # type: ignore[attr-defined]
