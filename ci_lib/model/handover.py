"""Between plain pytest and the job that runs its marked tests. These events reach no journal."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Handover:
    """The job collects before pytest does, sends `Offered`, and waits to hear which tests it is to run."""

    paths: tuple[str, ...]  # that pytest's arguments name
    choice_file: str  # it will have their ids, as a JSON list


@dataclass(frozen=True)
class OfferedTest:
    id: str
    file: str
    line: int  # from 0, as pytest counts
    marks: str  # their names
    is_marked: bool


@dataclass(frozen=True)
class Offered:
    tests: tuple[OfferedTest, ...] = ()
    deselected: tuple[OfferedTest, ...] = ()
    has_problems: bool = False  # something has failed or skipped itself on import
    project_hooks: tuple[str, ...] = ()  # the names of the hooks that the project implements
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class Settled:
    """No verdict on a test of this file will change any more."""

    file: str
