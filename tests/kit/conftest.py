import os

import pytest

from tests.support import missing


@pytest.fixture(scope="session")
def old_python():
    return os.environ.get("CI_LIB_OLD_PYTHON") or missing("set CI_LIB_OLD_PYTHON to a Python 3.9 with torch")
