"""Makes the markers work under plain pytest. A session that uses none is left exactly as it was."""

from __future__ import annotations

import os

import pytest

from ci_lib.model.errors import CiLibError
from ci_lib.model.hardware.launchers import find_launcher
from ci_lib.worker.plugins import markers


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(markers)


@pytest.hookimpl(trylast=True)
def pytest_collection_finish(session: pytest.Session) -> None:
    try:
        tests = {item: markers.describe(item) for item in session.items}
        is_marked = any(test.ranks is not None for test in tests.values())
        if session.config.option.collectonly or not (is_marked or any(t.gates for t in tests.values())):
            return
        from ci_lib.pytest_plugin import delegating, gating, launched

        launcher = find_launcher(os.environ) if is_marked else None
        gates = gating.Gates(tests, launcher)
        ranks = launched.Launched(tests, launcher, gates) if launcher else delegating.Delegate(tests)
    except CiLibError as error:
        pytest.exit(str(error), pytest.ExitCode.USAGE_ERROR)
    for plugin in (ranks, gates):
        session.config.pluginmanager.register(plugin)
