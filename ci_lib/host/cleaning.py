"""What `ci-lib clean` may remove: old jobs' results, and images of our own making that nothing uses."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import shutil
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from datetime import datetime, timezone
from pathlib import Path

from ci_lib.containers import engine, registries
from ci_lib.containers.engine import Api
from ci_lib.containers.recipes import TAG_SHAPE
from ci_lib.host.executors import images
from ci_lib.host.results import OTHER_NODE
from ci_lib.model.events import EVENTS, JOURNAL, JobStarted
from ci_lib.reports.journals import TRIALS_FOLDER


@dataclass(frozen=True)
class Leftover:
    name: str
    size: int  # in bytes
    used: float  # when it last was
    remove: Callable[[], None]


def old_results(base: Path, before: float) -> list[Leftover]:
    """The newest run of each suite stays, however old it is: `--failed` and the report need it."""
    jobs = {folder: header for folder in _job_folders(base) if (header := _header(folder))}
    counted = [header for folder, header in jobs.items() if not folder.is_relative_to(base / TRIALS_FOLDER)]
    newest = {(one.suite, one.cell): one.run for one in sorted(counted, key=lambda one: one.started)}
    used = {
        folder: (folder / JOURNAL).stat().st_mtime
        for folder, header in jobs.items()
        if header.run != newest.get((header.suite, header.cell))
    }
    used.update((folder, folder.stat().st_mtime) for folder in _folders_of_other_nodes(base))
    return [
        Leftover(os.path.relpath(folder), _size(folder), last, functools.partial(_remove_job, folder, base))
        for folder, last in used.items()
        if last < before
    ]


def unused_images(api: Api, before: float, wanted: Collection[str]) -> Iterator[Leftover]:
    """Only our own tags go, so an image that has another tag stays under that."""
    with engine.failing_to("list its images"):
        in_use = {one["ImageID"] for one in api.containers(all=True)}
        found = [one for one in api.images() if one["Id"] not in in_use]
    for image in found:
        for tag in image.get("RepoTags") or ():
            name = tag.rpartition("/")[2]
            if re.fullmatch(TAG_SHAPE, name) and name not in wanted:
                used = max(image["Created"], _tagged(api, tag), _modified(images.use_mark(name)))
                if used < before:
                    yield Leftover(tag, image["Size"], used, functools.partial(_remove_image, api, tag))


def _job_folders(base: Path) -> Iterator[Path]:
    """`<run>/<job>`, or one level further down for an outside launcher's ranks. Links are not followed."""
    for parent, folders, files in os.walk(base):
        depth = len(Path(parent).relative_to(base).parts)
        if depth >= 2 and JOURNAL in files:
            yield Path(parent)
        if depth == 3 or JOURNAL in files:
            folders.clear()
        folders.sort()


def _folders_of_other_nodes(base: Path) -> Iterator[Path]:
    """They have no journal, since node 0 writes that."""
    for mark in sorted(base.glob(f"*/*/{OTHER_NODE}")):
        if not (mark.parent.is_symlink() or mark.parent.parent.is_symlink()):
            yield mark.parent


def _header(folder: Path) -> JobStarted | None:
    with contextlib.suppress(OSError, ValueError), (folder / JOURNAL).open("rb") as file:
        header = EVENTS.decode(file.readline(1 << 20))
        return header if isinstance(header, JobStarted) else None
    return None


def _size(folder: Path) -> int:
    return sum(os.lstat(Path(parent, name)).st_size for parent, _, names in os.walk(folder) for name in names)


def _remove_job(folder: Path, base: Path) -> None:
    shutil.rmtree(folder)
    for parent in folder.relative_to(base).parents[:-1]:
        with contextlib.suppress(OSError):  # it holds something else
            (base / parent).rmdir()


def _tagged(api: Api, tag: str) -> float:
    """An image that has just been pulled may have been made long ago."""
    moment = ((registries.find(api, tag) or {}).get("Metadata") or {}).get("LastTagTime") or ""
    with contextlib.suppress(ValueError):
        return datetime.fromisoformat(moment[:19]).replace(tzinfo=timezone.utc).timestamp()
    return 0


def _modified(path: Path) -> float:
    return path.stat().st_mtime if path.exists() else 0


def _remove_image(api: Api, tag: str) -> None:
    with engine.failing_to(f"remove {tag}"):
        api.remove_image(tag)
