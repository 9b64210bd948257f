"""Ranks compare notes through the store. A collective could not tell them that they are out of step."""

from __future__ import annotations

import collections
import json
import math
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ci_lib.linux import clock

_ENDED, _SILENT = "left the test without making this call", "has not made this call yet"
_STRAGGLER_SECONDS = 5.0  # once the call is bound to fail, how long to wait to complete the picture
_REMARK_SECONDS = 2.0
_LONGEST_PAUSE = 0.01


def name_ranks(ranks: Iterable[int]) -> str:
    return ", ".join(f"rank {rank}" for rank in ranks)


def by_value(values: Mapping[int, str]) -> dict[str, list[int]]:
    """Return the ranks that have each value, the rarest value first."""
    holders = collections.defaultdict(list)
    for rank in sorted(values):
        holders[values[rank]].append(rank)
    return dict(sorted(holders.items(), key=lambda entry: len(entry[1])))


class RankExchange:
    """Each two ranks count their notes to each other, so that some ranks can confer without the rest."""

    def __init__(self, store: Any, rank: int, size: int, has_ended: Callable[[int], bool]) -> None:
        self.rank, self.size = rank, size
        self._store, self._has_ended = store, has_ended
        self._counts: dict[int, int] = {}

    def exchange(self, call: str, value: Any = None, among: Iterable[int] | None = None) -> dict[int, Any]:
        """Return each rank's JSON value, by rank. Fail unless all of them have come here with the same `call`."""
        __tracebackhide__ = True
        ranks = sorted(range(self.size) if among is None else among)
        peers = [rank for rank in ranks if rank != self.rank]
        note = [f"called {call}", value]
        for peer in peers:
            self._store.set(f"note/{self.rank}/{peer}/{self._counts.get(peer, 0) + 1}", json.dumps(note))
            self._counts[peer] = self._store.add(f"sent/{self.rank}/{peer}", 1)
        notes = self._collect(note, peers)
        calls = by_value({rank: notes[rank][0] if rank in notes else _SILENT for rank in ranks})
        if len(calls) > 1:
            account = "; ".join(f"{name_ranks(who)} {did}" for did, who in calls.items())
            raise AssertionError(
                f"The ranks are out of step: {account}.\n"
                "Every rank must make the same calls in the same order, and ask for each new group "
                "even if it is not a member."
            )
        return {rank: notes[rank][1] for rank in ranks}

    def _collect(self, mine: list[Any], peers: list[int]) -> dict[int, list[Any]]:
        notes, pause = {self.rank: mine}, 0.0001
        remark_at, give_up_at = clock.monotonic() + _REMARK_SECONDS, math.inf
        while True:
            notes.update({peer: note for peer in peers if (note := self._read(peer))})
            peers, now = [peer for peer in peers if peer not in notes], clock.monotonic()
            if not peers or now > give_up_at:
                return notes
            if any(note[0] != mine[0] for note in notes.values()):
                give_up_at = min(give_up_at, now + _STRAGGLER_SECONDS)
            if now > remark_at:  # a slow peer looks like a stuck one; if the test times out, this says why
                print(f"rank {self.rank} {mine[0]} and waits for {name_ranks(peers)}", file=sys.stderr)
                remark_at = math.inf
            clock.sleep(pause := min(pause * 2, _LONGEST_PAUSE))

    def _read(self, peer: int) -> Any:
        """Adding 0 is the one way to look at a key without waiting that every torch has."""
        has_ended = self._has_ended(peer)  # first: it may write its note and end between two looks
        if self._store.add(f"sent/{peer}/{self.rank}", 0) >= self._counts[peer]:
            return json.loads(self._store.get(f"note/{peer}/{self.rank}/{self._counts[peer]}"))
        return [_ENDED, None] if has_ended else None
