"""The `ci-lib` command. Each command is the `run` of the module with its name, imported when chosen."""

from __future__ import annotations

import importlib
import io
import os
import signal
import sys
from collections.abc import Sequence

from ci_lib.cli.parser import parse
from ci_lib.model.errors import CiLibError, Exit, explain


def main(argv: Sequence[str] | None = None) -> int:
    _open_closed_streams()
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    args = parse(sys.argv[1:] if argv is None else argv)
    try:
        return int(importlib.import_module(f"ci_lib.cli.{args.command}").run(args))
    except CiLibError as error:
        print(f"error: {error}", file=sys.stderr)
        return error.exit_code
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # as in `ci-lib plan | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except UnicodeEncodeError as error:
        text = error.object[error.start : error.end]
        print(
            f"error: this locale ({error.encoding}) cannot spell {text!r}. Set PYTHONUTF8=1.", file=sys.stderr
        )
        return Exit.USAGE
    except MemoryError:
        print("error: ci-lib ran out of memory. Give it smaller input, or more memory.", file=sys.stderr)
        return Exit.USAGE
    except OSError as error:
        print(f"error: {explain(error)}", file=sys.stderr)
        return Exit.INFRASTRUCTURE


def _open_closed_streams() -> None:
    """Open each closed stream, or the next file to be opened, such as the journal, would take a stream's number."""
    closed = [name for name in ("stdin", "stdout", "stderr") if getattr(sys, name) is None]
    for name in closed:
        fd = os.open(os.devnull, os.O_RDWR)
        os.set_inheritable(fd, True)
        setattr(sys, name, os.fdopen(fd, "r" if name == "stdin" else "w"))
    if "stdout" in closed:
        print("warning: standard output is closed, so nothing is shown.", file=sys.stderr)
