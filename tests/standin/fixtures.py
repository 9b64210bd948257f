"""The pytest plugin of the stand-in."""

import pytest

import tests.standin
from tests.support import missing


@pytest.fixture(scope="session")
def standin():
    """Return the package tests.standin, once its folder is built: use `standin.environment(...)`."""
    if not tests.standin.is_built():
        missing("the CANN stand-in is not built, or is stale: run `python -m tests.standin`")
    return tests.standin


@pytest.fixture
def npus(project, standin):
    """Give the project a host of its own."""

    def install(**options):
        project.env.update(standin.environment(**options), CI_LIB_LOCKS=str(project.scratch / "locks"))

    return install
