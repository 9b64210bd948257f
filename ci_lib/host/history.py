"""history.sqlite: one row for each run of each job. Runs with the same tests share one list of their names."""

from __future__ import annotations

import functools
import hashlib
import json
import os
import sqlite3
import struct
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ci_lib.databases import Damaged, Format, Unusable, decoding
from ci_lib.host import files
from ci_lib.reports.nightly import history
from ci_lib.reports.nightly.history import JobHistory, Night
from ci_lib.reports.nightly.results import Result

HISTORY = "history.sqlite"
MOST_RUNS, _MOST_AGE = 90, 180 * 86400  # of each job; in seconds
_MOST_SECONDS = 65_000  # that half a float holds
FORMAT = Format(
    "a history",
    1,
    (
        "CREATE TABLE names (id TEXT PRIMARY KEY, names BLOB)",
        """CREATE TABLE runs (job TEXT, run TEXT, started REAL, names TEXT, about BLOB, seconds BLOB,
           UNIQUE (job, run))""",
    ),
    is_cache=False,
)
Histories = dict[tuple[str, str], JobHistory]  # by suite and cell


@dataclass(frozen=True)
class _Contents:
    names: dict[str, bytes] = field(default_factory=dict)
    runs: list[tuple[Any, ...]] = field(default_factory=list)


def update(earlier: Path | None, path: Path, jobs: Sequence[Result], notices: list[str]) -> Histories:
    """Adds the jobs, and the runs of an earlier file. No trouble with either file is an error, or costs a run."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        is_other = earlier and earlier.resolve() != path.resolve()
        inherited = _inherit(earlier, path, notices) if earlier and is_other else _Contents()
        try:
            return _update(path, inherited, jobs)
        except Damaged:
            kept = path.with_name(f"{path.name}.damaged-{os.urandom(4).hex()}")
            path.rename(kept)
            notices.append(f"The history is damaged, and starts afresh. The old file is kept as {kept}.")
            return _update(path, inherited, jobs)
    except (OSError, Unusable) as problem:
        notices.append(f"The history stays as it was, and this report does without it: {problem}")
        return {}


def _inherit(earlier: Path, path: Path, notices: list[str]) -> _Contents:
    if not earlier.is_file():
        notices.append(f"No earlier history is added: there is no file {earlier}.")
        return _Contents()
    try:
        with FORMAT.reading(earlier) as database:
            return _contents(database) if FORMAT.has_tables(database) else _Contents()
    except Unusable as problem:
        notices.append(f"No earlier history is added: {problem}")
        # A pipeline carries only `path` on, and a new file there would take the place of a healthy one.
        if not isinstance(problem, Damaged) and not path.exists():
            files.write_whole(path, earlier.read_bytes())
        return _Contents()


def _contents(database: sqlite3.Connection) -> _Contents:
    """Checks every row, so that one file's damage never reaches another."""
    _check_schema(database)
    names = dict(database.execute("SELECT id, names FROM names"))
    runs = database.execute("SELECT * FROM runs ORDER BY rowid").fetchall()
    with decoding():
        counts = {name: len(_unpacked(packed)) for name, packed in names.items()}
        for job, run, started, names_id, about, seconds in runs:
            json.loads(job), json.loads(run), float(started), zlib.decompress(about)
            if len(seconds) != 2 * counts[names_id]:
                raise ValueError("a run's times do not fit its tests")
    return _Contents(names, runs)


def _check_schema(database: sqlite3.Connection) -> None:
    found = database.execute("SELECT sql FROM sqlite_master WHERE type = 'table' ORDER BY name").fetchall()
    with decoding():
        if [text.split() for (text,) in found] != [text.split() for text in FORMAT.schema]:
            raise ValueError("it has other tables")


