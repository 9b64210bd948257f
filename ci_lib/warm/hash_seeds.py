"""A test's Python children get different hash seeds, as new interpreters do, and the same ones in a rerun.

Every watched process imports this, so it stays tiny.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import contextlib
import os
import posix
import sys
from collections.abc import Mapping

VARIABLE = "PYTHONHASHSEED"
# It is set for one interpreter, whose seed has been chosen for it. Any other has only inherited its seed.
CHOSEN = "CI_LIB_SEED_IS_CHOSEN"
_DIGITS = 12  # leading zeros tell a seed of ours from one that the user has fixed
_RANKS = ("RANK", "LOCAL_RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID")

_children = 0  # of the present test


def as_text(seed: int) -> str:
    return f"{seed % 2**32:0{_DIGITS}d}"


def is_ours(text: str) -> bool:
    return len(text) == _DIGITS and text.isdecimal()


def begin_test() -> None:
    global _children
    _children = 0


def for_child(env: Mapping[str, str], is_torchrun: bool = False) -> dict[str, str]:
    """Children take turns at two seeds, since each costs a warm parent. The first differs from this process.

    torchrun runs none of the tests' code, so its turns begin with this process's seed, and its first rank differs.
    """
    global _children
    inherited = env.get(VARIABLE, "")
    if not is_ours(inherited):
        return {}
    if CHOSEN in env:  # by `kit.launch`, whose ranks share a seed as marked ranks do
        return {CHOSEN: "1"}
    _children += 1
    is_other = (_children + is_torchrun) % 2
    return {VARIABLE: as_text(int(inherited) ^ 0x9E3779B9) if is_other else inherited, CHOSEN: "1"}


def restart_if_inherited(gang: str) -> None:
    """A shell or a launcher gives all its children one seed, so each restarts with a seed of its own."""
    if os.environ.pop(CHOSEN, None) or not is_ours(os.environ.get(VARIABLE, "")):
        return
    import zlib

    key = zlib.crc32(
        repr([os.environ.get(name) for name in (VARIABLE, "PYTEST_CURRENT_TEST", *_RANKS)]).encode()
    )
    with contextlib.suppress(OSError, ValueError):
        _signal.signal(_signal.SIGUSR1, _signal.getsignal(_signal.SIGUSR1))  # it raises in a subinterpreter
        if not os.path.samefile("/proc/self/exe", sys.executable):  # another program has embedded Python
            return
        with open(f"{gang}/hash-seed.{key}", "ab", buffering=0) as counter:
            counter.write(b".")
            seed = zlib.crc32(str(counter.tell()).encode(), key)
        with open("/proc/self/cmdline", "rb") as file:
            words = file.read().split(b"\0")[:-1]
        posix.execve(sys.executable, words, {**os.environ, VARIABLE: as_text(seed), CHOSEN: "1"})
