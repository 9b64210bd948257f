"""The results folder: `<base>/<run>/<job>/`, and the durations and imports that earlier runs recorded."""

from __future__ import annotations

import contextlib
import errno
import itertools
import json
import os
import time
from collections.abc import Mapping
from pathlib import Path

from ci_lib.host import files
from ci_lib.model.codec import from_plain, to_plain
from ci_lib.model.errors import InfrastructureError, UsageError
from ci_lib.model.events import EVENTS, JOURNAL, Event, JobStarted
from ci_lib.model.import_log import Learned
from ci_lib.platforms.variables import ci_job

DEFAULT_BASE = "ci-results"
DURATIONS = "durations.json"
IMPORTS = "imports.json"
OTHER_NODE = ".ci-lib-node"  # marks the folder of a job whose journal is on node 0
_MOST_SECONDS = 1e9
_BEGINNING = rb'\{\s*("format":\s*1,\s*)?"suites"'  # of both records
Durations = dict[str, dict[str, float]]  # seconds, by suite and test


def new_run_name() -> str:
    return ci_job(os.environ).pipeline_id or f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"


def new_job_folder(base: Path, run: str, name: str) -> Path:
    """Make a folder that did not exist: old results must not pass for new ones."""
    try:
        if not base.exists():
            base.mkdir(parents=True, exist_ok=True)
            (base / ".gitignore").write_text("*\n")
        # The attempts of a CI job may run on different machines, and the report gets them all.
        for again in itertools.count(ci_job(os.environ).attempt):
            folder = base / run / (name if again == 1 else f"{name}.{again}")
            if folder.parent.exists() and not folder.parent.is_dir():
                raise NotADirectoryError(0, "Not a directory")
            with contextlib.suppress(FileExistsError):
                folder.mkdir(parents=True)
                break
    except OSError as error:
        raise InfrastructureError(
            f"cannot write results in {base}: {error.strerror}. Name another folder with --results."
        ) from None
    return folder


def is_job_folder(folder: Path) -> bool:
    """We make a job's folder within one that has its run's name. A copy of a journal elsewhere is the user's."""
    with contextlib.suppress(OSError, ValueError), (folder / JOURNAL).open("rb") as file:
        header = EVENTS.decode(file.readline(1 << 20))
        if isinstance(header, JobStarted):
            job = folder.absolute() if header.rank is None else folder.absolute().parent
            return job.parent.name == header.run
    return False


class Journal:
    """Each event is out of this process before `append` returns, so a kill loses none."""

    def __init__(self, folder: Path) -> None:
        self._fd = os.open(folder / JOURNAL, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)

    def append(self, event: Event) -> None:
        line = EVENTS.encode(event)
        while line:
            line = line[os.write(self._fd, line) :]

    def close(self) -> None:
        os.close(self._fd)


def read_durations(path: Path) -> Durations:
    """A file that is not there is no record yet."""
    try:
        suites = files.read_whole(path, json.loads)["suites"]
        return {
            suite: {test: _seconds(value) for test, value in tests.items()} for suite, tests in suites.items()
        }
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        why = error.strerror if isinstance(error, OSError) else error
        raise UsageError(
            f"{path} is not a file of durations ({why}). Name another, or move it away."
        ) from None


def _seconds(value: str | float) -> float:
    if not 0 <= (seconds := float(str(value))) < _MOST_SECONDS:
        raise ValueError(f"{str(value)[:20]} is not a number of seconds")
    return seconds


def write_durations(path: Path, durations: Mapping[str, Mapping[str, float]]) -> None:
    _replace(path, json.dumps({"format": 1, "suites": durations}, indent=0, sort_keys=True))


def read_imports(base: Path) -> dict[str, Learned]:
    """Return the imports by suite. The file only saves time, so one that cannot be read counts as none."""
    try:
        suites = files.read_whole(base / IMPORTS, json.loads)["suites"]
        return {suite: from_plain(Learned, learned) for suite, learned in suites.items()}
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return {}


def write_imports(base: Path, suite: str, learned: Learned) -> None:
    suites = to_plain({**read_imports(base), suite: learned})
    _replace(base / IMPORTS, json.dumps({"format": 1, "suites": suites}, indent=0))


def _replace(path: Path, text: str) -> None:
    if files.is_foreign(path, _BEGINNING):
        raise FileExistsError(errno.EEXIST, "ci-lib did not write it", str(path))
    files.write_whole(path, text.encode())
