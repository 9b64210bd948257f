import pytest
from lacking import caught

caught("caught_on_import")


def test_unmarked():
    """skipped: not emulated: caught_on_import"""


@pytest.mark.ranks(2)
def test_marked():
    """skipped: not emulated: caught_on_import"""
