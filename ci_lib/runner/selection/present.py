"""The present state of files and variables, as the record of passes writes it.

A path within the project starts from its root, so that a record holds in any checkout.
"""

from __future__ import annotations

import fnmatch
import functools
import glob
import hashlib
import importlib.util
import os
from collections.abc import Mapping, Set
from pathlib import Path

from ci_lib.decisions.selection import checking, keys
from ci_lib.decisions.selection.outline import Outline
from ci_lib.decisions.selection.usage import Sources
from ci_lib.imports import kinds
from ci_lib.model.garbage import collector_paused
from ci_lib.model.ipc import input_log
from ci_lib.model.ipc.input_log import ABSENT, FOLDER

_MOST_HASHED = 256 << 20  # bytes. A larger file, such as a model, counts by its size and its time.
_ROUNDS = 20_000


def digest(*values: object) -> str:
    return hashlib.sha256(repr(values).encode(errors="backslashreplace")).hexdigest()[:16]


def content_of(path: str, most: int = _MOST_HASHED) -> str:
    try:
        found = os.stat(path)
        if os.path.isdir(path):
            return FOLDER
        if found.st_size > most or not os.path.isfile(path):
            return digest(found.st_size, int(found.st_mtime))
        return hashlib.sha256(Path(path).read_bytes()).hexdigest()[:16]
    except (OSError, ValueError):
        return ABSENT


def path_state(path: str, state: str) -> str:
    """A source file's size changes with every edit, and its content is followed anyway."""
    return "file" if path.endswith(".py") and state.isdecimal() else state


class Present:
    def __init__(self, root: str, env: Mapping[str, str], job_began: int) -> None:
        self.root, self._env, self._job_began = os.path.realpath(root), env, job_began
        self._roots = dict.fromkeys((self.root, os.path.abspath(root)))
        self.collected: Set[str] = frozenset()
        self.has_collected = False
        self.sources = Sources()
        self._known = functools.cache(self._state)
        self._modules = functools.cache(self._modules_in)

    def relative(self, path: str) -> str:
        for root in self._roots:
            if path == root or path.startswith(f"{root}/"):
                return path[len(root) + 1 :] or "."
        return path

    def absolute(self, path: str) -> str:
        return os.path.normpath(os.path.join(self.root, path))

    def without_root(self, text: str) -> str:
        for root in self._roots:
            text = text.replace(root, "{root}")
        return text

    def is_as_the_job_found_it(self, path: str) -> bool:
        return input_log.state_of(self.absolute(path), self._job_began) not in (ABSENT, input_log.NEW)

    def state(self, key: str) -> str:
        kind, _, path = key.partition(" ")
        if kind == checking.COLLECTED:
            return "no" if self.has_collected and path and path not in self.collected else "yes"
        return self._known(key)

    def parts(self, key: str) -> Mapping[str, str]:
        kind, _, path = key.partition(" ")
        return self._modules(path) if kind == checking.MODULES else self.outline(path).digests

    def outline(self, path: str) -> Outline:
        if path not in self.sources.outlines:
            file = Path(self.absolute(path))
            try:
                source = importlib.util.decode_source(file.read_bytes())
            except (OSError, SyntaxError, ValueError):  # what cannot be parsed changes as a whole
                source = f"? {content_of(str(file))}"
            is_package = file.stem == "__init__"
            place = file.parent if is_package else file
            with collector_paused():
                self.sources.add(path, Outline(source, f"{place.parent.name}.{place.stem}", is_package))
        return self.sources.outlines[path]

    def acts_on_import(self, path: str) -> bool:
        name, parts = Path(path).stem, self.outline(path).digests
        is_registering = keys.REGISTRATIONS in parts and not kinds.is_test(name)
        return name == "conftest" or keys.EFFECTS in parts or is_registering

    def _state(self, key: str) -> str:
        kind, _, subject = key.partition(" ")
        path = self.absolute(subject)
        if kind == checking.VARIABLE:
            return self._variables(subject)
        if kind == checking.MODULES:
            return digest(sorted(self._modules(subject).items()))
        if kind == checking.PATH:
            return path_state(path, input_log.state_of(path, self._job_began))
        if kind == checking.LISTING:
            return input_log.listing_of(path)
        if kind == checking.PATTERN:
            return digest([(self.relative(file), content_of(file)) for file in self._matches(subject)])
        return content_of(path, 0 if kind == checking.LIBRARY and subject.startswith("/") else _MOST_HASHED)

    def _variables(self, pattern: str) -> str:
        """A slow digest, since a value may be a secret that is short enough to guess."""
        names = sorted(fnmatch.filter(self._env, pattern)) if "*" in pattern else self._env.keys() & {pattern}
        values = repr([(name, self.without_root(self._env[name])) for name in names])
        secret, salt = (text.encode(errors="backslashreplace") for text in (values, pattern))
        return hashlib.pbkdf2_hmac("sha256", secret, salt, _ROUNDS).hex()[:10] if names else ABSENT

    def _matches(self, pattern: str) -> list[str]:
        whole = os.path.join(glob.escape(self.root), os.path.expanduser(pattern))
        found = set(glob.glob(whole, recursive=True))
        below = (str(file) for folder in found if os.path.isdir(folder) for file in Path(folder).rglob("*"))
        return sorted(file for file in {*found, *below} if "__pycache__" not in file)

    def _modules_in(self, folder: str) -> dict[str, str]:
        """What an import of each name would find there."""
        path, found = self.absolute(folder), dict[str, str]()
        for entry in sorted(os.listdir(path)) if os.path.isdir(path) and os.access(path, os.R_OK) else ():
            name, _, suffix = entry.partition(".")
            is_package = not suffix and os.path.exists(f"{path}/{entry}/__init__.py")
            if entry.endswith((".py", ".so", ".pyc")) or (not suffix and name != "__pycache__"):
                found[keys.module(name)] = found.get(keys.module(name), "") + entry + "/" * is_package
        return found
