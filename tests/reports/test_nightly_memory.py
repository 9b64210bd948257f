"""When a rank's peak counts as grown."""

import random

import pytest

from ci_lib.model.results.memory import PeakMemory
from ci_lib.reports.nightly import memory


def growth_of(*texts):
    runs = [memory.Run(str(day), day, "", memory.decode(text)) for day, text in enumerate(texts)]
    return list(memory.growth_of(runs))


@pytest.mark.parametrize(
    ("series", "start"),
    [
        ([200, 200, 200, 250], 3),
        ([200, 200, 200, 249], None),
        ([200, 200, 900], None),  # too few runs to know the noise
        ([0, 0, 0, 32], 3),
        ([2, 2, 2, 33], None),  # many times more, but only a few MiB
        ([200, 390, 200, 200, 400], None),  # it has been nearly as high before
        ([200, 200, 200, 400, 200], None),
        ([200, 200, 200, 400, 410, 390], 3),
        ([200, 200, 200, 400, 400, 900], 5),
        ([200] * 3 + [400] * 20, 3),
        ([200] * 3 + [400] * 21, None),  # that is no longer news
    ],
)
def test_a_step_is_found_at_its_first_run(series, start):
    found = growth_of(*(f"0:{size}:" for size in series))
    assert [int(growth.onset.run) for growth in found] == ([] if start is None else [start])


def test_each_place_is_told_by_the_rank_that_grew_most():
    found = growth_of(*["0:100:100 1:100:100 2:100:100"] * 3, "0:100:200 1:300:100 2:100:500")
    assert list(map(str, found)) == [
        "the peak of rank 1 on the host is 300 MiB, against 100 MiB before",
        "the peak of rank 2 on the device is 500 MiB, against 100 MiB before, and it grew on 1 other rank too",
    ]


def test_fewer_ranks_may_each_need_more():
    assert growth_of(*["0:100: 1:100:"] * 3, "0:200:") == []


def test_noise_raises_no_alarm():
    """Each peak moves by a tenth of itself and by 20 MiB, which is more than real ones do."""
    noise = random.Random(1)
    for _ in range(40):
        usual = noise.choice([0, 30, 100, 300, 10_000])
        sizes = (round(usual * noise.uniform(0.95, 1.05) + noise.uniform(0, 20)) for _ in range(30))
        series = [f"0:{size}:" for size in sizes]
        assert not any(growth_of(*series[:end]) for end in range(1, 31))


def test_the_stored_text():
    text = memory.encode([PeakMemory(0, 5 << 20, None), PeakMemory(7, None, 100)])
    assert (text, memory.decode(f"{text} x:1:1 3:-1:y")) == ("0:5: 7::0", {(0, "host"): 5, (7, "device"): 0})
