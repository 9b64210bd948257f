"""Says on whose behalf a process looks at a file or at its variables, or starts a program.

It is the test's, unless the nearest caller outside the standard library is ci-lib or one of the modules below.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from types import FrameType

from ci_lib.selection import log
from ci_lib.selection.tracing import writer

TEST = "test"
NOBODY = "nobody"  # ci-lib's own work, pytest's cache, or a line that is quoted in a message
IMPORTER = "importer"
METADATA = "metadata"  # a search for installed distributions
PYTEST = "pytest"

_MODULES = {
    **dict.fromkeys(("multiprocessing.process", "runpy", "threading", "__main__"), TEST),
    **dict.fromkeys(("traceback", "warnings", "_py_warnings", "_pytest.cacheprovider"), NOBODY),
    **dict.fromkeys(("_pytest._code.code", "_pytest._code.source"), NOBODY),
    **dict.fromkeys(("importlib._bootstrap_external", "_frozen_importlib_external"), IMPORTER),
    "_pytest.assertion.rewrite": IMPORTER,
    "importlib.metadata": METADATA,
}
_PACKAGES = {
    **dict.fromkeys(("_pytest", "pluggy", "iniconfig"), PYTEST),
    **dict.fromkeys(("importlib_metadata", "pkg_resources"), METADATA),
}
# These start programs only to describe the machine, or to compile what torch has generated.
_PROBERS = ("platform", "ctypes.util", "uuid", "torch._inductor", "triton", "cpuinfo")
_ENVIRON = type(os.environ)
_HAS_STAR_ARGS = 4  # CO_VARARGS


def of_file_access(frame: FrameType | None) -> str:
    """A function of ours that takes `*args` is a wrapper, which passes its caller's access on."""
    for caller in _stack(frame):
        module = module_of(caller)
        if _is_within(module, "_pytest._py"):  # the class of paths that `tmpdir` gives to tests
            continue
        if role := _MODULES.get(module) or _PACKAGES.get(module.partition(".")[0]):
            return role
        if is_ours(caller):
            if not caller.f_code.co_flags & _HAS_STAR_ARGS:
                return NOBODY
        elif not is_standard(caller):
            break
    return TEST


def is_our_walk(frame: FrameType | None) -> bool:
    """Other methods of the environment pass their caller's walk on."""
    for caller in _stack(frame):
        if module_of(caller) == "multiprocessing.process" or not (is_ours(caller) or is_standard(caller)):
            break
        if is_ours(caller) and type(caller.f_locals.get("self")) is not _ENVIRON:
            return True
    return False


def is_probing(frame: FrameType | None) -> bool:
    for caller in _stack(frame):
        if _is_projects(caller):
            break
        if any(_is_within(module_of(caller), prober) for prober in _PROBERS):
            return True
    return False


def is_called_by_project(frame: FrameType | None) -> bool:
    return any(map(_is_projects, _stack(frame)))


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def is_ours(frame: FrameType) -> bool:
    """The kit works for the test."""
    module = module_of(frame)
    return _is_within(module, "ci_lib") and not _is_within(module, "ci_lib.kit")


def is_standard(frame: FrameType) -> bool:
    file = frame.f_code.co_filename
    is_below = file.startswith(f"{log.STANDARD_LIBRARY}{os.sep}") and "/site-packages/" not in file
    return is_below or file.startswith("<frozen ")


def _is_projects(frame: FrameType) -> bool:
    file = frame.f_code.co_filename
    return not file.startswith(("<", *writer.untraced)) and not is_standard(frame)


def _is_within(module: str, package: str) -> bool:
    return module == package or module.startswith(f"{package}.")


def _stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back
