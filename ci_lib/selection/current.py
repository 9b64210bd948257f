"""The present state of files and variables, as the record of passes writes it.

A path within the project starts from its root, so that a record holds in any checkout.
"""

from __future__ import annotations

import fnmatch
import functools
import glob
import hashlib
import os
import stat
from collections.abc import Iterable, Mapping
from pathlib import Path

from ci_lib.model.garbage import collector_paused
from ci_lib.selection import log, rules
from ci_lib.selection.outline import Outline

NO_INPUT = "!"  # in a suite's `inputs`, it comes before a program or a $VARIABLE that does not count
_MOST_HASHED = 256 << 20  # bytes. A larger file, such as a model, counts by its size and its time.
_ROUNDS = 20_000


def digest(*values: object) -> str:
    return hashlib.sha256(repr(values).encode(errors="backslashreplace")).hexdigest()[:16]


def content_of(path: str, most: int = _MOST_HASHED) -> str:
    try:
        found = os.stat(path)
        if not stat.S_ISREG(found.st_mode):
            return log.FOLDER if stat.S_ISDIR(found.st_mode) else log.SPECIAL
        if found.st_size > most:
            return digest(found.st_size, int(found.st_mtime))
        return _hash(path, found.st_ino, found.st_size, found.st_ctime_ns)
    except (OSError, ValueError):
        return log.ABSENT


@functools.cache
def _hash(path: str, *_version: int) -> str:
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()[:16]


def _matches_any(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


class CurrentInputs:
    def __init__(self, root: str, env: Mapping[str, str], job_began: int, inputs: Iterable[str] = ()) -> None:
        self.root, self._env, self._job_began = os.path.realpath(root), env, job_began
        self._roots = dict.fromkeys((self.root, os.path.abspath(root)))
        self._ruled_out = [entry[1:] for entry in inputs if entry.startswith(NO_INPUT)]
        self.collection: str | None = None  # a digest of the files that it has imported
        self._variables = functools.cache(self._digest_of_variables)
        self._outlines = functools.cache(self._outline_of)
        self._modules = functools.cache(self._modules_in)

    def is_in_project(self, path: str) -> bool:
        return f"{path}/".startswith(f"{self.root.rstrip('/')}/")

    def rules_out_program(self, name: str) -> bool:
        return _matches_any(name, self._ruled_out)

    def names_of(self, path: str) -> list[str]:
        """A path that is near the project may move with the checkout or stay behind, so it has both names."""
        if self.is_in_project(path):
            return [path[len(self.root) :].lstrip("/") or "."]
        is_near = path.split("/")[1] == self.root.split("/")[1]
        return [path, os.path.relpath(path, self.root)] if is_near else [path]

    def without_root(self, text: str) -> str:
        for root in self._roots:
            text = text.replace(root, "{root}")
        return text

    def path_state(self, name: str) -> str:
        return log.state_of(self._absolute(name), self._job_began)

    def state(self, key: str) -> str | None:
        kind, _, subject = key.partition(" ")
        path = self._absolute(subject)
        if kind == rules.COLLECTION:
            return self.collection
        if kind == rules.VARIABLE:
            return self._variables(subject)
        if kind == rules.PATH:
            return self.without_root(self.path_state(subject))
        if kind == rules.MODE:
            return self.path_state(subject).rpartition(" ")[2]
        if kind == rules.LISTING:
            return log.listing_of(path)
        if kind == rules.PATTERN:
            return digest([(self.without_root(file), content_of(file)) for file in self._matches(subject)])
        return content_of(path, 0 if kind == rules.LIBRARY and not self.is_in_project(path) else _MOST_HASHED)

    def outline(self, path: str) -> Outline:
        file = self._absolute(path)
        return self._outlines(file, content_of(file))

    def modules(self, folder: str) -> Mapping[str, str]:
        path = self._absolute(folder)
        return self._modules(path, os.stat(path).st_ctime_ns if os.path.exists(path) else 0)

    def _absolute(self, name: str) -> str:
        return os.path.normpath(os.path.join(self.root, name))

    def _outline_of(self, file: str, content: str) -> Outline:
        try:
            source = Path(file).read_bytes()
        except OSError:
            source = f"? {content}".encode()
        with collector_paused():
            return Outline(source)

    def _digest_of_variables(self, pattern: str) -> str:
        """The digest is slow, since a value may be a secret that is short enough to guess."""
        names = sorted(fnmatch.filter(self._env, pattern) if "*" in pattern else self._env.keys() & {pattern})
        if pattern == log.EVERY_VARIABLE:
            others = [entry.strip("${}") for entry in self._ruled_out if entry.startswith("$")]
            names = [name for name in names if not _matches_any(name, others)]
        values = repr([(name, self.without_root(self._env[name])) for name in names])
        secret, salt = (text.encode(errors="backslashreplace") for text in (values, pattern))
        return hashlib.pbkdf2_hmac("sha256", secret, salt, _ROUNDS).hex()[:10] if names else log.ABSENT

    def _matches(self, pattern: str) -> list[str]:
        whole = os.path.join(glob.escape(self.root), os.path.expanduser(pattern))
        found = set(glob.glob(whole, recursive=True))
        below = (str(file) for folder in found if os.path.isdir(folder) for file in Path(folder).rglob("*"))
        return sorted(file for file in {*found, *below} if "__pycache__" not in file.split("/"))

    def _modules_in(self, folder: str, _version: int) -> dict[str, str]:
        """Return what an import of each name would find there."""
        found: dict[str, str] = {}
        for entry in (
            sorted(os.listdir(folder)) if os.path.isdir(folder) and os.access(folder, os.R_OK) else ()
        ):
            name = log.METADATA if entry.endswith((".dist-info", ".egg-info")) else entry.partition(".")[0]
            if name == log.METADATA or entry.endswith((".py", ".so", ".pyc")):
                found[name] = f"{found.get(name, '')} {entry}"
            elif entry == name != "__pycache__":
                is_package = os.path.exists(f"{folder}/{entry}/__init__.py")
                found[name] = "package" if is_package else "folder"
        return found
