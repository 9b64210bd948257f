"""The pytest plugin of the stand-in."""

import pytest

import tests.standin
from tests.standin.build import build, folder, is_installed
from tests.standin.host import install_npu_smi
from tests.support import missing


@pytest.fixture(scope="session")
def standin():
    """Return the package tests.standin, once its folder is built: use `standin.environment(...)`."""
    if not is_installed():
        missing("the stand-in host has no torch_npu: run `python -m tests.standin`")
    build(folder())
    install_npu_smi(folder() / "bin")
    return tests.standin


@pytest.fixture
def npus(project, standin):
    """Give the project a host of its own."""

    def install(**options):
        project.env.update(standin.environment(**options), CI_LIB_LOCKS=str(project.scratch / "locks"))

    return install


@pytest.fixture
def emulated(project, standin):
    """Give the project torch_npu and no CANN, for `--emulate`."""
    project.env.update(standin.torch_npu_only())
