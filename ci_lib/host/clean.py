"""What `ci-lib clean` may remove: old jobs' results, and images of our own making that nothing uses."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import shutil
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timezone
from pathlib import Path

from ci_lib.containers import engine, images, registries
from ci_lib.containers.engine import Api
from ci_lib.containers.recipes import TAG_SHAPE
from ci_lib.host.failed_tests import last_journals
from ci_lib.host.results import OTHER_NODE, is_job_folder
from ci_lib.model.events import JOURNAL
from ci_lib.reports import journals, reruns
from ci_lib.reports.nightly.jobs import newest
from ci_lib.reports.nightly.results import Result, summarise


@dataclass(frozen=True)
class Leftover:
    name: str
    size: int  # in bytes
    used: float  # when it last was
    remove: Callable[[], None]


def old_results(base: Path, before: float) -> list[Leftover]:
    """Whatever the report or `--failed` would use stays, however old it is."""
    used = {
        folder: (folder / JOURNAL).stat().st_mtime for folder in _job_folders(base) if is_job_folder(folder)
    }
    old = {folder / JOURNAL for folder, last in used.items() if last < before}
    jobs: dict[tuple[str, str], list[Path]] = {}
    for path in journals.find([base]) if old else ():
        header = journals.read_header(path)
        jobs.setdefault((header.suite, header.cell), []).append(path)
    for paths in (paths for paths in jobs.values() if not old.isdisjoint(paths)):
        for path in _needed(paths, old):
            used.pop(path.parent, None)
    used.update((folder, folder.stat().st_mtime) for folder in _folders_of_other_nodes(base))
    return [
        Leftover(os.path.relpath(folder), _size(folder), last, functools.partial(_remove_job, folder, base))
        for folder, last in used.items()
        if last < before
    ]


def _needed(paths: Sequence[Path], old: Collection[Path]) -> Sequence[Path]:
    """Return the fewest of one job's journals that prove to say just what all of them do."""
    runs = {path: journals.read_header(path).run for path in paths}
    results, last = reported = _reported(paths)
    shown = {result.run for result in results}
    standing = [found for path, found in reruns.find(paths).items() if runs[path] in shown or path in last]
    counting = shown | {found.header.run for found in standing}
    counting |= {runs[path] for found in standing for path in found.later}
    replaced = {runs[path] for found in standing for path in found.earlier}
    for wanted in (counting, counting | replaced):
        kept = [path for path in paths if path not in old or runs[path] in wanted]
        if kept == paths or _reported(kept) == reported:
            return kept
    return paths


def _reported(paths: Sequence[Path]) -> tuple[list[Result], list[Path]]:
    """Return the results that a report shows, and the journals that `--failed` starts from."""
    related = {path.parent: found for path, found in reruns.find(paths).items()}
    absorbed = {part.parent for found in related.values() for part in found.later}
    results = (
        summarise(reruns.apply(job, folder, related[folder]) if folder in related else job, str(folder), 0)
        for folder, job in journals.read_jobs(path for path in paths if path.parent not in absorbed)
    )
    shown = [shard for shards in newest(results) for shard in shards]
    return shown, [path for last in last_journals(paths).values() for path in last]


def unused_images(api: Api, before: float, wanted: Collection[str]) -> Iterator[Leftover]:
    """Only our own tags go, so an image that has another tag stays under that."""
    with engine.failing_to("list its images"):
        in_use = {container["ImageID"] for container in api.containers(all=True)}
        found = [image for image in api.images() if image["Id"] not in in_use]
    for image in found:
        for tag in image.get("RepoTags") or ():
            name = tag.rpartition("/")[2]
            if re.fullmatch(TAG_SHAPE, name) and name not in wanted:
                used = max(image["Created"], _time_tagged(api, tag), _time_modified(images.use_mark(name)))
                if used < before:
                    yield Leftover(tag, image["Size"], used, functools.partial(_remove_image, api, tag))


def _job_folders(base: Path) -> Iterator[Path]:
    """Yield each `<run>/<job>`, and the folders of an outside launcher's ranks below it. Links are not followed."""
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


def _size(folder: Path) -> int:
    return sum(os.lstat(Path(parent, name)).st_size for parent, _, names in os.walk(folder) for name in names)


def _remove_job(folder: Path, base: Path) -> None:
    shutil.rmtree(folder)
    for parent in folder.relative_to(base).parents[:-1]:
        with contextlib.suppress(OSError):  # it holds something else
            (base / parent).rmdir()


def _time_tagged(api: Api, tag: str) -> float:
    """An image that has just been pulled may have been made long ago."""
    moment = ((registries.find(api, tag) or {}).get("Metadata") or {}).get("LastTagTime") or ""
    with contextlib.suppress(ValueError):
        return datetime.fromisoformat(moment[:19]).replace(tzinfo=timezone.utc).timestamp()
    return 0


def _time_modified(path: Path) -> float:
    return path.stat().st_mtime if path.exists() else 0


def _remove_image(api: Api, tag: str) -> None:
    with engine.failing_to(f"remove {tag}"):
        api.remove_image(tag)
