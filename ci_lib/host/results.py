"""The results folder: `<base>/<run>/<job>/`, and the durations and imports that earlier runs recorded."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import time
from collections.abc import Mapping
from pathlib import Path

from ci_lib.model.errors import InfrastructureError, UsageError
from ci_lib.model.events import EVENTS, JOURNAL, Event
from ci_lib.model.ipc.codec import from_plain, to_plain
from ci_lib.model.ipc.import_log import Learned
from ci_lib.platforms.variables import ci_job

DEFAULT_BASE = "ci-results"
DURATIONS = "durations.json"
IMPORTS = "imports.json"
OTHER_NODE = ".ci-lib-node"  # marks the folder of a job whose journal is on node 0
_MOST_SECONDS = 1e9
Durations = dict[str, dict[str, float]]  # seconds, by suite and test


def new_run_name() -> str:
    return ci_job(os.environ).pipeline_id or f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"


def new_job_folder(base: Path, run: str, name: str) -> Path:
    """Never one that exists: old results must not pass for new ones."""
    try:
        if not base.exists():
            base.mkdir(parents=True, exist_ok=True)
            (base / ".gitignore").write_text("*\n")
        for again in itertools.count(1):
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


def write_whole(path: Path, content: bytes) -> None:
    """Readers find the old file or the new one, never a part."""
    if path.exists() and not path.is_file():  # such as /dev/stdout
        path.write_bytes(content)
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        draft.write_bytes(content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def read_durations(path: Path) -> Durations:
    """A file that is not there is no record yet."""
    try:
        suites = json.loads(path.read_bytes())["suites"]
        return {suite: {test: _seconds(s) for test, s in tests.items()} for suite, tests in suites.items()}
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise UsageError(f"{path} is not a file of durations ({error}). Delete it to start afresh.") from None


def _seconds(value: str | float) -> float:
    if not 0 <= (seconds := float(str(value))) < _MOST_SECONDS:
        raise ValueError(f"{str(value)[:20]} is not a number of seconds")
    return seconds


def write_durations(path: Path, durations: Mapping[str, Mapping[str, float]]) -> None:
    write_whole(path, json.dumps({"format": 1, "suites": durations}, indent=0, sort_keys=True).encode())


def read_imports(base: Path) -> dict[str, Learned]:
    """By suite. The file only saves time, so one that cannot be read counts as none."""
    try:
        suites = json.loads((base / IMPORTS).read_bytes())["suites"]
        return {suite: from_plain(Learned, learned) for suite, learned in suites.items()}
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return {}


def write_imports(base: Path, suite: str, learned: Learned) -> None:
    suites = to_plain({**read_imports(base), suite: learned})
    write_whole(base / IMPORTS, json.dumps({"format": 1, "suites": suites}, indent=0).encode())
