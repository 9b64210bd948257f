import os
import sys
import unittest

import pytest
from helpers import die, mark, wait_for
from torch.testing._internal import common_distributed
from torch.testing._internal.common_distributed import TEST_SKIPS, MultiProcessTestCase

# torch 2.8 has it under the first name, and older releases have nothing like it.
CONTINUOUS = getattr(common_distributed, "MultiProcContinousTest", unittest.TestCase)
CONTINUOUS = getattr(common_distributed, "MultiProcContinuousTest", CONTINUOUS)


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

    def test_second_raises(self):
        """failure | rank 1 | the harness reports this | without: did not check how"""
        if self.rank == 1:
            raise ValueError("the harness reports this")

    def test_all_skip(self):
        """skipped | the real reason"""
        raise unittest.SkipTest("the real reason")

    def test_second_exits_with_a_skip_code(self):
        """skipped | rank 1 (pid"""
        if self.rank == 1:
            sys.exit(TEST_SKIPS["multi-gpu-2"].exit_code)

    def test_declared_death(self):
        """passed"""
        os._exit(3)


class Continuous(CONTINUOUS):
    world_size = 2

    @classmethod
    def backend_str(cls):
        return "gloo"

    def setUp(self):
        super().setUp()
        queue = self.completion_queues[0]

        def get_and_tell(*args, **kwargs):
            result = type(queue).get(queue, *args, **kwargs)
            mark("the harness has the skip").touch()
            return result

        queue.get = get_and_tell

    def test_a_skip_hides_no_failure(self):
        """failure | rank 1 (pid | behind a skip"""
        if self.rank == 0:
            sys.exit(TEST_SKIPS["multi-gpu-2"].exit_code)
        wait_for(mark("the harness has the skip").exists)
        raise ValueError("behind a skip")

    def test_b_fails(self):
        """failure | rank 0 (pid | plain"""
        assert self.rank == 1, "plain"

    def test_c_still_runs(self):
        """passed"""
