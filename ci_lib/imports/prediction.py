"""Reads source files to tell which libraries a program will import, without running any of it.

It follows the unconditional imports at the top level of the project's modules. Regular expressions do
that in a fraction of the time that parsing takes. A wrong guess costs time, and never changes a verdict.
"""

from __future__ import annotations

import itertools
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from importlib.machinery import PathFinder

from ci_lib.imports import kinds
from ci_lib.model.ipc.import_log import Import

_MAX_FILES, _MAX_BYTES = 1500, 500_000
_NEVER_COLLECTED = ("build", "dist", "node_modules", "venv", "site-packages", "ci-results")
_STATEMENT = re.compile(
    r"""^(?:try:\n\s+)?(?:
        import[ ]+(?P<modules>[\w., ]+)
      | from[ ]+(?P<base>[\w.]+)[ ]+import[ ]*(?P<names>\([^)]*\)|.*)
    ) | ^os\.environ(?:\[|\.(?P<default>setdefault)\()["'](?P<variable>\w+)["'](?:\][ ]*=|,)[ ]*
          ["'](?P<value>[^"'\\\n]*)["']\)?[ ]*(?:\#.*)?$
      | ^(?P<unknown>(?:del[ ])?(?:os\.)?(?:environ\b|putenv)|sys\.modules\b|assert\b.*sys\.modules)""",
    re.MULTILINE | re.VERBOSE,
)
# What torch imports only when it is first used, and takes a second or more.
_ON_USE = {
    "torch._dynamo": re.compile(r"\boptim(?:\.| import )(?:SGD|Ada\w+|RMSprop)\b|\btorch\.compile\("),
    "torch.distributed.tensor": re.compile(r"(?<!kit\.)\bassert_close\("),
}
_STARTS_PROCESSES = re.compile(r"(?i)multiprocess|subprocess|spawn|torchrun|launch|ProcessPool")


class Prediction:
    """Give it a program's files and modules, in the order in which it imports them."""

    def __init__(self, path: Sequence[str], env: dict[str, str]) -> None:
        self._path, self._env = list(path), env
        self._set: dict[str, str] = {}
        self._seen: set[str] = set()
        self._files: dict[str, str | None] = {}
        self._imports: dict[str, Import] = {}
        self.packages: set[str] = set()  # of the project
        self.is_cut_short = False  # by a statement that may change what later imports do

    @property
    def imports(self) -> list[Import]:
        return list(self._imports.values())

    def add_test_file(self, file: str) -> None:
        """pytest puts the folder above the file's package on the path."""
        names: list[str] = []
        folder = os.path.dirname(file)
        while os.path.exists(f"{folder}/__init__.py") and folder != "/":
            folder, name = os.path.split(folder)
            names.insert(0, name)
        if folder not in self._path:
            self._path.insert(0, folder)
            self._files.clear()
        if names:
            self.add_module(".".join(names))
        self.add_file(file, ".".join(names))

    def add_file(self, file: str, package: str = "") -> None:
        if file not in self._seen and len(self._seen) < _MAX_FILES:
            self._seen.add(file)
            self.packages.add(package.partition(".")[0] or os.path.basename(file).removesuffix(".py"))
            self.add_source(read(file), package)

    def add_source(self, source: str, package: str = "") -> None:
        for found in _STATEMENT.finditer(_without_long_texts(source)):
            if self.is_cut_short or found["unknown"]:
                self.is_cut_short = True
                return
            if not found["variable"]:
                for module in _modules_in(found, package):
                    self.add_module(module)
            elif not (found["default"] and found["variable"] in {**self._env, **self._set}):
                self._set[found["variable"]] = found["value"]

    def add_module(self, module: str) -> None:
        """A name that is no module, as in `from package import function`, adds its package."""
        parts = module.split(".")
        for name in (".".join(parts[: depth + 1]) for depth in range(len(parts))):
            file = self._find(name)
            if self.is_cut_short or file is None or kinds.is_standard(file) or name == "ci_lib":
                return
            is_installed = kinds.is_library(file) or kinds.is_trusted(name)
            if is_installed and not (kinds.is_test(name) and os.path.basename(file) != "__init__.py"):
                self._imports.setdefault(name, Import(name, env=dict(self._set)))
            elif file.endswith(".py"):
                self.add_file(file, name if file.endswith("/__init__.py") else name.rpartition(".")[0])

    def _find(self, name: str) -> str | None:
        """The module's file, or the folder of a package that has none."""
        if name not in self._files:
            parent, _, last = name.rpartition(".")
            self._files[name] = _find_below(self._files[parent], last) if parent else self._find_top(name)
        return self._files[name]

    def _find_top(self, name: str) -> str | None:
        if name in sys.builtin_module_names:
            return None
        spec = PathFinder.find_spec(name, self._path)
        # Some editable installs have a finder of their own.
        for finder in (one for one in sys.meta_path if "editable" in repr(one).lower()):
            spec = spec if spec and spec.origin else finder.find_spec(name, None) or spec
        return (spec.origin or next(iter(spec.submodule_search_locations or ()), None)) if spec else None