def _update(path: Path, inherited: _Contents, jobs: Sequence[Result]) -> Histories:
    found: Histories = {}
    with FORMAT.writing(path) as database:
        _check_schema(database)
        _merge(database, inherited)
        names = functools.lru_cache(maxsize=MOST_RUNS)(functools.partial(_names, database))
        for job in (job for job in jobs if job.marks and not job.is_step):
            add(database, job)
            found[job.suite, job.cell.id] = history.summarise(
                job, _nights(database, _key(job), job.started, names)
            )
        _drop_old_runs(database)
    return found


def _merge(database: sqlite3.Connection, inherited: _Contents) -> None:
    """The order of the rows is that in which the runs came. Only times can join two such orders."""
    known = set(database.execute("SELECT job, run FROM runs"))
    runs = [row for row in inherited.runs if row[:2] not in known]
    if known and runs:
        runs = sorted([*_contents(database).runs, *runs], key=lambda row: float(row[2]))
        database.execute("DELETE FROM runs")
    database.executemany("INSERT OR IGNORE INTO names VALUES (?, ?)", inherited.names.items())
    database.executemany("INSERT OR IGNORE INTO runs VALUES (?, ?, ?, ?, ?, ?)", runs)


def _drop_old_runs(database: sqlite3.Connection) -> None:
    """Any one clock may be wrong. So a run is too old only if all of the last runs to come agree on that."""
    database.execute(
        f"""DELETE FROM runs WHERE started + {_MOST_AGE} < (SELECT min(started) FROM
            (SELECT min(started) AS started FROM runs GROUP BY run ORDER BY max(rowid) DESC LIMIT {MOST_RUNS}))"""
    )
    database.execute("DELETE FROM names WHERE id NOT IN (SELECT names FROM runs)")


def _key(job: Result) -> str:
    return json.dumps([job.suite, job.cell.id])


def add(database: sqlite3.Connection, job: Result) -> None:
    key, names = _key(job), _packed(list(job.marks))
    names_id = hashlib.sha256(names).hexdigest()[:20]
    about = {
        "commit": job.commits[0] if len(job.commits) == 1 else "",
        "hosts": job.hosts,
        "marks": "".join(job.marks.values()),
        "failed_on": {test: (failure.host, failure.chips) for test, failure in job.failures.items()},
        "timings": {history.timing_key(timing.test, timing.name): timing.seconds for timing in job.timings},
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
    database.execute(
        """INSERT INTO runs VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT (job, run)
           DO UPDATE SET started = excluded.started, names = excluded.names, about = excluded.about,
           seconds = excluded.seconds""",
        row,
    )
    database.execute(
        "DELETE FROM runs WHERE rowid IN (SELECT rowid FROM runs WHERE job = ? "
        "ORDER BY rowid DESC LIMIT -1 OFFSET ?)",
        (key, MOST_RUNS),
    )


def _nights(
    database: sqlite3.Connection, key: str, until: float, names: Callable[[str], dict[str, int]]
) -> list[Night]:
    nights = []
    query = (
        "SELECT run, started, names, about, seconds FROM runs WHERE job = ? AND started <= ? ORDER BY started"
    )
    for run, started, names_id, packed, stored_seconds in database.execute(query, (key, until)).fetchall():
        tests = names(names_id)
        with decoding():
            name, about = json.loads(run), _unpacked(packed)
            seconds = struct.unpack(f"<{len(tests)}e", stored_seconds)
        head = (name, started, about["commit"], tuple(about["hosts"]), tests, about["marks"])
        nights.append(Night(*head, seconds, about["failed_on"], about["timings"]))
    return nights


def _names(database: sqlite3.Connection, names_id: str) -> dict[str, int]:
    row = database.execute("SELECT names FROM names WHERE id = ?", (names_id,)).fetchone()
    with decoding():
        tests = _unpacked(row[0])
    return {test: index for index, test in enumerate(tests)}


def _unpacked(packed: bytes) -> Any:
    return json.loads(zlib.decompress(packed))


def _packed(value: object) -> bytes:
    return zlib.compress(json.dumps(value).encode())
