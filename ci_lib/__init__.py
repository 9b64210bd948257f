"""Multi-rank PyTorch tests across devices, CANN and torch versions.

PYTEST_DONT_REWRITE: test processes import this package before pytest starts.
"""

__version__ = "0.2.0"
