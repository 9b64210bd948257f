"""history.sqlite: one row for each run of each job. Runs with the same tests share one list of their names."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import os
import sqlite3
import statistics
import struct
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ci_lib.databases import Damaged, Format, Unusable, decoding
from ci_lib.host import files
from ci_lib.host.results import Durations
from ci_lib.model.suite import Cell
from ci_lib.reports.nightly import history, memory
from ci_lib.reports.nightly.history import JobHistory, Night
from ci_lib.reports.nightly.results import (
    BEST_TO_WORST,
    ERROR,
    FAILED,
    FLAKY,
    LOST,
    PASSED,
    QUARANTINED,
    Result,
)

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
_Row = tuple[Any, ...]  # of the table `runs`


@dataclass(frozen=True)
class _Contents:
    names: dict[str, bytes] = field(default_factory=dict)
    runs: list[_Row] = field(default_factory=list)


def update(
    earlier: Path | None, path: Path, jobs: Sequence[Result], notices: list[str], is_in_ci: bool = False
) -> Histories:
    """Add the jobs, and the runs of an earlier file. No trouble with either file is an error, or costs a run.

    In CI, a run that is known already has been tried again on the same code, so its failures still count.
    Elsewhere the code may have been mended since, and the new result replaces the old one.
    """
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        is_other = earlier and earlier.resolve() != path.resolve()
        inherited = _inherit(earlier, path, notices) if earlier and is_other else _Contents()
        try:
            return _update(path, inherited, jobs, is_in_ci)
        except Damaged:
            kept = path.with_name(f"{path.name}.damaged-{os.urandom(4).hex()}")
            path.rename(kept)
            notices.append(f"The history is damaged, and starts afresh. The old file is kept as {kept}.")
            return _update(path, inherited, jobs, is_in_ci)
    except (OSError, Unusable) as problem:
        notices.append(f"The history stays as it was, and this report does without it: {problem}")
        return {}


def merge(source: Path, target: Path) -> None:
    """Add the runs of one file to another. Raises `Unusable`."""
    contents = _read(source)
    with FORMAT.writing(target) as database:
        _merge(database, contents)


def previous_results(path: Path, jobs: Sequence[Result]) -> list[Result]:
    """Return the marks that each of these jobs had in its last run before this one."""
    query = """SELECT names, about FROM runs WHERE job = ?1
               AND started < (SELECT started FROM runs WHERE job = ?1 AND run = ?2) ORDER BY started DESC LIMIT 1"""
    found: list[Result] = []
    if not path.is_file():
        return found
    with contextlib.suppress(Unusable), FORMAT.reading(path) as database:  # `update` has said why
        for job in jobs:
            for names_id, packed in database.execute(query, (_key(job), json.dumps(job.run))).fetchall():
                with decoding():
                    about = _unpacked(packed)
                    marks = dict(zip(_names(database, names_id), about["marks"]))
                    commits = (about["commit"],) if about["commit"] else ()
                found.append(Result(job.suite, Cell(job.cell.id), commits=commits, marks=marks))
    return found


def durations(path: Path) -> Durations:
    """Return how long each test took when it last ran, as the median over the cells of its suite."""
    seen: dict[str, dict[str, list[float]]] = {}
    if not path.is_file():
        return {}
    with contextlib.suppress(Unusable), FORMAT.reading(path) as database:
        for (key,) in database.execute("SELECT DISTINCT job FROM runs").fetchall():
            with decoding():
                of_suite = seen.setdefault(json.loads(key)[0], {})
                for test, seconds in _last_durations(database, key).items():
                    of_suite.setdefault(test, []).append(seconds)
    return {
        suite: {test: round(statistics.median_low(times), 3) for test, times in tests.items()}
        for suite, tests in seen.items()
    }


def _last_durations(database: sqlite3.Connection, key: str) -> dict[str, float]:
    found: dict[str, float] = {}
    # For each list of names, the places of the tests that lack a time.
    untimed: dict[str, dict[str, int]] = {}
    query = "SELECT names, seconds FROM runs WHERE job = ? ORDER BY started DESC"
    for names_id, packed in database.execute(query, (key,)):
        places = untimed[names_id] if names_id in untimed else _names(database, names_id)
        untimed[names_id] = {test: place for test, place in places.items() if test not in found}
        for test, place in untimed[names_id].items():
            if seconds := struct.unpack_from("<e", packed, 2 * place)[0]:
                found[test] = seconds
    return found


def _read(path: Path) -> _Contents:
    with FORMAT.reading(path) as database:
        return _contents(database) if FORMAT.has_tables(database) else _Contents()


def _inherit(earlier: Path, path: Path, notices: list[str]) -> _Contents:
    if not earlier.is_file():
        notices.append(f"No earlier history is added: there is no file {earlier}.")
        return _Contents()
    try:
        return _read(earlier)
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


def _update(path: Path, inherited: _Contents, jobs: Sequence[Result], is_in_ci: bool) -> Histories:
    found: Histories = {}
    with FORMAT.writing(path) as database:
        _check_schema(database)
        _merge(database, inherited)
        names = functools.lru_cache(maxsize=MOST_RUNS)(functools.partial(_names, database))
        for job in (job for job in jobs if job.marks and not job.is_step):
            started = add(database, job, is_in_ci)
            nights = _nights(database, _key(job), started, names)
            found[job.suite, job.cell.id] = history.summarise(job, nights)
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
    for row in inherited.runs:
        if row[:2] in known:
            _put(database, _with_other_attempt(database, row))


def _with_other_attempt(database: sqlite3.Connection, row: _Row) -> _Row:
    """Join a row with the stored one of the same job and run. Their order makes no difference to the marks."""
    stored: _Row | None = database.execute("SELECT * FROM runs WHERE job = ? AND run = ?", row[:2]).fetchone()
    if stored is None or stored == row:
        return row
    marks: dict[str, str] = {}
    seconds: dict[str, float] = {}
    about: dict[str, Any] = {"hosts": [], "failed_on": {}, "timings": {}, "memory": {}}
    with decoding():
        for _, _, _, names_id, packed, packed_seconds in sorted((stored, row), key=lambda row: row[2]):
            tests, attempt = _names(database, names_id), _unpacked(packed)
            times = struct.unpack(f"<{len(tests)}e", packed_seconds)
            for test, mark, taken in zip(tests, attempt["marks"], times):
                marks[test] = _joint_mark(marks.get(test, mark), mark)
                seconds[test] = taken or seconds.get(test, 0)
            about = {
                **attempt,
                "hosts": list(dict.fromkeys([*about["hosts"], *attempt["hosts"]])),
                "failed_on": about["failed_on"] | attempt["failed_on"],
                "timings": about["timings"] | attempt["timings"],
                "memory": about["memory"] | _memory_in(attempt),
            }
    about["failed_on"] = {test: place for test, place in about["failed_on"].items() if marks[test] != PASSED}
    return (*row[:2], min(stored[2], row[2]), *_encoded(database, marks, seconds, about))


def _joint_mark(first: str, second: str) -> str:
    """A test that has both passed and failed on the same code is flaky. A fault of the machine says nothing."""
    both = {first, second}
    if FLAKY in both or (PASSED in both and both & {FAILED, ERROR, QUARANTINED}):
        return FLAKY
    return max(both - {LOST} or both, key=BEST_TO_WORST.index)


def _drop_old_runs(database: sqlite3.Connection) -> None:
    """Any one clock may be wrong. So a run is too old only if all of the last runs to come agree on that."""
    database.execute(
        f"""DELETE FROM runs WHERE started + {_MOST_AGE} < (SELECT min(started) FROM
            (SELECT min(started) AS started FROM runs GROUP BY run ORDER BY max(rowid) DESC LIMIT {MOST_RUNS}))"""
    )
    database.execute("DELETE FROM names WHERE id NOT IN (SELECT names FROM runs)")


def _key(job: Result) -> str:
    return json.dumps([job.suite, job.cell.id])


def add(database: sqlite3.Connection, job: Result, keeps_other_attempt: bool = False) -> float:
    """Store a job's run, and return when that run first started."""
    about = {
        "commit": job.commits[0] if len(job.commits) == 1 else "",
        "hosts": job.hosts,
        "failed_on": {test: (failure.host, failure.chips) for test, failure in job.failures.items()},
        "timings": {history.timing_key(timing.test, timing.name): timing.seconds for timing in job.timings},
        "memory": {test: memory.encode(peaks) for test, peaks in job.memory.items()},
    }
    row: _Row = (
        _key(job),
        json.dumps(job.run),
        job.started,
        *_encoded(database, job.marks, job.durations, about),
    )
    if keeps_other_attempt:
        row = _with_other_attempt(database, row)
    _put(database, row)
    database.execute(
        "DELETE FROM runs WHERE rowid IN (SELECT rowid FROM runs WHERE job = ? "
        "ORDER BY rowid DESC LIMIT -1 OFFSET ?)",
        (_key(job), MOST_RUNS),
    )
    return float(row[2])


