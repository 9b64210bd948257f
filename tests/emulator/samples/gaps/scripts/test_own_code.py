"""skipped: not emulated: in_script"""

import contextlib
import unittest

from ci_lib.emulator.gaps import not_emulated

with contextlib.suppress(Exception):
    not_emulated("in_script")


class Tests(unittest.TestCase):
    def test_never_starts(self):
        self.fail()


if __name__ == "__main__":
    unittest.main()
