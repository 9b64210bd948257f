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
from ci_lib.model.events import EVENTS, JOURNAL, JobStarted


@dataclass(frozen=True)
class Leftover:
    name: str
    size: int  # in bytes
    used: float  # when it last was
    remove: Callable[[], None]


def old_results(base: Path, before: float) -> list[Leftover]:
    """The newest run of each suite stays, however old it is: `--failed` and the report need it."""
    jobs = [(folder, header) for folder in _job_folders(base) if (header := _header(folder))]
    newest = {(h.suite, h.cell): h.run for _, h in sorted(jobs, key=lambda job: job[1].started)}
    return [
        Leftover(os.path.relpath(folder), _size(folder), used, functools.partial(_remove_job, folder, base))
        for folder, header in jobs
        if (used := (folder / JOURNAL).stat().st_mtime) < before
        and header.run != newest[header.suite, header.cell]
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
