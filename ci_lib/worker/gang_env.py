"""The gang that this process is in. Tests clear and patch the environment, so it is noted beforehand."""

from __future__ import annotations

import os
import posix  # its functions are those of `os`, which tests patch

from ci_lib.model.ipc.gang_files import GANG_VARIABLE, KEEPER_VARIABLE, PORTS_VARIABLE

variables: dict[str, str] = {}


def note() -> None:
    names = (GANG_VARIABLE, KEEPER_VARIABLE, PORTS_VARIABLE)
    variables.update({name: os.environ[name] for name in names if name in os.environ})


def gang() -> str:
    """Its scratch folder."""
    return variables[GANG_VARIABLE]


def append(path: str, line: bytes) -> None:
    """Adds to a file that all the gang's processes write."""
    file = posix.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    try:
        posix.write(file, line)
    finally:
        posix.close(file)
