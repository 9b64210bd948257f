"""Whether the calls that pair up with each other agree. Ranks here are those of the world."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Union

from ci_lib.collectives.records import NOBODY, Call

POINT_TO_POINT = ("send", "recv")


@dataclass(frozen=True)
class OddOneOut:
    aspect: str
    values: Mapping[int, str]  # by rank


@dataclass(frozen=True)
class UnpairedSplit:
    giver: int
    given: int
    taker: int
    taken: int


Difference = Union[OddOneOut, UnpairedSplit]


def compare(calls: Mapping[int, Call], members: Sequence[int]) -> Difference | None:
    """`calls` may lack some of the group's members. What is not known of a call agrees with anything."""
    first = next(iter(calls.values()))
    is_pair = first.kind in POINT_TO_POINT
    # Whether equal inputs fit the output is for the backend to say: torch_npu cuts them up anew.
    is_symmetric = is_even(first) or (first.kind == "reduce_scatter" and len(set(first.gives)) == 1)
    if is_symmetric and all(_arguments(call) == _arguments(first) for call in calls.values()):
        return None
    aspects: dict[str, Callable[[Call], object]] = {
        "kind": lambda call: is_pair or call.kind,
        "dtype": lambda call: call.dtype,
        "reduce op": lambda call: call.op,
        "root": lambda call: "" if is_pair or call.peer == NOBODY else peer_of(call, members),
    }
    if all(map(is_even, calls.values())):
        aspects["element count"] = lambda call: call.gives[0] if call.gives else ""
    for aspect, value_of in aspects.items():
        values = {rank: str(value_of(call)) for rank, call in sorted(calls.items()) if value_of(call) != ""}
        if len(set(values.values())) > 1:
            return OddOneOut(aspect, values)
    return _unpaired_split(calls, members)


def is_even(call: Call) -> bool:
    """Say whether it gives to each member, and takes from each, one and the same number of elements."""
    return bool(call.gives) == bool(call.takes) and len({*call.gives, *call.takes}) <= 1


def peer_of(call: Call, members: Sequence[int]) -> int:
    return members[call.peer] if 0 <= call.peer < len(members) else NOBODY


def _arguments(call: Call) -> tuple[object, ...]:
    return call.kind, call.dtype, call.gives, call.takes, call.op, call.peer


def _unpaired_split(calls: Mapping[int, Call], members: Sequence[int]) -> UnpairedSplit | None:
    def count(counts: Sequence[int], index: int) -> int | None:
        return counts[0] if len(counts) == 1 else counts[index] if len(counts) == len(members) else None

    present = [(index, rank) for index, rank in enumerate(members) if rank in calls]
    for giver_index, giver in present:
        for taker_index, taker in present:
            given, taken = count(calls[giver].gives, taker_index), count(calls[taker].takes, giver_index)
            if given is not None and taken is not None and given != taken:
                return UnpairedSplit(giver, given, taker, taken)
    return None
