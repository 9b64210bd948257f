"""Gives the supervisor emulated chips, before it starts any process or looks at the machine."""

from __future__ import annotations

import os
from collections.abc import Callable

from ci_lib import emulator
from ci_lib.devices.ascend.family import FAMILY
from ci_lib.model.events import Event, Note
from ci_lib.model.job_spec import JobSpec
from ci_lib.supervisor import environment


def enter(spec: JobSpec, emit: Callable[[Event], None]) -> None:
    assert spec.suite.emulate
    if FAMILY.mask_variable not in environment.stated(spec):
        os.environ.pop(FAMILY.mask_variable, None)  # it chooses among the host's real chips
    os.environ.update(emulator.prepare(spec.suite.emulate, lambda text: emit(Note(text))))
