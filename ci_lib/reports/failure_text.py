"""A failure in words: the same on the console, in JUnit and on the page."""

from __future__ import annotations

import os
import re
import shlex

from ci_lib.model.results.job_record import JobRecord
from ci_lib.model.results.records import Fate, RankResult, Verdict

_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")
_OUR_SUFFIX = re.compile(r" \((exit|session|copy \d+)\)$")


def printable(text: str) -> str:
    """Safe for a terminal and for XML. Colours go; other control characters are spelled out."""
    text = _COLOUR.sub("", text.replace("\r\n", "\n").replace("\r", "\n"))
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def account(verdict: Verdict, job: JobRecord) -> str:
    """The cause and its traceback, then every process's fate, then the others' tracebacks and stacks."""
    parts = [verdict.message, verdict.ranks[0].detail if verdict.ranks else "", "\n".join(verdict.hints)]
    if len(verdict.ranks) > 1:
        in_order = sorted(verdict.ranks, key=lambda result: (bool(result.child), result.rank or 0))
        parts.append("\n".join(f"{result.who}: {fate(result)}" for result in in_order))
    shown = {verdict.ranks[0].detail: verdict.ranks[0].who} if verdict.ranks else {}
    for result in verdict.ranks[1:]:
        # The place in its fate says all that the traceback of a mere victim would.
        if result.detail and result.fate is not Fate.LOST_PEER:
            twin = shown.setdefault(result.detail, result.who)
            text = result.detail if twin == result.who else f"(the same as {twin})"
            parts.append(f"--- {result.who} ---\n{text}")
    if command := rerun_command(verdict.test, job):
        parts.append(f"To reproduce: {command}")
    return "\n\n".join(part.strip("\n") for part in parts if part)


def fate(result: RankResult) -> str:
    if result.fate in (Fate.DIED, Fate.TIMED_OUT, Fate.STOPPED):
        return result.message
    return f"{result.fate.value}: {result.message}" if result.message else result.fate.value


def outputs(verdict: Verdict, folder: str = "") -> str:
    """What each process printed. `folder` is the job's, which the names of the logs start from."""
    return "\n".join(
        f"--- output of {result.who} ({os.path.join(folder, result.log)}) ---\n{result.output.rstrip()}"
        for result in verdict.ranks
        if result.output
    )


def selector(test: str) -> str:
    """What runs this case again. Empty for a case that stands for the job, or for a step of it."""
    return "" if test.startswith("(") else _OUR_SUFFIX.sub("", test)


def rerun_command(test: str, job: JobRecord) -> str:
    if not (test := selector(test)):
        return ""
    words = {"{test}": test, "{path}": os.path.join(job.base, test)}
    return shlex.join(words.get(word, word) for word in job.header.rerun)
