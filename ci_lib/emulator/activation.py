"""What a process needs besides the library, once it has imported torch_npu. It opens no chip, so a fork is safe."""

from __future__ import annotations

import atexit
import sys
from multiprocessing import util
from types import ModuleType

from ci_lib.collectives import threads
from ci_lib.emulator import library, operators
from ci_lib.races import emulated


def activate(torch_npu: ModuleType) -> None:
    operators.install()
    emulated.install(sys.modules["torch"], torch_npu, library.load(), operators.observers)
    threads.list_stalls = library.list_stalls
    # torch_npu's own hook waits with the interpreter's lock, and then no thread can tell what it waits for.
    atexit.register(library.finish_queued_work)
    util.register_after_fork(library, _finish_at_exit)


def _finish_at_exit(_: object) -> None:
    """A forked process ends without torch_npu's exit hook. A chip would be through with its last call by then."""
    util.Finalize(None, library.finish_queued_work, exitpriority=0)
