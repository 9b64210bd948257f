import os

import pytest

from tests.containers.lab import Lab
from tests.support import missing


@pytest.fixture(scope="session")
def lab(tmp_path_factory):
    """Never the user's own engine: these tests remove images and kill containers."""
    if not os.environ.get("CI_LIB_TEST_DOCKER"):
        missing("there is no Docker engine for tests: source .ci/docker, which starts a private one")
    return Lab(tmp_path_factory.mktemp("docker-config"))


@pytest.fixture
def project(project, lab):
    """One whose commands reach the lab, and must leave no container in it."""
    lab.admit(project)
    yield project
    project.close()
    lab.wait_until_empty()
