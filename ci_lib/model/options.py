"""The simple options of a suite. Each is declared once, on its field of `Suite`.

The pipeline's schema and the command line's flags are both made from these declarations.
"""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from enum import Enum
from typing import Any

AUTO = 0  # in place of a count: as many as fit


class OptionKind(Enum):
    COUNT = "N"
    COUNT_OR_AUTO = "N|auto"
    SECONDS = "SECONDS"
    SWITCH = ""
    BACKEND = "BACKEND"
    LAUNCHER = "LAUNCHER"


@dataclass(frozen=True)
class Option:
    kind: OptionKind
    help: str
    limits: tuple[int, int] = (0, 0)  # of a count
    has_flag: bool = True
    affects_tests: bool = False  # so its flag belongs in the command that reproduces a test


def option(default: object, kind: OptionKind, help: str, **details: Any) -> Any:
    return dataclasses.field(default=default, metadata={Option: Option(kind, help, **details)})


def options_of(record: Any) -> dict[str, Option]:
    return {field.name: field.metadata[Option] for field in dataclasses.fields(record) if field.metadata}


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"
