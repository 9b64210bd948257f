"""Generated programs, run in any order by a small model of a backend that knows nothing of the matcher."""

from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from ci_lib.collectives.records import NOBODY, Call, Group, Returned, Sample, Wait
from ci_lib.collectives.rules import findings, wording
from ci_lib.collectives.rules.matching import World
from ci_lib.collectives.rules.stalls import Process, View

FOR_EVER, MUCH_LATER = float("inf"), 1000.0
CALL = Call(
    0.0, 0, 0, 0, "", "float32", (), (), "", NOBODY, 0, NOBODY, 0, False, False, FOR_EVER, "/a.py", 0, ""
)
ROOTED = ("broadcast", "reduce")
KINDS = ("all_reduce", "all_gather", "all_to_all", "barrier", "send", *ROOTED)


@st.composite
def programs(draw, any_source):
    """One order of operations for the whole world, so that no rank can wait for ever."""
    size, is_on_device = draw(st.integers(2, 4)), draw(st.booleans())
    subsets = st.lists(st.integers(0, size - 1), min_size=2, unique=True).map(tuple)
    groups = [tuple(range(size)), *draw(st.lists(subsets, max_size=2))]
    calls = {rank: [] for rank in range(size)}
    for line in range(1, draw(st.integers(1, 8)) + 1):
        group, kind = draw(st.integers(0, len(groups) - 1)), draw(st.sampled_from(KINDS))
        members, count = groups[group], (10 * line,)  # so that no two operations look alike
        first, second = draw(st.permutations(range(len(members))))[:2]
        base = CALL._replace(number=line, group=group, kind=kind, gives=count, takes=count, line=line)
        each = dict.fromkeys(range(len(members)), base)
        if kind == "send":
            is_any = any_source and not is_on_device and draw(st.booleans())
            base = base._replace(tag=line if is_any else -2 if is_on_device else draw(st.integers(-3, -2)))
            each = {
                first: base._replace(peer=second),
                second: base._replace(kind="recv", peer=NOBODY if is_any else first),
            }
        elif kind == "all_to_all":
            for me in each:
                gives, takes = zip(
                    *((10 * line + 2 * me + other, 10 * line + 2 * other + me) for other in each)
                )
                each[me] = base._replace(gives=gives, takes=takes)
        elif kind == "barrier":
            each = dict.fromkeys(each, base._replace(dtype=f"none{line}", gives=(), takes=()))
        else:
            op, root = "sum" if "reduce" in kind else "", first if kind in ROOTED else NOBODY
            each = dict.fromkeys(each, base._replace(op=op, peer=root))
        for me, call in each.items():
            thread, stream = draw(st.integers(0, 1)), draw(st.integers(0, 1)) if is_on_device else NOBODY
            calls[members[me]].append(
                call._replace(is_sync=draw(st.booleans()), thread=thread, stream=stream)
            )
    return groups, calls, is_on_device


def meeting(groups, rank, call):
    """Where the call meets its answers, and who makes them."""
    members = groups[call.group]
    if call.kind not in ("send", "recv"):
        return call.group, members
    if call.tag > 0:  # its receive takes any source, and is the only one with that tag
        return (call.group, call.tag), ("send", "recv")
    pair = (rank, members[call.peer])[:: 1 if call.kind == "send" else -1]
    return (call.group, pair, call.tag), ("send", "recv")


def run(groups, calls, is_on_device, random):
    """Yield a view after every step, as if all ranks then stood still. Each ends by waiting for all its calls."""
    world, made = World(len(calls)), Counter()
    todo, needs = {rank: list(some) for rank, some in calls.items()}, {rank: [] for rank in calls}
    inside, finished = {}, set()
    for rank in calls:
        for number, members in enumerate(groups):
            world.record(rank, Group(0.0, number, str(number), "hccl", members, is_on_device))

    def is_met(wanted):
        return all(made[place, role] >= turn for place, roles, turn in wanted for role in roles)

    while able := [rank for rank in calls if rank not in finished and is_met(inside.get(rank, ()))]:
        rank = random.choice(able)
        if inside.pop(rank, None) is not None:
            world.record(rank, Returned(0.0, 0))
        elif todo[rank]:
            call = todo[rank].pop(0)
            place, roles = meeting(groups, rank, call)
            role = call.kind if call.kind in roles else rank
            made[place, role] += 1
            needs[rank].append((place, roles, made[place, role]))
            world.record(rank, call)
            world.record(rank, Returned(0.0, call.thread))
            if call.is_sync and not is_on_device:
                world.record(rank, Wait(0.0, 0, (call.number,)))
                inside[rank] = needs[rank][-1:]
        elif needs[rank]:
            world.record(rank, Wait(0.0, 0, tuple(call.number for call in calls[rank])))
            inside[rank], needs[rank] = needs[rank], []
        else:
            finished.add(rank)
        for rank in calls:
            world.record(rank, Sample(MUCH_LATER, (), (0,)))
        yield View(
            world,
            {rank: Process(rank, 0.0 if rank in finished else None, rank in finished) for rank in calls},
        )


def alarm(view):
    if all(process.has_left for process in view.processes.values()):
        return findings.of_a_pass(view, MUCH_LATER)
    return next(
        (finding for finding, why_not in findings.while_running(view, MUCH_LATER, FOR_EVER) if not why_not),
        None,
    )


@given(programs(any_source=True), st.randoms(use_true_random=True))
def test_a_legal_program_draws_no_alarm_at_any_moment(program, random):
    for view in run(*program, random):
        assert alarm(view) is None
    assert all(process.has_left for process in view.processes.values())
    assert not list(view.world.open_calls())


def changes(call, size):
    yield []
    yield [call._replace(dtype="int32")]
    if call.kind not in ("send", "recv"):
        yield [call._replace(kind="scatter")]
    if call.gives:
        gives = tuple(count + 1 for count in call.gives)
        yield [call._replace(gives=gives, takes=call.takes if call.kind == "all_to_all" else gives)]
    if call.op:
        yield [call._replace(op="max")]
    if call.kind in ROOTED:
        yield [call._replace(peer=(call.peer + 1) % size)]


@given(programs(any_source=False), st.randoms(use_true_random=True))
def test_one_change_is_found_and_placed(program, random):
    groups, calls, _ = program
    rank = random.choice([rank for rank, some in calls.items() if some])
    index = random.randrange(len(calls[rank]))
    call = calls[rank][index]
    calls[rank][index : index + 1] = random.choice(list(changes(call, len(groups[call.group]))))
    finding = alarm(list(run(*program, random))[-1])
    assert f"a.py:{call.line}" in wording.table(finding)
    assert rank in (*finding.calls, *finding.culprits)
    assert "a.py:" in wording.headline(finding)
