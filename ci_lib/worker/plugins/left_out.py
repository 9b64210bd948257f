"""A pytest plugin that finds what exists and is not run, whichever flag, variable or plugin has left it out."""

from __future__ import annotations

import os
import re
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest


class LeftOut:
    def __init__(self) -> None:
        self._offered: dict[str, None] = {}
        self._opened: set[str] = set()

    @pytest.hookimpl(hookwrapper=True)
    def pytest_ignore_collect(
        self, collection_path: Path, config: pytest.Config
    ) -> Generator[None, Any, None]:
        outcome, name = (yield), collection_path.name
        if not outcome.excinfo and outcome.get_result() and not name.startswith((".", "__", "ci-results")):
            self._offered[os.path.relpath(collection_path, config.rootpath)] = None

    @pytest.hookimpl(hookwrapper=True)
    def pytest_collect_file(self, file_path: Path, parent: pytest.Collector) -> Generator[None, Any, None]:
        """Another `python_files` may pass it over."""
        outcome = yield
        if not (outcome.excinfo or outcome.get_result()) and re.fullmatch(
            r"test_.*\.py|.*_test\.py", file_path.name
        ):
            self._offered[os.path.relpath(file_path, parent.config.rootpath)] = None

    @pytest.hookimpl(hookwrapper=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, None]:
        """This runs inside the wrapper with which `--lf` drops tests. That flag also leaves whole files unopened."""
        report = (yield).get_result()
        if collector.path.is_file():
            self._offered.update(dict.fromkeys([collector.nodeid, *(node.nodeid for node in report.result)]))
            if report.result or not report.passed or not collector.config.getoption("lf", False):
                self._opened.add(collector.nodeid)

    def names(self, session: pytest.Session) -> tuple[str, ...]:
        taken = {*self._opened, *(item.nodeid for item in session.items)}
        return tuple(name for name in self._offered if name not in taken)
