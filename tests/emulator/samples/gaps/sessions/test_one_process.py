import multiprocessing
import os
import subprocess
import sys
import unittest

import pytest
from lacking import caught, not_emulated

STATE = []


@pytest.fixture(scope="module")
def degraded():
    caught("in_fixture")


@pytest.fixture(scope="module")
def broken():
    not_emulated("raised_in_fixture")


@pytest.fixture
def at_the_end():
    yield
    not_emulated("in_teardown")


def test_leaves_state():
    """passed"""
    STATE.append(1)


def test_raises():
    """skipped: not emulated: plain"""
    not_emulated("plain")


def test_catches():
    """skipped: not emulated: first, second"""
    caught("first")
    caught("second")


@pytest.mark.xfail(strict=True)
def test_expects_to_fail():
    """skipped: not emulated: plain"""
    not_emulated("plain")


def test_first_user(degraded):
    """skipped: not emulated: in_fixture"""


def test_later_user(degraded):
    """skipped: not emulated: in_fixture"""
    raise AssertionError


def test_asks_while_it_runs(request):
    """skipped: not emulated: in_fixture"""
    request.getfixturevalue("degraded")


@pytest.mark.skip(reason="its own")
def test_is_skipped_anyway(degraded):
    """skipped: its own"""


def test_first_user_of_the_error(broken):
    """skipped: not emulated: raised_in_fixture"""


def test_later_user_of_the_error(request):
    """skipped: not emulated: raised_in_fixture"""
    request.getfixturevalue("broken")


class TestClass(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        caught("in_class")

    def test_first_of_class(self):
        """skipped: not emulated: in_class"""

    def test_second_of_class(self):
        """skipped: not emulated: in_class"""


def test_fails_first(at_the_end):
    """failure: AssertionError: mine"""
    raise AssertionError("mine")


def test_passes_first(at_the_end):
    """skipped: not emulated: in_teardown"""


def test_subprocess():
    """skipped: not emulated: in_program"""
    subprocess.run([sys.executable, "-c", "import lacking; lacking.caught('in_program')"], check=True)


def test_fails_later():
    """failure: AssertionError: mine"""
    raise AssertionError("mine")


def test_has_the_state():
    """passed"""
    assert STATE == [1]


def test_waits_for_a_child():
    """skipped: not emulated: in_child"""
    context = multiprocessing.get_context("fork")
    never = context.Event()
    context.Process(target=lambda: (caught("in_child"), never.wait())).start()
    never.wait()


def test_dies():
    """skipped: not emulated: fatal"""
    caught("fatal")
    os._exit(1)


def test_follows():
    """passed"""
