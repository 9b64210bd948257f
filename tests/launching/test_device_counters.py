"""A test reads the same peaks from torch's allocator, whether or not ci-lib measures it."""

from hypothesis import given
from hypothesis import strategies as st

from ci_lib.peak_memory.device import Counters


class Allocator:
    """It keeps its figures as torch's native allocators do."""

    def __init__(self):
        self.current = self.peak = 0

    def hold(self, size):
        self.current, self.peak = size, max(self.peak, size)

    def _npu_memoryStats(self, device):
        return {"allocated_bytes": {"all": {"current": self.current, "peak": self.peak}}, "num_ooms": 0}

    def _npu_resetPeakMemoryStats(self, device):
        self.peak = self.current


@given(st.lists(st.integers(0, 9) | st.sampled_from(["reset", "next test"])))
def test_neither_side_disturbs_the_other(actions):
    plain, measured = Allocator(), Allocator()
    counters, held = Counters(measured, "npu"), [0]
    for action in actions:
        if action == "next test":
            counters.begin(range(1))
            held = held[-1:]
        for allocator in (plain, measured):
            if action == "reset":
                allocator._npu_resetPeakMemoryStats(0)
            elif action != "next test":
                allocator.hold(action)
        held.append(plain.current)
        assert measured._npu_memoryStats(0) == plain._npu_memoryStats(0)
        assert counters.peak(range(1)) == max(held) - held[0]
