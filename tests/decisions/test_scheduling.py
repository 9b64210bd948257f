from hypothesis import given
from hypothesis import strategies as st

from ci_lib.decisions.scheduling import Demand, next_to_start, priority
from ci_lib.model.hardware.ports import blocks_outside
from ci_lib.model.scheduling.batches import Estimates, share_of
from ci_lib.model.suite import Shard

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
