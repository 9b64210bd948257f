"""Makes the markers work under plain pytest. A session that uses none is left exactly as it was.

Under a launcher, `launched` runs marked tests on its ranks. Otherwise `delegating` hands them to a `ranks_job`. Where
the `guess` is that there are some, that job collects first, so that `standing_in` can spare this process the imports.
"""

from __future__ import annotations

import os
import sys
from typing import TYPE_CHECKING

import pytest

from ci_lib.model.errors import CiLibError
from ci_lib.model.hardware import emulation
from ci_lib.model.hardware.launchers import find_launcher
from ci_lib.pytest_plugin import guess
from ci_lib.worker.plugins import markers
from ci_lib.worker.plugins.offer import is_for_the_job

if TYPE_CHECKING:
    from ci_lib.pytest_plugin.ranks_job import RanksJob

_EARLY_JOB: pytest.StashKey[RanksJob] = pytest.StashKey()
_STANDS_IN: pytest.StashKey[bool] = pytest.StashKey()
# With any of these, the session runs no test, has others run them, or measures its own imports.
_NEEDS_OWN_IMPORTS = (
    *("collectonly", "setuponly", "setupplan", "showfixtures", "show_fixtures_per_test"),
    *("markers", "cacheshow", "help", "version", "numprocesses", "tx", "looponfail", "cov_source"),
)


def pytest_load_initial_conftests(
    early_config: pytest.Config, parser: pytest.Parser, args: list[str]
) -> None:
    options = early_config.known_args_namespace
    if any(map(vars(options).get, _NEEDS_OWN_IMPORTS)) or not _is_an_ordinary_start():
        return
    is_at_root = early_config.invocation_params.dir == early_config.rootpath
    # The value of an option that a conftest declares still looks like a path.
    named = [path for path in options.file_or_dir or () if os.path.exists(path.partition("::")[0])]
    paths = named or (is_at_root and early_config.getini("testpaths")) or ["."]
    if not guess.has_marked_tests(paths, str(early_config.rootpath)):
        return
    from ci_lib.pytest_plugin import ranks_job, standing_in

    job = early_config.stash[_EARLY_JOB] = ranks_job.RanksJob(early_config, options)
    if (offered := job.offer(paths)) and standing_in.is_possible(offered):
        standing_in.begin(offered, early_config, parser, args)
        early_config.stash[_STANDS_IN] = True


def _is_an_ordinary_start() -> bool:
    """A debugger or a measure of coverage follows this process's imports. Once it has torch, nothing is saved."""
    is_followed = sys.gettrace() is not None or "pydevd" in sys.modules
    if (
        sys.platform != "linux"
        or is_followed
        or "torch" in sys.modules
        or "PYTEST_XDIST_WORKER" in os.environ
    ):
        return False
    try:
        return find_launcher(os.environ) is None
    except CiLibError:  # it is reported once the session is known to have marked tests
        return False


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(markers)


def pytest_report_header() -> list[str]:
    chip = os.environ.get(emulation.VARIABLE)
    return [f"ci-lib: the NPUs are emulated ({chip})"] if chip else []


@pytest.hookimpl(trylast=True)
def pytest_collection_finish(session: pytest.Session) -> None:
    config, job = session.config, session.config.stash.get(_EARLY_JOB, None)
    if _STANDS_IN in config.stash:
        from ci_lib.pytest_plugin import delegating

        config.pluginmanager.register(delegating.Delegate(session.items, job))
        return
    try:
        tests = {item: markers.describe(item) for item in session.items}
        marked = [item for item, test in tests.items() if is_for_the_job(test)]
        if config.option.collectonly or not (job or marked or any(test.gates for test in tests.values())):
            return
        from ci_lib.pytest_plugin import delegating, gating, launched

        launcher = find_launcher(os.environ) if marked else None
        gates = gating.Gates(tests, launcher)
        ranks = launched.Launched(tests, launcher, gates) if launcher else delegating.Delegate(marked, job)
    except CiLibError as error:
        pytest.exit(str(error), pytest.ExitCode.USAGE_ERROR)
    for plugin in (ranks, gates):
        config.pluginmanager.register(plugin)
