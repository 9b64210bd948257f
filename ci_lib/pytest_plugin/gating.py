"""`requires`, for the tests that plain pytest runs in its own process."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property

import pytest

from ci_lib.devices import families, probe
from ci_lib.devices.family import Family
from ci_lib.devices.gates import doubts, refusal
from ci_lib.model.hardware.devices import Machine
from ci_lib.model.hardware.launchers import OutsideLauncher
from ci_lib.model.ipc.protocol import Test


class Gates:
    def __init__(self, tests: Mapping[pytest.Item, Test], launcher: OutsideLauncher | None) -> None:
        self._tests, self._launcher = tests, launcher

    @cached_property
    def family(self) -> Family:
        return families.choose()

    @cached_property
    def machine(self) -> Machine:
        return probe.describe(self.family)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        test = self._tests[item]
        for gate in test.gates:
            if reason := refusal(gate, self.machine):
                pytest.skip(" ".join([reason, *doubts(gate)]))
        if self._launcher and test.ranks and test.ranks != self._launcher.size:
            pytest.skip(f"needs {test.ranks} ranks, and the launcher has started {self._launcher.size}")
