"""Keeps pytest-cov working across many sessions: each saves a part, and a last one reports on all."""

from __future__ import annotations

import os
import shutil
from collections.abc import Sequence
from typing import Any

import pytest

from ci_lib.imports import kinds
from ci_lib.worker.plugins import markers


def is_measuring(config: pytest.Config) -> bool:
    return _controller(config) is not None


def measures_libraries(config: pytest.Config) -> bool:
    """Say whether a source is named that may be an installed package."""
    if not is_measuring(config):
        return False
    settings = _controller(config).cov.config
    sources = (*(settings.source or ()), *(settings.source_pkgs or ()), *(settings.run_include or ()))
    return any(
        not os.path.isdir(source) or kinds.is_library(os.path.abspath(source) + "/") for source in sources
    )


def only_measure(config: pytest.Config) -> None:
    """A report, or a threshold, on one part would mislead."""
    if is_measuring(config):
        plugin: Any = config.pluginmanager.get_plugin("_cov")
        plugin._should_report = lambda: False
        plugin.cov_controller.cov_report = {}


def report(args: Sequence[str], parts: str, options: object) -> int:
    """Run a session without tests, in which pytest-cov reports as the project has told it to."""
    status = pytest.main([*args, "-qq"], plugins=[markers, options, _Reporter(parts)])
    return 0 if status == pytest.ExitCode.NO_TESTS_COLLECTED else int(status)


class _Reporter:
    def __init__(self, parts: str) -> None:
        self._parts = parts

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> bool:
        """Put the parts where this session looks for its own subprocesses' data."""
        data_file = os.path.abspath(_controller(session.config).cov.config.data_file)
        for part in os.listdir(self._parts):
            shutil.move(os.path.join(self._parts, part), f"{data_file}.{part}")
        return True


def _controller(config: pytest.Config) -> Any:
    return getattr(config.pluginmanager.get_plugin("_cov"), "cov_controller", None)
