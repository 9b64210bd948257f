import unittest

from ci_lib.emulator.gaps import not_emulated


class Tests(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        not_emulated("in_class")

    def test_first(self):
        """skipped: not emulated: in_class"""

    def test_second(self):
        """skipped: not emulated: in_class"""


if __name__ == "__main__":
    unittest.main(failfast=True)
