import contextlib

import pytest

from tests.nodes.hosts import Hosts


@pytest.fixture
def make_hosts(tmp_path):
    with contextlib.ExitStack() as stack:
        yield lambda count: Hosts(tmp_path, count, stack)


@pytest.fixture
def pair(make_hosts):
    """On this machine's loopback."""
    return make_hosts(2)


@pytest.fixture
def apart(make_hosts):
    return make_hosts(2).isolate()
