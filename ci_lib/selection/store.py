"""passes.sqlite: the record of passes."""

from __future__ import annotations

import contextlib
import json
import sqlite3
from collections.abc import Iterable
from pathlib import Path

from ci_lib.databases import Format, decoding
from ci_lib.databases import Unusable as Unusable
from ci_lib.model.codec import from_plain, to_plain
from ci_lib.model.garbage import collector_paused
from ci_lib.model.passes import Blob, Pass, Passes
from ci_lib.selection import rules

Job = tuple[str, str]  # a suite and a cell

_MOST_PER_BATCH = 3  # so that a change can be undone, or another branch tried
_MOST_AGE = 30 * 86400  # before the newest entry, in seconds
_SCHEMA = (
    """CREATE TABLE passes (suite TEXT, cell TEXT, batch TEXT, blobs TEXT, at REAL, pass TEXT,
       UNIQUE (suite, cell, batch, blobs))""",
    "CREATE TABLE failures (suite TEXT, cell TEXT, batch TEXT, at REAL, UNIQUE (suite, cell, batch))",
    "CREATE TABLE blobs (id TEXT PRIMARY KEY, content TEXT, needs TEXT)",
)
FORMAT = Format("a record of passes", 1, _SCHEMA)


def read(path: Path, job: Job) -> Passes:
    """A file that is not there is no record yet."""
    if not path.exists():
        return Passes()
    with FORMAT.reading(path) as database, collector_paused():
        return _read(database, job) if FORMAT.has_tables(database) else Passes()


def add(path: Path, job: Job, news: Passes) -> None:
    with FORMAT.writing(path) as database:
        _add(database, job, news)


def merge(sources: Iterable[Path], target: Path) -> list[str]:
    """Return what went wrong, in words."""
    problems = []
    for source in (source for source in sources if source.exists() and source.resolve() != target.resolve()):
        try:
            with FORMAT.reading(source) as database:
                query = "SELECT suite, cell FROM passes UNION SELECT suite, cell FROM failures"
                for suite, cell in database.execute(query).fetchall() if FORMAT.has_tables(database) else ():
                    add(target, (_text(suite), _text(cell)), _read(database, (_text(suite), _text(cell))))
        except Unusable as problem:
            problems.append(str(problem))
    with contextlib.suppress(Unusable):
        prune(target)
    return problems


def prune(path: Path) -> None:
    if not path.exists():
        return
    with FORMAT.writing(path) as database:
        for table in ("passes", "failures"):
            database.execute(f"DELETE FROM {table} WHERE at < (SELECT max(at) FROM passes) - {_MOST_AGE}")
        with decoding():
            rows = database.execute("SELECT blobs FROM passes")
            needed = {name for (names,) in rows for name in names.split()}
            blobs = dict(database.execute("SELECT id, needs FROM blobs"))
            needed.update(name for table in list(needed) for name in blobs.get(table, "").split())
        database.executemany("DELETE FROM blobs WHERE id = ?", ((name,) for name in blobs.keys() - needed))


@decoding()
def _read(database: sqlite3.Connection, job: Job) -> Passes:
    where = "WHERE suite = ? AND cell = ?"
    rows = database.execute(f"SELECT pass FROM passes {where} ORDER BY at DESC", _key(job))
    passes = tuple(from_plain(Pass, json.loads(text)) for (text,) in rows)
    blobs, wanted = {}, {name for earlier in passes for name in earlier.blobs}
    while wanted:
        name = wanted.pop()
        for content, needs in database.execute("SELECT content, needs FROM blobs WHERE id = ?", (name,)):
            blobs[name] = Blob(str(content), tuple(needs.split()))
            wanted.update(other for other in blobs[name].needs if other not in blobs)
    failures = dict(database.execute(f"SELECT batch, at FROM failures {where}", _key(job)))
    return Passes(rules.valid_passes(passes, failures), blobs, failures)


def _add(database: sqlite3.Connection, job: Job, news: Passes) -> None:
    blobs = ((name, blob.content, " ".join(blob.needs)) for name, blob in news.blobs.items())
    database.executemany(
        "INSERT INTO blobs VALUES (?, ?, ?) ON CONFLICT (id) DO UPDATE SET content = excluded.content "
        "WHERE content != excluded.content",
        blobs,
    )
    database.executemany(
        "INSERT INTO failures VALUES (?, ?, ?, ?) ON CONFLICT (suite, cell, batch) "
        "DO UPDATE SET at = max(at, excluded.at)",
        ((*_key(job), name, at) for name, at in news.failures.items()),
    )
    database.executemany(
        """INSERT INTO passes VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT (suite, cell, batch, blobs)
           DO UPDATE SET at = excluded.at, pass = excluded.pass WHERE excluded.at > at""",
        (
            (*_key(job), new.batch, " ".join(new.blobs), new.at, json.dumps(to_plain(new)))
            for new in news.passes
        ),
    )
    same = "suite = ?1 AND cell = ?2 AND batch = ?3"
    database.executemany(
        f"""DELETE FROM passes WHERE {same}
            AND rowid NOT IN (SELECT rowid FROM passes WHERE {same} ORDER BY at DESC LIMIT {_MOST_PER_BATCH})""",
        ((*_key(job), batch) for batch in {new.batch for new in news.passes}),
    )


def _key(job: Job) -> tuple[str, str]:
    return json.dumps(job[0]), json.dumps(job[1])  # SQLite takes no lone surrogate


@decoding()
def _text(stored: str) -> str:
    return str(json.loads(stored))
