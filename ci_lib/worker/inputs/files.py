"""Notes the files that a process reads, looks for, lists and makes."""

from __future__ import annotations

import functools
import os
import posix
import sys
from os import PathLike, fsdecode
from os.path import normpath
from types import FrameType

from ci_lib.imports import kinds
from ci_lib.model.ipc import input_log
from ci_lib.model.unbound import Unbound
from ci_lib.worker import gang_env
from ci_lib.worker.inputs import log

TYPE_CHECKING = False  # `typing` is slow to import
if TYPE_CHECKING:
    from typing import Any

# These describe one machine at one moment.
_NO_INPUTS = ("/proc/", "/sys/", "/dev/", "/run/", "/etc/host", "/etc/resolv", "/etc/passwd", "/etc/mtab")
_STARTERS = ("multiprocessing.process", "runpy", "threading", "__main__")  # the test's own calls begin here
_PASSING = ("ci_lib.worker.inputs", "ci_lib.model.unbound", "_pytest._py")
# What these look at is recorded in another way, or only goes into a message.
_FINDERS = ("importlib.metadata", "importlib_metadata", "pkg_resources", "traceback", "warnings")
_IMPORTERS = ("importlib._bootstrap", "_frozen_importlib")
_STANDARD = frozenset(getattr(sys, "stdlib_module_names", ()))


def install() -> None:
    """`stat` raises no audit event."""
    for name in ("stat", "lstat", "access"):
        setattr(os, name, _noting(getattr(os, name)))


def _noting(function: Any) -> Unbound:
    def noted(path: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("dir_fd") is None:
            use(input_log.CHECKED, path)
        return function(path, *args, **kwargs)

    return Unbound(noted, function)


def opened(path: Any, _mode: object, flags: int) -> None:
    if flags & (os.O_TRUNC | os.O_EXCL):
        if absolute := input_path(path):
            log.note(input_log.MADE, absolute)
        return
    if flags & os.O_CREAT:
        made(path)
    if flags & os.O_ACCMODE != os.O_WRONLY:
        use(input_log.READ, path)


def made(path: Any, *_: object) -> None:
    if (absolute := input_path(path)) and not posix.access(absolute, os.F_OK):
        log.note(input_log.MADE, absolute)


def use(kind: str, path: Any) -> None:
    absolute = input_path(path)
    if not absolute or log.has_seen(kind, absolute):
        return
    if _is_by_tests(sys._getframe(1), kind, absolute) and log.is_news(kind, absolute):
        is_listing = kind == input_log.LISTED
        state = input_log.listing_of(absolute) if is_listing else input_log.state_of(absolute, log.job_began)
        log.write(kind, absolute, state)


def input_path(path: Any) -> str:
    """Absolute, or empty if it can be no input. Installed packages count as a whole."""
    if not isinstance(path, (str, bytes, PathLike)):
        return ""
    try:
        text = path if type(path) is str else fsdecode(path)
        return _as_input(text if text.startswith("/") else f"{posix.getcwd()}/{text}")
    except (OSError, TypeError):
        return ""


@functools.lru_cache(maxsize=4096)  # `realpath` looks at the same folders again and again
def _as_input(path: str) -> str:
    text = normpath(path)
    below = f"{text}/"
    is_ours = below.startswith(log.folder) or "/__pycache__/" in below or "\0" in text
    return text if kinds.is_users(below) and not is_ours and not below.startswith(_NO_INPUTS) else ""


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def is_standard(frame: FrameType) -> bool:
    return module_of(frame).partition(".")[0] in _STANDARD or kinds.is_standard(frame.f_code.co_filename)


def _is_by_tests(frame: FrameType | None, kind: str, path: str) -> bool:
    """The nearest caller outside the standard library decides."""
    is_nearest = True
    while frame:
        module = module_of(frame)
        if module.startswith(_IMPORTERS):  # which also reads data, for `pkgutil`
            if not is_nearest or kind != input_log.READ or path.endswith((".py", ".pyc")):
                return False
        elif module.startswith(_FINDERS):
            return False
        elif module in _STARTERS:
            return True
        elif module.startswith("ci_lib.") and not module.startswith(_PASSING):
            return module.startswith("ci_lib.kit")
        elif module.startswith(("_pytest.", "iniconfig", "pluggy")) and not module.startswith(_PASSING):
            return posix.getpid() != gang_env.worker_pid  # a pytest that a test has started
        elif not module.startswith(_PASSING) and not is_standard(frame):
            return True
        is_nearest = is_nearest and module.startswith(_PASSING)
        frame = frame.f_back
    return True
