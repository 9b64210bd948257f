"""What tests record for JUnit, about themselves and about their suite."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import pytest

_Record = Callable[[str, object], None]
_of_suite: dict[tuple[str, ...], None] = {}


@pytest.fixture(scope="session")
def record_testsuite_property(record_testsuite_property: _Record) -> _Record:
    """Add a property to the suite in ci-lib's JUnit file."""

    def record(name: str, value: object) -> None:
        record_testsuite_property(name, value)
        _of_suite[name, str(value)] = None

    return record


def take_those_of_suite() -> tuple[tuple[str, ...], ...]:
    taken = tuple(_of_suite)
    _of_suite.clear()
    return taken


def by_name(recorded: Iterable[tuple[str, object]]) -> dict[str, str]:
    """A name that is used again gets a number."""
    found: dict[str, str] = {}
    counts: dict[str, int] = {}
    for name, value in recorded:
        count = counts[name] = counts.get(name, 0) + 1
        found[str(name) if count == 1 else f"{name} ({count})"] = str(value)
    return found
