import os
import unittest

import pytest
from helpers import die
from torch.testing._internal.common_distributed import MultiProcessTestCase


class Harness(MultiProcessTestCase):
    world_size = 2

    def setUp(self):
        super().setUp()
        self.skip_return_code_checks = [getattr(self.test_declared_death, "__wrapped__", None)]
        self._spawn_processes()

    def test_second_is_killed(self):
        """error | rank 1 | killed by SIGKILL"""
        if self.rank == 1:
            die()

    def test_second_calls_pytest_fail(self):
        """failure | rank 1 | not an Exception"""
        if self.rank == 1:
            pytest.fail("not an Exception")

    def test_all_skip(self):
        """skipped | the real reason"""
        raise unittest.SkipTest("the real reason")

    def test_declared_death(self):
        """passed"""
        os._exit(3)
