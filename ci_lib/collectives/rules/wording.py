"""A finding as a headline, and as a table of the ranks' last calls."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence

from ci_lib.collectives.records import BATCH_TAG, NOBODY, Call
from ci_lib.collectives.rules.comparison import POINT_TO_POINT, OddOneOut, UnpairedSplit, peer_of
from ci_lib.collectives.rules.findings import Finding
from ci_lib.collectives.rules.matching import Channel, Issued
from ci_lib.model.results.records import FailureKind
from ci_lib.model.text import counted

_USUAL_COLUMNS, _MOST_CLAUSES, _MOST_LISTED = 3, 4, 8


def headline(finding: Finding, did: str = "finished") -> str:
    """`did` is how the ranks ended that others were left waiting for."""
    calls, culprits = finding.calls, ranks(finding.culprits)
    if isinstance(finding.difference, OddOneOut):
        text = _odd_one_out(finding, finding.difference)
    elif isinstance(split := finding.difference, UnpairedSplit):
        text = (
            f"the sizes in {_where(calls[split.taker])} do not pair up: rank {split.giver} sends "
            f"{counted(split.given, 'element')} to rank {split.taker}, which expects {split.taken}"
        )
    elif finding.kind is FailureKind.DEADLOCK:
        waits = {
            rank: f"in {_where(issued)} for {ranks(finding.awaited[rank])}" for rank, issued in calls.items()
        }
        text = f"deadlock: {_clauses(waits, 'waits', 'wait')}"
    elif finding.kind is FailureKind.LEFT_PEERS:
        text = f"{culprits} {did} and left {ranks(calls)} waiting in {_where(_first(finding))}"
    elif finding.kind is FailureKind.NEVER_ANSWERED:
        text = f"{culprits} {did} and never answered {_where(_first(finding))} of {ranks(calls)}"
    else:
        text = f"{ranks(calls)} {'waits' if len(calls) == 1 else 'wait'} for it in {_where(_first(finding))}"
    handling = next((issued for issued in calls.values() if issued.call.handling), None)
    return f"{text}; rank {handling.rank} was handling {handling.call.handling}" if handling else text


def suspicion(finding: Finding, why: str) -> str:
    text = headline(finding).removeprefix("deadlock: ")
    return f"suspected: {text}. The test goes on, because {why}."


def table(finding: Finding) -> str:
    """Return a column of calls for each rank that shows something new. The last row is the one in question."""
    columns: dict[tuple[str, ...], list[int]] = {}
    for rank in dict.fromkeys((*finding.culprits, *finding.calls)):
        columns.setdefault(_column(finding, rank), []).append(rank)
    by_last_call = {cells[-1]: cells for cells in reversed(columns)}
    chosen = [cells for cells in columns if by_last_call[cells[-1]] == cells][:_MOST_CLAUSES]
    chosen += [cells for cells in columns if cells not in chosen][: max(0, _USUAL_COLUMNS - len(chosen))]
    shown = sorted(((cells, columns[cells]) for cells in chosen), key=lambda column: min(column[1]))
    height = max(len(cells) for cells, _ in shown)
    texts = [(ranks(sorted(owners)), *[""] * (height - len(cells)), *cells) for cells, owners in shown]
    widths = [max(map(len, column)) for column in texts]
    rows = [" | ".join(map(str.ljust, row, widths)).rstrip() for row in zip(*texts)]
    return "\n".join(["The last calls:", *(f"  {row}" for row in rows[:-1]), f"> {rows[-1]}"])


def ranks(numbers: Iterable[int]) -> str:
    names = [str(number) for number in numbers]
    if len(names) > _MOST_LISTED:
        names[_MOST_LISTED - 1 :] = [f"{len(names) - _MOST_LISTED + 1} more"]
    return f"ranks {', '.join(names[:-1])} and {names[-1]}" if len(names) > 1 else f"rank {''.join(names)}"


def _first(finding: Finding) -> Issued:
    return next(iter(finding.calls.values()))


def _odd_one_out(finding: Finding, difference: OddOneOut) -> str:
    calls, odd = finding.calls, finding.culprits
    order = sorted(difference.values, key=lambda rank: (rank not in odd, rank))
    who = f"{ranks(odd)} {'differs' if len(odd) == 1 else 'differ'}" if odd else "the ranks differ"
    if difference.aspect == "kind":
        return f"{who} in the collective: {_clauses({rank: _where(calls[rank]) for rank in order}, 'calls', 'call')}"
    values = _clauses({rank: difference.values[rank] for rank in order}, "has", "have")
    return f"{who} in the {difference.aspect} of {_where(calls[order[0]])}: {values}"


def _clauses(texts: Mapping[int, str], singular: str, plural: str) -> str:
    alike: dict[str, list[int]] = {}
    for rank, text in texts.items():
        alike.setdefault(text, []).append(rank)
    clauses = [f"{ranks(who)} {singular if len(who) == 1 else plural} {text}" for text, who in alike.items()]
    return "; ".join(_first_few(clauses, _MOST_CLAUSES))


def _where(issued: Issued) -> str:
    place = _place(issued.call, len(issued.call.callers))
    kind = f"a batched {issued.call.kind}" if issued.call.tag == BATCH_TAG else issued.call.kind
    return f"{kind}{_group(issued.channel)}" + (f" ({place})" if place else "")


def _place(call: Call, callers: int) -> str:
    return ", from ".join((f"{call.file}:{call.line}", *call.callers[:callers])) if call.file else ""


def _group(channel: Channel) -> str:
    is_named = channel.backend and channel.name != "0"  # torch names the default one "0"
    return f" on group {channel.name[:8]}" if is_named else ""


def _column(finding: Finding, rank: int) -> tuple[str, ...]:
    if issued := finding.calls.get(rank):
        last = _cell(issued.call, issued.channel, len(issued.call.callers))
        return (*itertools.starmap(_cell, issued.earlier[-4:]), last)
    earlier = list(finding.view.world.ranks[rank].recent)[-4:]
    return (*itertools.starmap(_cell, earlier), "(no further call)")


def _cell(call: Call, channel: Channel, callers: int = 1) -> str:
    peer = peer_of(call, channel.members)
    words = [call.kind]
    if call.kind == "new_group":
        words.append(_counts(channel.members))
    elif call.dtype:
        is_alike = call.gives == call.takes or not (call.gives and call.takes)
        sizes = _counts(call.gives or call.takes) + ("" if is_alike else f" -> {_counts(call.takes)}")
        words += [call.dtype + sizes, call.op]
    if call.kind in POINT_TO_POINT:
        words.append(f"{'to' if call.kind == 'send' else 'from'} {'any' if peer == NOBODY else peer}")
        words.append("in a batch" if call.tag == BATCH_TAG else f"tag {call.tag}" if call.tag else "")
    elif peer != NOBODY:
        words.append(f"root {peer}")
    return f"{' '.join(filter(None, words))}{_group(channel)}  {_place(call, callers)}".rstrip()


def _counts(counts: Sequence[int]) -> str:
    return f"[{', '.join(_first_few(list(map(str, counts)), _MOST_LISTED))}]"


def _first_few(texts: list[str], most: int) -> list[str]:
    return texts if len(texts) <= most else [*texts[:most], "..."]
