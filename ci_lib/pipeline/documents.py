"""Finding the files of a pipeline, and merging them into one document."""

from __future__ import annotations

import os
from pathlib import Path

from ci_lib.model.errors import UsageError
from ci_lib.pipeline.fields import why_missing
from ci_lib.pipeline.problems import Place, Problems, Section
from ci_lib.pipeline.reading import Totals, read
from ci_lib.pipeline.schema import ANCHOR_PREFIXES, SECTIONS


def find_root(source: Path) -> Path:
    """Return the repository that holds the pipeline, else the one that we are in, else the current folder."""
    here = Path.cwd()
    folders = (source, *source.parents, here, *here.parents)
    return next((folder for folder in folders if os.path.exists(folder / ".git")), here)


def read_all(path: Path, problems: Problems) -> Section:
    documents, totals = [], Totals()
    for file in _files(path):
        documents.append(read(file, problems, totals))
        if totals.is_too_much:
            problems.check()
    if None in documents:
        problems.check()  # Checking the rest would blame it for the names that the unread file defines.
    readable = [document for document in documents if document is not None]
    merged = Section(readable[0].place)
    for document in readable:
        for key, value in document.items():
            if value is not None and not key.startswith(ANCHOR_PREFIXES):
                _merge(merged, key, value, document.places[key], problems)
    return merged


def _files(path: Path) -> list[Path]:
    if complaint := why_missing(Path.cwd(), str(path)):
        raise UsageError(f"{complaint} Name a pipeline with -f, or write one with `ci-lib init`.")
    if not path.is_dir():
        return [path]
    try:
        files = [file for file in sorted(path.iterdir()) if file.suffix.lower() in (".yml", ".yaml")]
    except OSError as error:
        raise UsageError(f"Cannot list {path}: {error.strerror}. Check its permissions.") from None
    files = [file for file in files if not file.name.startswith(".")]  # editors' locks, macOS's forks
    if not files:
        raise UsageError(f"{path} holds no .yml or .yaml file. Write one with `ci-lib init`.")
    return files


def _merge(merged: Section, key: str, value: object, place: Place, problems: Problems) -> None:
    if key in SECTIONS and isinstance(value, Section):
        if key not in merged:
            merged.put(key, Section(place), place)
        if isinstance(merged[key], Section):
            for name, entry in value.items():
                _put_once(merged[key], name, entry, value.places[name], problems)
    elif key != "version" or merged.get(key) != value:
        _put_once(merged, key, value, place, problems)


def _put_once(section: Section, key: str, value: object, place: Place, problems: Problems) -> None:
    if key in section:
        problems.error(place, f"{key!r} is already defined at {section.places[key]}. Keep one of them.")
    else:
        section.put(key, value, place)
