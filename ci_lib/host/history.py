"""history.sqlite: one row for each run of each job. Runs with the same tests share one list of their names."""

from __future__ import annotations

import functools
import hashlib
import json
import shutil
import sqlite3
import struct
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path

from ci_lib.databases import Format, Unusable
from ci_lib.reports.nightly import history
from ci_lib.reports.nightly.history import JobHistory, Night
from ci_lib.reports.nightly.results import Result

HISTORY = "history.sqlite"
MOST_RUNS, _MOST_AGE = 90, 180 * 86400  # of each job; seconds before the newest run
_MOST_SECONDS = 65_000  # that half a float holds
FORMAT = Format(
    "a history",
    1,
    (
        "CREATE TABLE names (id TEXT PRIMARY KEY, names BLOB)",
        """CREATE TABLE runs (job TEXT, run TEXT, started REAL, names TEXT, about BLOB, seconds BLOB,
           UNIQUE (job, run))""",
    ),
)
Histories = dict[tuple[str, str], JobHistory]  # by suite and cell


def update(earlier: Path | None, path: Path, jobs: Sequence[Result], notices: list[str]) -> Histories:
    """Never an error. A damaged file is kept under another name, so that the next run starts well."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if earlier and earlier.is_file() and earlier.resolve() != path.resolve():
            shutil.copyfile(earlier, path)
        try:
            return _update(path, jobs)
        except Unusable:
            if not path.is_file() or _is_newer(path):
                raise
            kept = path.with_name(f"{path.name}.damaged-{hashlib.sha256(path.read_bytes()).hexdigest()[:8]}")
            path.rename(kept)
            notices.append(f"The history is damaged, and starts afresh. The old file is kept as {kept}.")
            return _update(path, jobs)
    except (OSError, Unusable) as problem:
        notices.append(f"There is no history: {problem}")
        return {}


def _is_newer(path: Path) -> bool:
    try:
        with FORMAT.reading(path) as database:
            return bool(database.execute("PRAGMA user_version").fetchone()[0] > FORMAT.version)
    except Unusable:
        return False


def _update(path: Path, jobs: Sequence[Result]) -> Histories:
    found: Histories = {}
    with FORMAT.writing(path) as database:
        names = functools.lru_cache(maxsize=MOST_RUNS)(functools.partial(_names, database))
        for job in (job for job in jobs if job.marks and not job.is_step):
            add(database, job)
            found[job.suite, job.cell.id] = history.summarise(
                job, _nights(database, _key(job), job.started, names)
            )
        database.execute(f"DELETE FROM runs WHERE started < (SELECT max(started) FROM runs) - {_MOST_AGE}")
        database.execute("DELETE FROM names WHERE id NOT IN (SELECT names FROM runs)")
    return found


def _key(job: Result) -> str:
    return json.dumps([job.suite, job.cell.id])


def add(database: sqlite3.Connection, job: Result) -> None:
    key, names = _key(job), _packed(list(job.marks))
    names_id = hashlib.sha256(names).hexdigest()[:20]
    about = {
        "commit": job.commits[0] if len(job.commits) == 1 else "",
        "hosts": job.hosts,
        "marks": "".join(job.marks.values()),
        "failed_on": {test: (one.host, one.chips) for test, one in job.failures.items()},
        "timings": {history.timing_key(one.test, one.name): one.seconds for one in job.timings},
    }
    seconds = [min(max(job.durations.get(test, 0), 0), _MOST_SECONDS) for test in job.marks]
    row = (
        key,
        json.dumps(job.run),
        job.started,
        names_id,
        _packed(about),
        struct.pack(f"<{len(seconds)}e", *seconds),
    )
    database.execute("INSERT OR IGNORE INTO names VALUES (?, ?)", (names_id, names))
    database.execute("INSERT OR REPLACE INTO runs VALUES (?, ?, ?, ?, ?, ?)", row)
    database.execute(
        "DELETE FROM runs WHERE rowid IN (SELECT rowid FROM runs WHERE job = ? "
        "ORDER BY started DESC LIMIT -1 OFFSET ?)",
        (key, MOST_RUNS),
    )


def _nights(
    database: sqlite3.Connection, key: str, until: float, names: Callable[[str], dict[str, int]]
) -> list[Night]:
    nights = []
    query = (
        "SELECT run, started, names, about, seconds FROM runs WHERE job = ? AND started <= ? ORDER BY started"
    )
    for run, started, names_id, packed, seconds in database.execute(query, (key, until)).fetchall():
        about, tests = json.loads(zlib.decompress(packed)), names(names_id)
        head = (json.loads(run), started, about["commit"], tuple(about["hosts"]), tests, about["marks"])
        nights.append(
            Night(*head, struct.unpack(f"<{len(tests)}e", seconds), about["failed_on"], about["timings"])
        )
    return nights


def _names(database: sqlite3.Connection, names_id: str) -> dict[str, int]:
    [packed] = database.execute("SELECT names FROM names WHERE id = ?", (names_id,)).fetchone()
    return {test: index for index, test in enumerate(json.loads(zlib.decompress(packed)))}


def _packed(value: object) -> bytes:
    return zlib.compress(json.dumps(value).encode())
