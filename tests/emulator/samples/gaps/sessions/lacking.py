import contextlib

from ci_lib.emulator.gaps import not_emulated

__all__ = ["caught", "not_emulated"]


def caught(name):
    with contextlib.suppress(Exception):
        not_emulated(name)
