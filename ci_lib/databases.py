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


class Unusable(Exception):
    """The file cannot be read or written now. The message says what to do."""


class Damaged(Unusable):
    """What the file holds is at fault, and not the disk, its permissions or our code."""


class _BadRow(Exception):
    pass


@contextlib.contextmanager
def decoding() -> Iterator[None]:
    """Mark code that does nothing but turn stored values into records. An error there is the file's."""
    try:
        yield
    except (zlib.error, struct.error, ValueError, TypeError, AttributeError, LookupError) as error:
        raise _BadRow(error) from None


@dataclass(frozen=True)
class Format:
    what: str
    version: int
    schema: tuple[str, ...]
    is_cache: bool = True  # its loss costs only time, so it need not survive a power cut

    def has_tables(self, database: sqlite3.Connection) -> bool:
        return bool(_version(database))

    @contextlib.contextmanager
    def reading(self, path: Path, begin: str = "BEGIN") -> Iterator[sqlite3.Connection]:
        def complaint(cause: object, remedy: str) -> str:
            return f"{path} cannot be used as {self.what} ({cause}). {remedy}"

        try:
            with contextlib.closing(sqlite3.connect(path, _BUSY_SECONDS, isolation_level=None)) as database:
                database.text_factory = _text
                with decoding():  # SQLite's own message may quote bytes of a damaged schema
                    tables = database.execute("SELECT count(*) FROM sqlite_master").fetchone()[0]
                if self.is_cache:
                    database.execute("PRAGMA synchronous = OFF")
                database.execute(begin)
                version = _version(database)
                if version > self.version:
                    cause = f"a newer ci-lib wrote it, in format {version}"
                    raise Unusable(complaint(cause, "Upgrade ci-lib."))
                if tables and not version:
                    raise Unusable(complaint("ci-lib did not write it", "Move it away."))
                yield database
                database.execute("COMMIT")
        except sqlite3.OperationalError as error:
            raise Unusable(complaint(error, "Check its permissions, and the room on its disk.")) from None
        except (sqlite3.DatabaseError, _BadRow) as error:
            # SQLite's two verdicts of damage have this very class. Its subclasses tell of a misuse.
            if type(error) not in (sqlite3.DatabaseError, _BadRow):
                raise
            raise Damaged(complaint(error, "Delete it to start afresh.")) from None

    @contextlib.contextmanager
    def writing(self, path: Path) -> Iterator[sqlite3.Connection]:
        with self.reading(path, "BEGIN IMMEDIATE") as database:
            if not self.has_tables(database):
                for statement in (*self.schema, f"PRAGMA user_version = {self.version}"):
                    database.execute(statement)
            yield database


def _version(database: sqlite3.Connection) -> int:
    return int(database.execute("PRAGMA user_version").fetchone()[0])


def _text(stored: bytes) -> str:
    try:
        return stored.decode()
    except UnicodeDecodeError as error:
        raise _BadRow(error) from None
