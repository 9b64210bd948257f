"""Keeps what Inductor's C++ compiler has built, for later gangs and runs.

Each gang has a cache folder of its own, so no test finds another's graphs. Only the compiler's calls are answered from
a store: the same command on the same sources gives the same file. A file enters the store, and the gang's folder, only
once it is whole, so a killed build leaves nothing that a later one would trust. A test that names another cache
folder gets nothing from the store.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import re
import shlex
import shutil
import sys
from collections.abc import Callable, Sequence
from types import ModuleType

from ci_lib.linux import gang_env
from ci_lib.model.ipc.gang_files import cache_folder, kernels_link

MOST_BYTES = 2 << 30
_ENTRY = re.compile(r"[0-9a-f]{64}(\.[0-9a-f]+\.part)?")  # the folder may hold files that are not ours
_INDUCTOR = "TORCHINDUCTOR_CACHE_DIR"
# The compiler reads these, besides its arguments.
_VARIABLES = (
    "CPATH",
    "CPLUS_INCLUDE_PATH",
    "C_INCLUDE_PATH",
    "LIBRARY_PATH",
    "COMPILER_PATH",
    "GCC_EXEC_PREFIX",
)


def share_kernels(module: ModuleType) -> None:
    """An older torch has no such function, and builds all its kernels in each gang."""
    if (run := getattr(module, "run_compile_cmd", None)) is None:
        return

    @functools.wraps(run)
    def run_or_reuse(cmd_line: str, cwd: str) -> None:
        words, gang = shlex.split(cmd_line), gang_env.gang()
        # Precompiled headers are in no cache folder. They are in the temporary one, which may be the gang's too.
        headers = getattr(sys.modules.get("torch._inductor.codecache"), "_HEADER_DIR", None)
        folders = [cache_folder(gang, _INDUCTOR), *filter(None, [headers])]
        target = words[words.index("-o") + 1] if "-o" in words[:-1] else ""
        if not _is_within(target, folders):
            run(cmd_line, cwd)
            return
        entry = ""
        with contextlib.suppress(OSError):  # there is no store
            entry = f"{os.readlink(kernels_link(gang))}/{key_of(words, folders, _describe_build(words[0]))}"
        build(words, target, entry, lambda changed: run(shlex.join(changed), cwd))

    module.run_compile_cmd = run_or_reuse  # type: ignore[attr-defined]


def key_of(words: Sequence[str], folders: Sequence[str], build: str) -> str:
    """Return a name for all that decides the result. That is the content of the folders' files, not their place."""
    digest = hashlib.sha256(build.encode())
    for earlier, word in zip(("", *words), words):
        portable = functools.reduce(lambda text, folder: text.replace(folder, "<cache>"), folders, word)
        digest.update(os.fsencode(portable) + b"\0")
        if earlier not in ("", "-o") and os.path.isfile(word):
            with open(word, "rb") as file:
                digest.update(hashlib.sha256(file.read()).digest())
    return digest.hexdigest()


def build(words: Sequence[str], target: str, entry: str, compile: Callable[[list[str]], None]) -> None:
    """Make the target, from the store's entry if that exists. With no entry, nothing is kept."""
    draft = _draft_of(target)
    try:
        try:
            shutil.copy(entry, draft)  # no link, since a test may damage its own file on purpose
            os.utime(entry)
        except OSError:
            compile([draft if word == target else word for word in words])
            if entry:
                _keep(draft, entry)
        os.replace(draft, target)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(draft)


def _keep(built: str, entry: str) -> None:
    store, draft = os.path.dirname(entry), _draft_of(entry)
    with contextlib.suppress(OSError):  # it only makes a later run quicker
        os.makedirs(store, 0o700, exist_ok=True)
        try:
            shutil.copy(built, draft)
            with open(draft, "rb") as file:
                os.fsync(file.fileno())
            os.replace(draft, entry)
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(draft)
        _trim(store)


def _trim(store: str) -> None:
    """Remove the entries that have been unused for longest, while there is too much."""
    ours = (file for file in os.scandir(store) if _ENTRY.fullmatch(file.name))
    size = 0
    for file in sorted(ours, key=lambda file: -file.stat().st_mtime):
        size += file.stat().st_size
        if size > MOST_BYTES:
            os.unlink(file.path)


def _draft_of(path: str) -> str:
    return f"{path}.{os.urandom(6).hex()}.part"


def _is_within(path: str, folders: Sequence[str]) -> bool:
    return any(path.startswith(f"{folder}/") for folder in folders)


def _describe_build(compiler: str) -> str:
    """Describe what a command does not name: the compiler, torch's headers, and the CPU that `-march=native` means."""
    torch = sys.modules["torch"]
    files = [os.stat(path) for path in (shutil.which(compiler) or compiler, str(torch.__file__))]
    with open("/proc/cpuinfo") as file:
        lines = file.read(1 << 14).partition("\n\n")[0].splitlines()
    cpu = [line for line in lines if line.startswith(("model", "flags", "Features", "CPU "))]
    versions = (torch.__version__, torch.version.git_version, sys.version)
    variables = [os.environ.get(name) for name in _VARIABLES]
    return repr(([(file.st_size, file.st_mtime_ns) for file in files], cpu, versions, variables))