def _encoded(
    database: sqlite3.Connection, marks: dict[str, str], seconds: dict[str, float], about: dict[str, Any]
) -> tuple[str, bytes, bytes]:
    """Store the tests' names, and return a row's last three columns."""
    names = _packed(list(marks))
    names_id = hashlib.sha256(names).hexdigest()[:20]
    database.execute("INSERT OR IGNORE INTO names VALUES (?, ?)", (names_id, names))
    times = [min(max(seconds.get(test, 0), 0), _MOST_SECONDS) for test in marks]
    return (
        names_id,
        _packed({**about, "marks": "".join(marks.values())}),
        struct.pack(f"<{len(times)}e", *times),
    )


def _put(database: sqlite3.Connection, row: _Row) -> None:
    database.execute(
        """INSERT INTO runs VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT (job, run)
           DO UPDATE SET started = excluded.started, names = excluded.names, about = excluded.about,
           seconds = excluded.seconds""",
        row,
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
            peaks = _memory_in(about)
        head = (name, started, about["commit"], tuple(about["hosts"]), tests, about["marks"])
        nights.append(Night(*head, seconds, about["failed_on"], about["timings"], peaks))
    return nights


def _memory_in(about: dict[str, Any]) -> dict[str, str]:
    """Earlier releases kept none. They pass over the key, so both can share one file."""
    return {test: str(text) for test, text in about.get("memory", {}).items()}


def _names(database: sqlite3.Connection, names_id: str) -> dict[str, int]:
    row = database.execute("SELECT names FROM names WHERE id = ?", (names_id,)).fetchone()
    with decoding():
        tests = _unpacked(row[0])
    return {test: index for index, test in enumerate(tests)}


def _unpacked(packed: bytes) -> Any:
    return json.loads(zlib.decompress(packed))


def _packed(value: object) -> bytes:
    return zlib.compress(json.dumps(value).encode())
