"""Each rank imports this file itself, and so gives the test another id."""

import os

import pytest


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stamp", [os.getpid()])
def test_id_that_changes(stamp):
    """passed"""
