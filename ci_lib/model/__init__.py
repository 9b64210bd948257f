"""Frozen records and pure rules. Standard library only, Python 3.9 and later."""
