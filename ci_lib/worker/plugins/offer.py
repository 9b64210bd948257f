"""Describes a session's tests for the plain pytest that has started the job, so that it need not import them."""

from __future__ import annotations

from collections.abc import Mapping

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
        project_hooks=tuple(name for name, hook in vars(config.hook).items() if _is_projects(hook)),
    )


def _is_projects(hook: object) -> bool:
    implementations = hook.get_hookimpls() if hasattr(hook, "get_hookimpls") else ()
    return any(kinds.is_users(kinds.file_of(implementation.function)) for implementation in implementations)
