"""A process that runs one command, and leaves nothing of it behind.

It ends the command when its own input ends, so the command cannot outlive whoever started this.
"""

from __future__ import annotations

import select
import signal
import subprocess
import sys
from collections.abc import Sequence

from ci_lib.linux import boot, processes


def command(words: Sequence[str]) -> list[str]:
    """Return a command that finds this package without PYTHONPATH, which the guarded command would inherit."""
    start = f"import sys; sys.path.append({str(boot.PACKAGE.parent)!r}); from {__name__} import main; main()"
    return [sys.executable, "-I", "-S", "-c", start, *words]


def main() -> None:
    processes.adopt_orphans()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    try:
        child = subprocess.Popen(sys.argv[1:], stdin=subprocess.DEVNULL, start_new_session=True)
        while (code := child.poll()) is None:
            if select.select([0], [], [], 0.02)[0]:
                sys.exit(128 + signal.SIGHUP)
    finally:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)
        processes.end_descendants()
    sys.exit(code if code >= 0 else 128 - code)
