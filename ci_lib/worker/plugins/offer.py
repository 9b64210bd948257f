"""Describes a session's tests for the plain pytest that has started the job, so that it need not import them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import pytest

from ci_lib.imports import kinds
from ci_lib.model.handover import Offered, OfferedTest
from ci_lib.model.ipc.protocol import Collection, Test


def is_for_the_job(test: Test) -> bool:
    """Say whether plain pytest cannot run the test in its own process."""
    return test.ranks is not None or test.likeness is not None


def offer(collection: Collection, items: Mapping[str, pytest.Item], config: pytest.Config) -> Offered:
    def described(test: Test) -> OfferedTest:
        line = items[test.id].location[1] or 0
        return OfferedTest(test.id, test.file, line, test.marks, is_for_the_job(test))

    return Offered(
        tuple(map(described, collection.tests)),
        tuple(map(described, collection.deselected)),
        project_hooks=tuple(dict.fromkeys(_project_hooks(config))),
    )


def _project_hooks(config: pytest.Config) -> Iterator[str]:
    """Yield the hooks of the project's own plugins, and of those that it names in `pytest_plugins`."""
    named: set[str] = set()
    for plugin in config.pluginmanager.get_plugins():
        if kinds.is_users(kinds.path_of(plugin)):
            names = getattr(plugin, "pytest_plugins", None) or ()
            named.update(names.split(",") if isinstance(names, str) else names)
    for name, hook in vars(config.hook).items():
        for found in hook.get_hookimpls() if hasattr(hook, "get_hookimpls") else ():
            if found.plugin_name in named or kinds.is_users(kinds.file_of(found.function)):
                yield name
