"""Exit codes, and the expected errors that carry them."""

from __future__ import annotations

import difflib
import errno
from collections.abc import Iterable
from enum import IntEnum


class Exit(IntEnum):
    PASSED = 0
    FAILED = 1
    USAGE = 2
    INFRASTRUCTURE = 3
    NOTHING_RAN = 5


class CiLibError(Exception):
    """An expected error. Its text is the whole message for the user: cause and remedy."""

    exit_code: Exit


class UsageError(CiLibError):
    """The command line, the pipeline or the environment is wrong, so a retry cannot help."""

    exit_code = Exit.USAGE


class InfrastructureError(CiLibError):
    """The machine failed, not the tests, so a retry may help."""

    exit_code = Exit.INFRASTRUCTURE


def explain(error: OSError) -> str:
    """Put an error of ci-lib's own work into words."""
    remedies = {
        errno.EMFILE: "Raise the limit on open files, with `ulimit -n`.",
        errno.EAGAIN: "Raise the limit on processes, with `ulimit -u` or in the container.",
        errno.ENOSPC: "Make room there, or name other folders with TMPDIR and --results.",
    }
    return f"{error}. {remedies[error.errno]}" if error.errno in remedies else str(error)


def closest(word: str, known: Iterable[str]) -> str | None:
    """Return the known word of which `word` is probably a typo or the start. "cache" is not a typo of "grace"."""
    choices = {choice.lower().lstrip("-"): choice for choice in sorted(known)}
    word = word.lower().lstrip("-")
    longer = [choice for choice in choices if len(word) >= 3 and choice.startswith(word)]
    close = difflib.get_close_matches(word, choices, n=1, cutoff=0.7) or (longer if len(longer) == 1 else [])
    return choices[close[0]] if close else None


def suggest(word: str, known: Iterable[str]) -> str:
    """Return the sentence that follows a complaint about an unknown `word`."""
    choices = sorted(known)
    if close := closest(word, choices):
        return f"Did you mean {close!r}?"
    return f"Choose from: {', '.join(choices)}." if choices else "None is defined."


def worst_exit(codes: Iterable[int]) -> int:
    """Return the exit code of several jobs. A failed test outranks a fault that a retry might cure."""
    order = [Exit.NOTHING_RAN, Exit.PASSED, Exit.INFRASTRUCTURE, Exit.FAILED, Exit.USAGE]
    ranks = {int(code): rank for rank, code in enumerate(order)}
    return max(codes, key=lambda code: ranks.get(code, len(order)), default=Exit.NOTHING_RAN)
