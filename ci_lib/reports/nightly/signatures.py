"""Two failures have the same cause if they have the same signature."""

from __future__ import annotations

import re

_TEMPORARY = re.compile(r"/tmp/[^\s'\"]+")
# Addresses, ranks, ports, sizes and times differ from one failure to the next. An error code, or a line, does not.
_NUMBER = re.compile(
    r"(code\W{0,3}(?:is )?-?\d+|\.py:\d+)|\b(?:0x[0-9a-f]+|\d+(?:\.\d+)?(?:e[-+]?\d+)?)", re.IGNORECASE
)
# Stored signatures have a place as its file's bare name, with no callers.
_PLACE = re.compile(r"\((?:[^(),:]*/)?([^(),:/]+\.py(?::\d+)?)(?:, from [^()]+)?\)")
_ASSERTION = re.compile(r"(ci_lib\.kit\.RankFailed: rank #: )?(assert|AssertionError|Failed)\b")


def signature(test: str, cause: str) -> str:
    text = _NUMBER.sub(lambda found: found[1] or "#", _TEMPORARY.sub("#", _PLACE.sub(r"(\1)", cause)))
    # Unrelated assertions fail in the same words, so they are one cause only within one function.
    return f"{test.partition('[')[0]} {text}" if _ASSERTION.match(text) else text
