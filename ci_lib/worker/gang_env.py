"""The gang that this process is in. Tests clear and patch the environment, so it is noted beforehand."""

from __future__ import annotations

import os

from ci_lib.model.gang import GANG_VARIABLE, KEEPER_VARIABLE, PORTS_VARIABLE

variables: dict[str, str] = {}


def note() -> None:
    names = (GANG_VARIABLE, KEEPER_VARIABLE, PORTS_VARIABLE)
    variables.update({name: os.environ[name] for name in names if name in os.environ})


def gang() -> str:
    """Its scratch folder."""
    return variables[GANG_VARIABLE]
