import pytest

from ci_lib.devices import holders
from ci_lib.devices.ascend.family import Ascend
from ci_lib.devices.leases import Chips
from ci_lib.model.hardware.devices import Device


@pytest.fixture(autouse=True)
def _own_locks(tmp_path, monkeypatch):
    monkeypatch.setenv("CI_LIB_LOCKS", str(tmp_path))


def host(name, busy=()):
    return Chips(Ascend(), [Device(number, name, busy=number in busy) for number in range(8)])


def take(chips, count):
    lease = chips.try_take(holders.this_run("suite", "test", count))
    return lease and [device.id for device in lease.devices], lease


@pytest.mark.parametrize(("name", "taken", "widest"), [("Ascend910B3", [3, 4], 3), ("Ascend910A", [4, 6], 2)])
def test_first_generation_chips_stay_within_their_ring(name, taken, widest):
    chips = host(name, busy=(0, 1, 2, 5, 7))
    ids, lease = take(chips, 2)
    lease.release()
    assert (ids, chips.widest) == (taken, widest)


def test_an_abandoned_chip_is_taken_last_and_known_as_such():
    chips = host("Ascend910B3", busy=range(2, 8))
    take(chips, 1)[1].release(is_abandoned=True)
    (first, clean), (second, abandoned) = take(chips, 1), take(chips, 1)
    assert (first, clean.was_abandoned, second, abandoned.was_abandoned) == ([1], False, [0], True)
    clean.release()
    abandoned.release(is_abandoned=True)

    later = host("Ascend910B3", busy=[0])
    assert len(later.usable) == 8
    later.write_off()
    assert len(later.usable) == 7
