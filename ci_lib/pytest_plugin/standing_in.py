"""Lets a session whose tests are all marked do without importing them, and so without importing torch.

The job's own session loads the conftests, collects and chooses, exactly as under `ci-lib test`. This session gets an
item that stands in for each test, and only reports.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

import pytest

from ci_lib.model.handover import Offered, OfferedTest

# These hooks set a session up, collect, or run a test, so the job's processes are all that need them.
_HOOKS_OF_THE_JOB = (
    *("pytest_addoption", "pytest_addhooks", "pytest_configure", "pytest_sessionstart"),
    *("pytest_collect", "pytest_pycollect", "pytest_ignore_collect", "pytest_itemcollected"),
    *("pytest_generate_tests", "pytest_make_parametrize_id", "pytest_assertrepr_compare"),
    *("pytest_fixture_", "pytest_pyfunc_call", "pytest_runtest_setup", "pytest_runtest_call"),
    "pytest_runtest_teardown",
)


def is_possible(offered: Offered) -> bool:
    """Any other hook of the project's may have a part in this session's report, and so must be loaded here."""
    return (
        bool(offered.tests)
        and not offered.has_problems
        and all(test.is_marked and " (copy " not in test.id for test in offered.tests)
        and all(hook.startswith(_HOOKS_OF_THE_JOB) for hook in offered.project_hooks)
    )


def begin(offered: Offered, config: pytest.Config, parser: pytest.Parser, args: list[str]) -> None:
    """Call this before the conftests are loaded. The job has checked the options and keys that they declare."""
    config.known_args_namespace.noconftest = True
    unknown = parser.parse_known_and_unknown_args(args)[1]
    args[:] = [word for word in args if word not in unknown]
    for key in list(getattr(config, "_get_unknown_ini_keys", list)()):
        parser.addini(key, "declared by a conftest")
    config.pluginmanager.register(_Collector(offered))


class StandIn(pytest.Item):
    """It has the names of the test's markers as keywords. As markers, pytest would act on them a second time."""

    def __init__(self, *, test: OfferedTest, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._line = test.line
        self.keywords.update(dict.fromkeys(test.marks.split(), True))

    def runtest(self) -> None:
        raise NotImplementedError("ci-lib's ranks run this test")

    def reportinfo(self) -> tuple[Path, int, str]:
        scopes, bracket, parameters = self.nodeid.partition("::")[2].partition("[")
        return self.path, self._line, scopes.replace("::", ".") + bracket + parameters


class _File(pytest.File):
    def collect(self) -> list[pytest.Item]:
        return []


class _Collector:
    def __init__(self, offered: Offered) -> None:
        self._offered = offered
        self._files: dict[str, pytest.File] = {}

    def pytest_collection(self, session: pytest.Session) -> bool:
        hook = session.config.hook
        chosen = [self._stand_in(test, session) for test in self._offered.tests]
        others = [self._stand_in(test, session) for test in self._offered.deselected]
        for item in (*chosen, *others):
            hook.pytest_itemcollected(item=item)
        hook.pytest_collectreport(report=pytest.CollectReport("", "passed", None, [*chosen, *others]))
        if others:
            hook.pytest_deselected(items=others)
        session.items, session.testscollected = chosen, len(chosen)
        hook.pytest_collection_finish(session=session)
        return True

    def _stand_in(self, test: OfferedTest, session: pytest.Session) -> pytest.Item:
        file, _, name = test.id.partition("::")
        if test.file not in self._files:
            self._files[test.file] = _File.from_parent(session, path=Path(test.file), nodeid=file)
        return StandIn.from_parent(self._files[test.file], name=name, test=test)
