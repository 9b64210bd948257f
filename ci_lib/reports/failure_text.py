"""A failure in words: the same on the console, in JUnit and on the page."""

from __future__ import annotations

import itertools
import os
import re
import shlex
from collections.abc import Sequence

from ci_lib.model.job_record import JobRecord
from ci_lib.model.results.records import Fate, RankResult, Verdict

_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")
_PLACE = re.compile(
    r'File "[^"\n]*", line \d+|^\S+\.py:\d+:', re.MULTILINE
)  # as Python writes it, and as pytest does
# pytest marks each line of one that is part of an exception's message.
_TRACEBACK = re.compile(r"^((?:E +)?)Traceback \(most recent call last\):\n(?:\1 .*\n)+\1\S.*", re.MULTILINE)
_THEN = "; then "  # in a message, between the cause and what followed from it
_OUR_SUFFIX = re.compile(r" \((exit|session|copy \d+)\)$")


def printable(text: str) -> str:
    """Make a text safe for a terminal and for XML. Colours go, and other control characters are spelled out."""
    text = _COLOUR.sub("", text.replace("\r\n", "\n").replace("\r", "\n"))
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def headline(verdict: Verdict) -> str:
    """Return the verdict's message, with the user's line after the exception that it begins with."""
    cause = _named_first(verdict)
    return _with_place(verdict.message, cause.place if cause else "")


def _named_first(verdict: Verdict) -> RankResult | None:
    """Return the result whose own words the message begins with. A fault between ranks has none."""
    said = verdict.message.partition(_THEN)[0]
    own = [(result, result.message.partition(_THEN)[0]) for result in verdict.ranks if result.message]
    named = (result for result, words in own if said.endswith(f"{result.who}: {words}"))
    alone = (
        result for result, words in own if result.rank is None and not result.child and said.endswith(words)
    )
    return next(itertools.chain(named, alone), None)


def _with_place(message: str, place: str) -> str:
    cause, then, rest = message.partition(_THEN)
    return f"{cause.rstrip(': ')} ({place}){then}{rest}" if place else message


def account(verdict: Verdict, job: JobRecord) -> str:
    """Give the cause and its traceback, then every process's fate, then the others' tracebacks and stacks."""
    cause = _named_first(verdict)
    ranks = sorted(verdict.ranks, key=lambda result: result is not cause)
    parts = [headline(verdict), verdict.calls, ranks[0].detail if ranks else "", "\n".join(verdict.hints)]
    if len(verdict.ranks) > 1:
        in_order = sorted(verdict.ranks, key=lambda result: (bool(result.child), result.rank or 0))
        parts.append("\n".join(f"{result.who}: {fate(result)}{_on(result)}" for result in in_order))
    shown = {_identity(result): result.who for result in ranks[:1]}
    for result in ranks[1:]:
        # The place in its fate says all that the traceback of a mere victim would.
        if result.detail and result.fate is not Fate.LOST_PEER and not _is_quoted(result, ranks[0].detail):
            twin = shown.setdefault(_identity(result), result.who)
            own = result.detail if result.child else _without_shown_tracebacks(result.detail, ranks[:1])
            text = own if twin == result.who else f"(the same as {twin})"
            parts.append(f"--- {result.who} ---\n{text}")
    if verdict.host:
        parts.append(f"It failed on {where(verdict.chips, verdict.host, job.header.commit)}.")
    elif verdict.chips and not job.header.emulated:  # or their numbers would be taken for the host's
        parts.append(f"It ran on {where(verdict.chips, job.header.host, job.header.commit)}.")
    if command := rerun_command(verdict, job):
        parts.append(f"To reproduce: {command}")
    return "\n\n".join(part.strip("\n") for part in parts if part)


def where(chips: Sequence[int], host: str, commit: str) -> str:
    devices = f"chip{'s' if len(chips) > 1 else ''} {', '.join(map(str, chips))}" if chips else ""
    place = " of ".join(filter(None, (devices, host)))
    return f"{place}, at commit {commit[:12]}" if commit else place


def _on(result: RankResult) -> str:
    return f" [{result.node}]" if result.node else ""


def _identity(result: RankResult) -> tuple[str, ...]:
    """Two ranks' tracebacks are one if they raised the same at the same lines, whatever their arguments were."""
    return (result.raised, *_PLACE.findall(result.detail))


def _is_quoted(result: RankResult, text: str) -> bool:
    """Say whether the text holds this child's traceback, as `mp.spawn`'s exception and the child's output do."""
    places = _PLACE.findall(result.detail)
    return bool(result.child and places) and places[-1] in text and result.message in text


def _without_shown_tracebacks(text: str, results: Sequence[RankResult]) -> str:
    shown = [result for result in results if result.fate is not Fate.LOST_PEER]

    def shortened(found: re.Match[str]) -> str:
        is_shown = any(_is_quoted(result, found[0]) for result in shown)
        return f"{found[1]}(the traceback above)" if is_shown else found[0]

    return _TRACEBACK.sub(shortened, text)


def fate(result: RankResult) -> str:
    message = _with_place(result.message, result.place)
    if result.fate in (Fate.DIED, Fate.TIMED_OUT, Fate.STOPPED):
        return message
    return f"{result.fate.value}: {message}" if message else result.fate.value


def outputs(verdict: Verdict, folder: str = "") -> str:
    """Give what each process printed. `folder` is the job's, which the names of the logs start from."""
    return "\n".join(
        f"--- output of {result.who} ({os.path.join(folder, result.log)}) ---\n"
        + _without_shown_tracebacks(result.output, verdict.ranks).rstrip()
        for result in verdict.ranks
        if result.output
    )


def selector(test: str) -> str:
    """Return the name that runs this case again. A case that stands for the job, or for a step of it, has none."""
    return "" if test.startswith("(") else _OUR_SUFFIX.sub("", test)


def rerun_command(verdict: Verdict, job: JobRecord) -> str:
    test, earlier = selector(verdict.test), verdict.earlier_tests
    words: list[str] = []
    if not test:
        return ""
    tests = earlier if test.partition("::")[0] in earlier else (*map(selector, earlier), test)
    for word in job.header.rerun:
        if word == "{test}":  # its flag is repeated with it
            flag = words.pop()
            words += (word for name in tests for word in (flag, name))
        else:
            words += (os.path.join(job.base, name) for name in tests) if word == "{path}" else [word]
    return shlex.join(words)


def bisect_arguments(verdict: Verdict, job: JobRecord) -> str:
    test, rerun = selector(verdict.test), list(job.header.rerun)
    if "--nnodes" in rerun:  # a search cannot start those nodes
        return ""
    if test and "{test}" in rerun:
        at = rerun.index("{test}")
        return shlex.join([test, "--suite", *rerun[2 : at - 1], *rerun[at + 1 :]])
    return shlex.join([os.path.join(job.base, test), *rerun[3:]]) if test and "{path}" in rerun else ""
