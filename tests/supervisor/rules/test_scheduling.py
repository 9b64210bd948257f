from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ci_lib.model.batches import Case, Estimates, Style, share_of
from ci_lib.model.options import AUTO
from ci_lib.model.suite import Shard
from ci_lib.ports.blocks import blocks_outside
from ci_lib.supervisor.rules import scheduling
from ci_lib.supervisor.rules.scheduling import Capacity, Demand, next_to_start, priority

ROOM = 8
demands = st.builds(Demand, st.integers(1, ROOM), st.integers(1, 20).map(float))


def simulate(queue):
    """When each demand starts, by its place in the queue."""
    waiting, running, starts, now = list(enumerate(queue)), [], {}, 0.0
    while waiting:
        left = [Demand(width, end - now) for end, width in running]
        index = next_to_start([demand for _, demand in waiting], left, ROOM)
        if index is None:
            now = min(running)[0]
            running = [(end, width) for end, width in running if end > now]
            continue
        place, demand = waiting.pop(index)
        starts[place] = now
        running.append((now + demand.seconds, demand.width))
        assert sum(width for _, width in running) <= ROOM
    return starts


@given(st.lists(demands, max_size=30))
def test_everything_starts_and_nothing_overfills(queue):
    assert len(simulate(queue)) == len(queue)


@given(demands, demands, st.lists(demands, max_size=20))
def test_those_behind_never_delay_the_first_in_line(first, second, rest):
    assert simulate([first, second, *rest])[1] == simulate([first, second])[1]


def test_gaps_are_filled():
    assert simulate([Demand(4, 10), Demand(8, 1), Demand(4, 11), Demand(4, 9)]) == {0: 0, 3: 0, 1: 10, 2: 11}


def test_longest_first():
    queue = [Demand(1, 2), Demand(2, 9), Demand(8, 1), Demand(1, 30)]
    assert [d.seconds for d in sorted(queue, key=lambda d: priority(d, ROOM))] == [1, 30, 9, 2]


@given(
    st.lists(st.integers(1, 3), max_size=20),
    st.integers(1, 6),
    st.dictionaries(st.sampled_from([f"{n}::0" for n in range(25)]), st.floats(0, 100)),
    st.randoms(),
)
def test_shards_share_out_every_test_once_whatever_order_they_collected_in(sizes, count, durations, dice):
    units = [[f"{n}::{part}" for part in range(size)] for n, size in enumerate(sizes)]
    estimates = Estimates(durations)
    shards = [share_of(Shard(i + 1, count), dice.sample(units, len(units)), estimates) for i in range(count)]
    assert sorted(test for shard in shards for test in shard) == sorted(
        test for unit in units for test in unit
    )
    assert all(any(set(unit) <= shard for shard in shards) for unit in units)
    loads = [estimates.of(shard) for shard in shards]
    assert max(loads) - min(loads) <= max(map(estimates.of, units), default=0) + 1e-6


@given(st.integers(20_000, 40_000), st.integers(41_000, 65_535))
def test_port_blocks_are_apart_and_outside_the_ephemeral_range(low, high):
    ports = [port for block in blocks_outside(range(low, high + 1)) for port in block.everything]
    assert len(ports) == len(set(ports)) > 0
    assert all(1024 < port < 65536 and not low <= port <= high for port in ports)


CPU, NPUS = Capacity(cores=4, jobs=AUTO), Capacity(cores=4, jobs=AUTO, installed=8, usable=6)
BY_DEFAULT = replace(CPU, jobs=None)


def entry(capacity, ranks=2, seconds=1.0, threads=1, starts_ranks=False, **changes):
    case = replace(Case("t", "f", Style.FRESH, ranks, ranks, (), 60, 0), **changes)
    return scheduling.queued((case,), seconds, capacity, threads, starts_ranks)


@pytest.mark.parametrize(
    ("capacity", "options", "devices", "width"),
    [
        (NPUS, {}, 2, 2),
        (NPUS, {"style": Style.FILE, "devices": None}, 6, 6),
        (NPUS, {"alone": True}, 2, 6),
        (CPU, {"ranks": 16}, 0, 4),
        (CPU, {"ranks": 1, "threads": 3}, 0, 3),
        (CPU, {"style": Style.FILE, "devices": None}, 0, 1),
        (CPU, {"style": Style.FILE, "devices": None, "starts_ranks": True}, 0, 2),
        (replace(CPU, jobs=3), {"ranks": 16}, 0, 1),
    ],
)
def test_what_a_batch_takes(capacity, options, devices, width):
    queued = entry(capacity, **options)
    assert (queued.devices, queued.demand.width) == (devices, width)


def test_what_starts_next():
    two, eight, alone = entry(NPUS), entry(NPUS, 8), entry(NPUS, alone=True)
    assert scheduling.choose([eight, two], [], NPUS, 0) == 1
    assert scheduling.choose([eight], [], NPUS, 0) is None
    assert scheduling.choose([two], [(two, 0)], NPUS, 0) == 0
    assert scheduling.choose([two], [(two, 0)], replace(NPUS, jobs=1), 0) is None
    assert scheduling.choose([alone], [(two, 0)], NPUS, 0) is None
    assert scheduling.choose([two], [(alone, 0)], replace(NPUS, usable=8), 0) is None


@given(st.lists(st.tuples(st.sampled_from(Style), st.integers(1, 4), st.integers(1, 9)), max_size=12))
def test_by_default_only_marked_tests_overlap_or_change_places(kinds):
    queue = [
        entry(BY_DEFAULT, ranks, seconds, style=style, id=str(number))
        for number, (style, ranks, seconds) in enumerate(kinds)
    ]
    waiting, running, events = scheduling.in_order(queue, BY_DEFAULT), [], []
    while waiting or running:
        if (index := scheduling.choose(waiting, running, BY_DEFAULT, 0)) is None:
            events.append(int(running.pop()[0].batch[0].id))
        else:
            running.append((waiting.pop(index), 0))
            events.append(int(running[-1][0].batch[0].id))
            assert len(running) == 1 or all(started.may_overlap for started, _ in running)
    for number in (number for number, (style, _, _) in enumerate(kinds) if not style.is_marked):
        assert sorted(events[: 2 * number]) == sorted([*range(number)] * 2)
        assert events[2 * number : 2 * number + 2] == [number, number]


def test_what_running_side_by_side_would_save():
    def seconds(capacity):
        files = [entry(capacity, seconds=seconds, style=Style.FILE, devices=2) for seconds in (5, 10, 5)]
        return scheduling.duration(files, capacity)

    assert (seconds(BY_DEFAULT), seconds(CPU)) == (20, 10)


def test_a_gap_shrinks_as_time_passes():
    queue, running = [entry(NPUS, 6), entry(NPUS, seconds=5)], [(entry(NPUS, 4, seconds=10), 0)]
    assert [scheduling.choose(queue, running, NPUS, now) for now in (4, 6)] == [1, None]


def test_a_wait_for_devices_is_told_once_and_ends():
    wait, steps = None, []
    for now in (100, 100.5, 102, 103, 111):
        wait, step = scheduling.keep_waiting(wait, 10, now)
        steps.append("gives up" if step.gives_up else "tells" if step.tells else "")
    assert steps == ["", "", "tells", "", "gives up"]
