import contextlib

import pytest
from hypothesis import settings

from tests.support import Project

pytest_plugins = ["tests.standin.fixtures"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture
def project(tmp_path):
    with contextlib.closing(Project(tmp_path)) as project:
        yield project


@pytest.fixture(scope="module")
def module_project(tmp_path_factory):
    """For one run whose results many tests look at."""
    with contextlib.closing(Project(tmp_path_factory.mktemp("module"))) as project:
        yield project
