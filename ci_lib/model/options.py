"""The simple options of a suite. Each is declared once, on its field of `Suite`.

The pipeline's schema and the command line's flags are both made from these declarations.
"""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from enum import Enum
from typing import Annotated, Any, Optional

from ci_lib.model.hardware.emulation import CHIPS
from ci_lib.model.keys import Backend, Choice, Count, Duration, Key

AUTO = 0  # in place of a count: as many as fit
# "torchrun": every rank runs the unmarked tests. "script": each file runs as `python FILE`.
LAUNCHERS = ("torchrun", "script")


class OptionKind(Enum):
    COUNT = "N"
    COUNT_OR_AUTO = "N|auto"
    SECONDS = "SECONDS"
    SWITCH = ""
    BACKEND = "BACKEND"
    LAUNCHER = "LAUNCHER"
    CHIP = "CHIP"


@dataclass(frozen=True)
class Option:
    kind: OptionKind
    help: str
    limits: tuple[int, int] = (0, 0)  # of a count
    has_flag: bool = True
    has_key: bool = True
    may_be_axis: bool = False  # in a pipeline, a count may come from an axis of the matrix
    only_with: str = ""  # `tests` or `command`

    @property
    def written(self) -> Any:
        """Return the type of its key in a pipeline file."""
        return {
            OptionKind.COUNT: Annotated[int, Count(*self.limits, or_axis=self.may_be_axis)],
            OptionKind.COUNT_OR_AUTO: Annotated[int, Count(*self.limits, or_auto=True)],
            OptionKind.SECONDS: Duration,
            OptionKind.SWITCH: bool,
            OptionKind.BACKEND: Backend,
            OptionKind.LAUNCHER: Annotated[str, Choice("launcher", LAUNCHERS)],
            OptionKind.CHIP: Annotated[str, Choice("chip", CHIPS)],
        }[self.kind]


def option(default: object, kind: OptionKind, help: str, **details: Any) -> Any:
    declared = Option(kind, help, **details)
    as_key = Key(help, written=Optional[declared.written], only_with=declared.only_with)
    metadata = {Option: declared, Key: as_key} if declared.has_key else {Option: declared}
    return dataclasses.field(default=default, metadata=metadata)


def options_of(record: Any) -> dict[str, Option]:
    fields = dataclasses.fields(record)
    return {field.name: field.metadata[Option] for field in fields if Option in field.metadata}


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"
