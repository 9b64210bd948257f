"""The files that go into a build. One list gives both the hash and the archive, so they cannot differ."""

from __future__ import annotations

import hashlib
import os
import posixpath
import re
import tarfile
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO

Files = Mapping[str, Path]  # by name in the archive

# These differ from checkout to checkout, and the last holds the tag itself. `!.git` brings one back.
_IGNORED = (".git", ".nox", ".venv", ".*_cache", "**/__pycache__", "ci-results", ".gitlab-ci.yml")


def context_files(folder: Path, sources: Sequence[str]) -> dict[str, Path]:
    """Return the files that `sources` name, without what .dockerignore leaves out."""
    own = folder / ".dockerignore"
    lines = own.read_text("utf-8-sig", errors="replace").splitlines() if own.is_file() else []
    rules = [
        (line.startswith("!"), _pattern(line.removeprefix("!").strip()))
        for line in map(str.strip, (*_IGNORED, *lines))
        if line and not line.startswith("#")
    ]
    wanted = [_pattern(source) for source in sources]
    has_exceptions = any(keeps for keeps, _ in rules)

    def is_kept(name: str) -> bool:
        return next((keeps for keeps, rule in reversed(rules) if rule.match(name)), True)

    def walk(parent: Path) -> Iterator[tuple[str, Path]]:
        for path in sorted(parent.iterdir()):
            name = path.relative_to(folder).as_posix()
            is_wanted = any(pattern.match(name) for pattern in wanted)
            if is_wanted and is_kept(name) and (path.is_symlink() or path.is_file() or path.is_dir()):
                yield name, path
            may_hold_more = is_wanted or any(_leads_to(name, source) for source in sources)
            if (
                path.is_dir()
                and not path.is_symlink()
                and may_hold_more
                and (has_exceptions or is_kept(name))
            ):
                yield from walk(path)

    return dict(walk(folder))


def fingerprint(files: Files) -> str:
    whole = hashlib.sha256()
    for name, path in sorted(files.items()):
        entry = _entry(name, path)
        whole.update(repr((name, entry.type, entry.mode, entry.size, entry.linkname)).encode())
        if entry.isfile():
            with path.open("rb") as file:
                while block := file.read(1 << 20):
                    whole.update(block)
    return whole.hexdigest()


def pack(files: Files, into: IO[bytes]) -> None:
    with tarfile.open(fileobj=into, mode="w") as archive:
        for name, path in sorted(files.items()):
            entry = _entry(name, path)
            if entry.isfile():
                with path.open("rb") as file:
                    archive.addfile(entry, file)
            else:
                archive.addfile(entry)
    into.seek(0)


def copy(files: Files, folder: Path) -> None:
    """Write the files into an empty folder, with the present time.

    BuildKit keeps the last context, and takes a file of the same size and time to be unchanged.
    """
    with tempfile.TemporaryFile() as packed:
        pack(files, packed)
        with tarfile.open(fileobj=packed) as archive:
            for entry in archive:
                entry.mtime = time.time()
            archive.extractall(folder, filter="tar")
    (folder / ".dockerignore").unlink(missing_ok=True)  # it has been applied


def _entry(name: str, path: Path) -> tarfile.TarInfo:
    """Record no more of a file than git does, so that owner, times and umask make no difference."""
    entry = tarfile.TarInfo(name)
    entry.mode, entry.mtime = 0o755, 946684800  # a wheel cannot hold a file from before 1980
    if path.is_symlink():
        entry.type, entry.linkname = tarfile.SYMTYPE, os.readlink(path)
    elif path.is_dir():
        entry.type = tarfile.DIRTYPE
    else:
        found = path.stat()
        entry.size, entry.mode = found.st_size, 0o755 if found.st_mode & 0o100 else 0o644
    return entry


def _parts(pattern: str) -> list[str]:
    return [part for part in posixpath.normpath(f"/{pattern}").split("/") if part]


def _leads_to(folder: str, source: str) -> bool:
    start = "/".join(_parts(source)[: folder.count("/") + 1])
    return "**" in start or bool(_pattern(start).match(folder))


def _pattern(text: str) -> re.Pattern[str]:
    """Match the names that Docker's pattern does, and all below them.

    The SDK's `PatternMatcher` ignores case, and Docker does not, so only its translation is used.
    """
    from docker.utils.fnmatch import translate  # slow to import

    glob = re.sub(r"\\(.)", r"[\1]", "/".join(_parts(text)).replace("[^", "[!"))
    try:
        return re.compile(translate(glob).removesuffix("$") + "(/|$)" if glob else "")
    except re.error:  # such as [z-a]
        return re.compile(re.escape(text) + "$")
