"""Versions and ranges of python, torch, torch_npu, CANN and CANN's modules.

CANN does not follow PEP 440: 8.0.RC3 is a full release that came before 8.0.0. So there are two
grammars, and each yields a key that sorts in release order. A version with one or two fields names a
whole line of releases. Its key is the prefix that their keys share, and is compared as a prefix.
"""

from __future__ import annotations

import operator
import re
import sys
from functools import cache
from typing import Callable

from ci_lib.model.errors import UsageError

Key = tuple[int, ...]

COMPONENTS = ("python", "torch", "torch_npu", "cann")

_CANN = re.compile(
    r"""(?P<major>\d+) (?: \.(?P<minor>\d+)
        (?: \.(?P<series>t|rc|)(?P<number>\d+) (?:\.(?P<fix>\d+))?
            (?: [.-](?P<stage>alpha|beta|rc) (?:[.-]?(?P<preview>\d+))? )? )? )?""",
    re.VERBOSE | re.ASCII,
)
_CANN_SERIES = ("t", "rc", "")  # 8.2.T3, then 8.2.RC1, then 8.2.0
_CANN_STAGES = ("alpha", "beta", "rc", None)

_PEP_440 = re.compile(
    r"""(?P<release>\d+(?:\.\d+){0,3})
        (?: [.-]?(?P<stage>a|b|rc)\.?(?P<preview>\d+) )?
        (?: [.-]?post(?P<post>\d+) )?
        (?: [.-]?dev(?P<dev>\d+) )?
        (?: \+[\w.-]+ )?""",
    re.VERBOSE | re.ASCII,
)
_PEP_440_STAGES = ("a", "b", "rc", None)

_CLAUSE = re.compile(r"(?P<operator>[<>=!~^]*)\s*(?P<version>.*?)(?P<wildcard>\.\*)?", re.DOTALL)
_OPERATORS: dict[str, Callable[[Key, Key], bool]] = {
    "": operator.eq,
    "==": operator.eq,
    "!=": operator.ne,
    ">=": operator.ge,
    "<=": operator.le,
    ">": operator.gt,
    "<": operator.lt,
}


def is_cann(component: str) -> bool:
    return component.partition(".")[0] == "cann"


def cann_module(name: str) -> str:
    """Name the component for one of CANN's modules, which Huawei writes in either case and with - or _."""
    return "cann." + name.lower().replace("-", "_")


def spell(component: str, text: str) -> str:
    """Return `text` in its maker's spelling, with no digit added or dropped. A malformed one raises UsageError."""
    sort_key(component, text)
    lower = text.strip().lower()
    if is_cann(component):
        return re.sub(r"^\d+\.\d+\.(rc|t)", lambda start: start[0].upper(), lower)
    return lower


@cache
def sort_key(component: str, text: str) -> Key:
    """Return a key for the order of release, with a line ahead of its releases.

    A malformed text raises UsageError.
    """
    lower = text.strip().lower()
    if component == "torch":
        lower = re.sub(r"\.post\d+$", "", lower)  # a packager's build number: conda has 2.3.1.post100
    key = _cann_key(lower) if is_cann(component) else _pep_440_key(lower)
    if not key:
        examples = "8.3.RC1, 8.5.0 or 9.0.0-beta.1" if is_cann(component) else "3.11, 2.7.1 or 2.7.1.post2"
        raise UsageError(f"{text!r} is not a {component} version. Write it like {examples}.")
    return key


def is_version(component: str, text: str) -> bool:
    try:
        sort_key(component, text)
    except UsageError:
        return False
    return True


def agrees(component: str, claimed: str, found: str) -> bool:
    """Say whether `found` is the release that `claimed` names, or belongs to the line that it names."""
    claim = sort_key(component, claimed)
    return is_version(component, found) and sort_key(component, found)[: len(claim)] == claim


def check_range(component: str, wanted: str) -> None:
    """Raise UsageError if `wanted` is not a range such as ">=8.3.RC1,<9"."""
    _clauses(component, wanted)


def satisfies(component: str, found: str, wanted: str) -> bool:
    """Say whether `found` is in the range. If it is a line, a bound inside that line does not exclude it."""
    clauses = _clauses(component, wanted)
    if not is_version(component, found):
        return False
    key = sort_key(component, found)
    return all(
        (len(key) < len(bound) and bound[: len(key)] == key) or compare(key[: len(bound)], bound)
        for compare, bound in clauses
    )


@cache
def _clauses(component: str, wanted: str) -> tuple[tuple[Callable[[Key, Key], bool], Key], ...]:
    clauses = []
    for text in wanted.split(","):
        clause = _CLAUSE.fullmatch(text.strip())
        if not clause or clause["operator"] not in _OPERATORS or not is_version(component, clause["version"]):
            example = ">=8.3.RC1,<9" if is_cann(component) else ">=2.3.1,<3"
            raise UsageError(
                f"{wanted!r} is not a range of {component} versions: cannot read {text.strip()!r}. "
                f"Write versions after >=, >, <=, <, == or !=, with commas between, like {example!r}."
            )
        bound = sort_key(component, clause["version"])
        if clause["wildcard"]:
            bound = bound[: 4 if is_cann(component) else 3]  # up to the end of the third field
        clauses.append((_OPERATORS[clause["operator"]], bound))
    return tuple(clauses)


def _cann_key(text: str) -> Key:
    found = _CANN.fullmatch(text)
    if not found:
        return ()
    line = tuple(int(field) for field in found.group("major", "minor") if field)
    if not found["number"]:
        return line
    return (
        *line,
        _CANN_SERIES.index(found["series"]),
        int(found["number"]),
        int(found["fix"] or 0),
        _CANN_STAGES.index(found["stage"]),
        int(found["preview"] or 0),
    )


def _pep_440_key(text: str) -> Key:
    found = _PEP_440.fullmatch(text)
    if not found:
        return ()
    release = tuple(map(int, found["release"].split(".")))
    stage, post, dev = found.group("stage", "post", "dev")
    if len(release) < 3 and not (stage or post or dev):
        return release
    return (
        *(*release, 0, 0, 0)[:4],
        -1 if dev and not (stage or post) else _PEP_440_STAGES.index(stage),  # 2.7.1.dev1, then 2.7.1a0
        int(found["preview"] or 0),
        int(post) if post else -1,
        int(dev) if dev else sys.maxsize,
    )