def _find_below(parent: str | None, name: str) -> str | None:
    folder = (parent or "").removesuffix("/__init__.py")
    places = (f"{folder}/{name}/__init__.py", f"{folder}/{name}.py", f"{folder}/{name}")
    return next(filter(os.path.exists, places), None)


def _without_long_texts(source: str) -> str:
    """Docstrings hold examples, and tests hold the source of scripts."""
    return re.sub(r"""(?s)(\"{3}|'{3}).*?\1""", '""', source)


def _modules_in(statement: re.Match[str], package: str) -> Iterator[str]:
    names = re.sub(r"#.*|\bas\s+\w+", "", statement["modules"] or statement["names"])
    if statement["modules"]:
        yield from re.findall(r"\w[\w.]*", names)
        return
    base = statement["base"].lstrip(".")
    if dots := len(statement["base"]) - len(base):
        above = package.split(".")
        base = ".".join(filter(None, [*above[: len(above) - dots + 1], base]))
    if base:
        yield base
        yield from (f"{base}.{name}" for name in re.findall(r"\w+", names))


def read(file: str) -> str:
    try:
        with open(file, encoding="utf-8-sig", errors="replace") as source:
            return source.read(_MAX_BYTES)
    except OSError:
        return ""


def on_use(source: str) -> list[Import]:
    return [Import(module) for module, use in _ON_USE.items() if use.search(source)]


def may_start_processes(source: str) -> bool:
    return bool(_STARTS_PROCESSES.search(source))


def of_suite(paths: Iterable[str], root: str, env: dict[str, str]) -> list[Import]:
    """What pytest imports for certain: each path's conftests, and the file itself or a folder's first test."""
    prediction = Prediction([*sys.path, root], env)
    places = dict.fromkeys(os.path.abspath(os.path.join(root, path.partition("::")[0])) for path in paths)
    files = [file for place in places for file in itertools.islice(test_files(place), 1)]
    conftests = (conftest for file in files for conftest in _conftests_above(file, root))
    for file in (*conftests, *files):
        prediction.add_test_file(file)
    return prediction.imports


def test_files(place: str) -> Iterator[str]:
    """The file itself, or those in a folder that pytest collects by default, in its order."""
    if not os.path.isdir(place):
        yield place
        return
    for entry in sorted(os.scandir(place), key=lambda entry: entry.name):
        if not entry.is_dir():
            yield from [entry.path] if re.fullmatch(r"test_.*\.py|.*_test\.py", entry.name) else ()
        elif entry.name[0] != "." and entry.name not in _NEVER_COLLECTED and not entry.is_symlink():
            yield from () if os.path.exists(f"{entry.path}/pyvenv.cfg") else test_files(entry.path)


def _conftests_above(file: str, root: str) -> list[str]:
    found: list[str] = []
    folder = file
    while folder not in (root, "/"):
        folder = os.path.dirname(folder)
        found.insert(0, f"{folder}/conftest.py")
    return list(filter(os.path.exists, found))
