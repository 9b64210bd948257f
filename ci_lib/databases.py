"""SQLite files with a format version. All access is within one transaction, so writers may meet, or be killed."""

from __future__ import annotations

import contextlib
import sqlite3
import struct
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

_BUSY_SECONDS = 120
_DAMAGE = (sqlite3.Error, zlib.error, struct.error, ValueError, TypeError, AttributeError, LookupError)


class Unusable(Exception):
    """The file cannot be read or written. The message says what to do."""


@dataclass(frozen=True)
class Format:
    what: str
    version: int
    schema: tuple[str, ...]

    def has_tables(self, database: sqlite3.Connection) -> bool:
        version = database.execute("PRAGMA user_version").fetchone()[0]
        if version > self.version:
            raise ValueError(f"a newer ci-lib wrote it, in format {version}")
        return bool(version)

    @contextlib.contextmanager
    def reading(self, path: Path, begin: str = "BEGIN") -> Iterator[sqlite3.Connection]:
        try:
            with contextlib.closing(sqlite3.connect(path, _BUSY_SECONDS, isolation_level=None)) as database:
                database.execute("PRAGMA synchronous = OFF")  # a power cut then costs only time or history
                database.execute(begin)
                yield database
                database.execute("COMMIT")
        except _DAMAGE as error:
            raise Unusable(
                f"{path} cannot be used as {self.what} ({error}). Delete it to start afresh."
            ) from None

    @contextlib.contextmanager
    def writing(self, path: Path) -> Iterator[sqlite3.Connection]:
        with self.reading(path, "BEGIN IMMEDIATE") as database:
            if not self.has_tables(database):
                for statement in (*self.schema, f"PRAGMA user_version = {self.version}"):
                    database.execute(statement)
            yield database
