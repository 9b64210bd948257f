"""Keeps what Inductor's C++ compiler has built, for later gangs and runs.

Each gang has a cache folder of its own, so no test finds another's graphs. Only the compiler's calls are answered from
a store: the same command, on the same source and headers, gives the same file. A file enters the store, and the gang's
folder, only once it is whole, so a killed build leaves nothing that a later one would trust. A test that names another
cache folder gets nothing from the store.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import os
import shlex
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from ci_lib.linux import atomic, gang_env
from ci_lib.model.ipc.gang_files import cache_folder, kernels_link

MOST_BYTES = 2 << 30
_PREFIX = "ci-lib-kernel-"  # the store's folder may hold files that are not ours
_INDUCTOR = "TORCHINDUCTOR_CACHE_DIR"
_SOURCES = (".cpp", ".cc", ".c", ".h", ".S")
# The compiler reads these, besides its arguments.
_VARIABLES = ("CPATH", "CPLUS_INCLUDE_PATH", "LIBRARY_PATH", "COMPILER_PATH", "GCC_EXEC_PREFIX")


def share_kernels(module: ModuleType) -> None:
    """An older torch has no such function, and builds all its kernels in each gang."""
    if (run := getattr(module, "run_compile_cmd", None)) is None:
        return

    @functools.wraps(run)
    def run_or_reuse(cmd_line: str, cwd: str) -> None:
        gang = gang_env.gang()
        # Precompiled headers are in no cache folder. They are in the temporary one, which may be the gang's too.
        headers = getattr(sys.modules.get("torch._inductor.codecache"), "_HEADER_DIR", None)
        folders = (cache_folder(gang, _INDUCTOR), *filter(None, [headers]))
        command = Command(tuple(shlex.split(cmd_line)), cwd, folders)
        if not command.is_in_a_folder(command.target):
            run(cmd_line, cwd)
            return
        store = None
        with contextlib.suppress(OSError):  # the job keeps no kernels
            store = Store(os.readlink(kernels_link(gang)), _describe_machine(command.words[0]))
        build(command, store, lambda words: run(shlex.join(words), cwd))

    module.run_compile_cmd = run_or_reuse  # type: ignore[attr-defined]


@dataclass(frozen=True)
class Command:
    words: tuple[str, ...]
    cwd: str
    # Inductor names their files by their content, and their own place does not matter.
    folders: tuple[str, ...]

    @property
    def target(self) -> str:
        return self.words[self.words.index("-o") + 1] if "-o" in self.words[:-1] else ""

    @property
    def sources(self) -> list[str]:
        pairs = zip(self.words, self.words[1:])
        return [word for earlier, word in pairs if word.endswith(_SOURCES) and earlier != "-include"]

    def is_in_a_folder(self, path: str) -> bool:
        return any(path.startswith(f"{folder}/") for folder in self.folders)

    def described(self) -> Iterator[str]:
        """Yield each word as it would be in any gang, and the content of each file that it reads."""
        for earlier, word in zip(("", *self.words), self.words):
            yield functools.reduce(lambda text, folder: text.replace(folder, "<cache>"), self.folders, word)
            if earlier not in ("", "-o") and os.path.isfile(path := os.path.join(self.cwd, word)):
                with open(path, "rb") as file:
                    yield hashlib.sha256(file.read()).hexdigest()


@dataclass(frozen=True)
class Store:
    """For each command, one entry lists the headers that it reads. Another, named by their state, is its result."""

    folder: str
    machine: str

    def fetch(self, command: Command, to: Path) -> bool:
        try:
            listing = self._entry(self.machine, *command.described())
            with open(listing, "rb") as file:
                result = self._result(listing, json.load(file))
            shutil.copy(result, to)  # no link, since a test may damage its own file on purpose
        except (OSError, ValueError):
            return False
        with contextlib.suppress(OSError):
            for entry in (listing, result):
                os.utime(entry)
        return True

    def keep(self, command: Command, built: Path, headers: Sequence[str]) -> None:
        os.makedirs(self.folder, 0o700, exist_ok=True)
        listing = self._entry(self.machine, *command.described())
        with _once_whole(self._result(listing, headers)) as draft:
            shutil.copy(built, draft)
            with open(draft, "rb") as copy:
                os.fsync(copy.fileno())
        with _once_whole(listing) as draft, open(draft, "w") as file:
            json.dump(list(headers), file)
        self._trim()

    def _result(self, listing: str, headers: Sequence[str]) -> str:
        return self._entry(os.path.basename(listing), *map(_state_of, headers))

    def _entry(self, *parts: str) -> str:
        return f"{self.folder}/{_PREFIX}{hashlib.sha256(json.dumps(parts).encode()).hexdigest()}"

    def _trim(self) -> None:
        """Remove the entries that have been unused for longest, while there is too much."""
        ours, size = [file for file in os.scandir(self.folder) if file.name.startswith(_PREFIX)], 0
        for file in sorted(ours, key=lambda file: -file.stat().st_mtime_ns):
            size += file.stat().st_size
            if size > MOST_BYTES:
                os.unlink(file.path)


def build(command: Command, store: Store | None, compile: Callable[[list[str]], None]) -> None:
    """Make the command's target. The compiler lists the headers of only one source, so more are never kept."""
    store = store if len(command.sources) <= 1 else None
    with _once_whole(command.target) as draft, tempfile.TemporaryDirectory(dir=draft.parent) as folder:
        rule = f"{folder}/rule"
        if store and store.fetch(command, draft):
            return
        words = [str(draft) if word == command.target else word for word in command.words]
        compile([*words, "-MD", "-MF", rule] if store and command.sources else words)
        if store:
            with contextlib.suppress(OSError, ValueError):  # it only makes a later run quicker
                store.keep(command, draft, _headers(command, rule) if command.sources else [])


def _headers(command: Command, rule: str) -> list[str]:
    """Read the rule for `make` that the compiler has written."""
    with open(rule, errors="surrogateescape") as file:
        names = shlex.split(file.read().replace("\\\n", " "))[1:]
    paths = (os.path.join(command.cwd, name) for name in names)
    return [path for path in paths if not command.is_in_a_folder(os.path.normpath(path))]


def _once_whole(path: str) -> contextlib.AbstractContextManager[Path]:
    """The draft's name starts as the path's does, so the store also trims those that killed builds have left."""
    return atomic.replacing_by(Path(f"{path}.{os.urandom(6).hex()}.part"), Path(path))


def _state_of(path: str) -> str:
    """The time of the last change cannot be set back, as that of the last write can."""
    found = os.stat(path)
    return f"{path} {found.st_size} {found.st_ctime_ns}"


def _describe_machine(compiler: str) -> str:
    """Describe what a command does not name: the compiler, torch's libraries, and the CPU of `-march=native`."""
    files = map(_state_of, (shutil.which(compiler) or compiler, str(sys.modules["torch"].__file__)))
    with open("/proc/cpuinfo") as file:
        lines = file.read(1 << 14).partition("\n\n")[0].splitlines()
    cpu = [line for line in lines if line.startswith(("model", "flags", "Features", "CPU "))]
    return repr((*files, cpu, [os.environ.get(name) for name in _VARIABLES]))
