"""Which changes to the environment a process cannot follow once it has started, or has loaded a library."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import mmap
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence

from ci_lib.imports import kinds
from ci_lib.linux.processes import libc
from ci_lib.warm.watching import replaced

_PER_RANK = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_RANK")
# By the loader, the C library, the interpreter and its start-up files.
_READ_AT_START = ("LD_", "MALLOC_", "GLIBC_", "PYTHON", "LANG", "LC_", "TZ", "HOME", "COV_CORE_", "COVERAGE_")
_FOLLOWED_LATER = ("PYTHONPATH", "PYTHONBREAKPOINT")
# By the native code that torch loads.
_READ_BY_TORCH = (
    *("OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_", "ATEN_", "C10_", "GLOG_"),
    *("DNNL_", "ONEDNN_", "MKLDNN_", "KINETO_", "GOTO_"),
    *("ASCEND_GLOBAL_", "ASCEND_SLOG_", "ASCEND_HOME_", "BMMV2_ENABLE"),
)
# These count only for a package whose libraries hold the name.
_PERHAPS_READ_BY_TORCH = (
    *("TORCH_", "PYTORCH_"),
    *("ASCEND_OPP_", "ASCEND_CUSTOM_OPP_", "HCCL_EXEC_TIMEOUT", "NSLB_CP"),
)
_READ_ON_USE = (
    "TORCH_NCCL_",
    "TORCHELASTIC_",
    "PYTEST_",
    "CI_LIB_",
    "MASTER_",
    "PATH",
    "PWD",
    "TMPDIR",
    "LINES",
    "COLUMNS",
)


def current() -> dict[str, str]:
    """Return the environment as `exec` would pass it on. Native code changes it without `os.environ`."""
    entries = ctypes.POINTER(ctypes.c_char_p).in_dll(libc, "environ")
    found: dict[str, str] = {}
    index = 0
    while entry := entries[index]:
        name, _, value = os.fsdecode(entry).partition("=")
        found[name], index = value, index + 1
    return found


def replace_all(env: Mapping[str, str]) -> None:
    present = dict(os.environ)  # unlike a look at each, a copy does not count as reading them
    for name in present.keys() - env.keys():
        del os.environ[name]
    os.environ.update({name: value for name, value in env.items() if present.get(name) != value})


def changed(before: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    return sorted({name for name, _ in before.items() ^ now.items()})


def changed_since_start(start: Mapping[str, str], now: Mapping[str, str]) -> str:
    """Return the name of a variable with which a new interpreter would differ from this one, or nothing."""
    for name in changed(start, now):
        if name == "LD_LIBRARY_PATH" and _library_folders(start) == _library_folders(now):
            continue
        if name.startswith(_READ_AT_START) and name not in _FOLLOWED_LATER:
            return name
    return ""


def _library_folders(env: Mapping[str, str]) -> list[str]:
    """Leave out the folders that hold no library, such as the one that `import cv2` adds."""

    def has_libraries(folder: str) -> bool:
        return os.path.isdir(folder) and any(".so" in name for name in os.listdir(folder))

    folders = env["LD_LIBRARY_PATH"].split(":") if env.get("LD_LIBRARY_PATH") else []
    return list(dict.fromkeys(folder for folder in folders if has_libraries(folder or ".")))


def may_be_read_by_base(name: str, package: str, libraries: Sequence[str]) -> bool:
    """Say whether the native code of a package that the base holds or imports may read the variable."""
    if name in _PER_RANK or name.startswith(_READ_ON_USE + _READ_AT_START):
        return False
    if kinds.is_base(package) and not name.startswith(_PERHAPS_READ_BY_TORCH):
        return name.startswith(_READ_BY_TORCH)
    return any(_contains(library, f"\0{name}\0") for library in libraries)


def may_be_read_by(name: str, libraries: Sequence[str]) -> bool:
    """Native code cannot be watched, but it must hold a variable's name, or a prefix to build the name from."""
    prefixes = (name[: found.end()] for found in re.finditer("_", name))
    texts = (f"{name}\0", *(f"\0{prefix}{end}" for prefix in prefixes for end in "\0%"))
    return any(_contains(library, text) for library in libraries for text in texts)


@functools.cache
def _contains(library: str, text: str) -> bool:
    try:
        with open(library, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as content:
            return content.find(os.fsencode(text)) >= 0
    except (OSError, ValueError):
        return True


def loaded_libraries() -> set[str]:
    with open("/proc/self/maps", errors="surrogateescape") as maps:
        return {line.split(maxsplit=5)[-1].strip() for line in maps if ".so" in line}


@contextlib.contextmanager
def on_read(note: Callable[[str, bool], None], note_walk: Callable[[], None]) -> Iterator[None]:
    """`note` gets each name that is read, and whether that is part of a copy of them all."""
    environ = type(os.environ)
    read, iterate = environ.__getitem__, environ.__iter__
    copied: list[str] = []

    def noted_iterate(self: os._Environ[str]) -> Iterator[str]:
        note_walk()
        copied[:] = reversed(list(iterate(self)))
        return iterate(self)

    def noted_read(self: os._Environ[str], name: str) -> str:
        if is_copy := copied[-1:] == [name]:
            copied.pop()
        if isinstance(name, (str, bytes)):
            note(os.fsdecode(name), is_copy)
        return read(self, name)

    with replaced(environ, "__getitem__", noted_read), replaced(environ, "__iter__", noted_iterate):
        yield
