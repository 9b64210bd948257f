import csv
import os
from pathlib import Path

import pytest

from ci_lib.devices.ascend.pairings import is_listed, pairings, torch_npu_for


@pytest.mark.parametrize(
    ("cann", "torch", "wheel"),
    [
        ("8.5.0", "2.7.1", "2.7.1.post2"),
        ("8.3.rc1", "2.1", "2.1.0.post17"),
        ("9.0.0", "2.10", "2.10.0.post2"),
        ("9.1.0", "2.14.0", "2.14.0"),
        ("8.0.RC3", "2.1.0", "2.1.0.post8"),
        ("8.5.1", "2.9.0", "2.9.0"),
        ("8.3.RC1", "2.9.0", None),
        ("11.0.0", "2.9.0", None),
    ],
)
def test_the_wheel_follows_from_cann_and_torch(cann, torch, wheel):
    assert torch_npu_for(cann, torch) == wheel


def test_what_is_listed():
    assert is_listed("9.0.0", "2.10.0", "2.10.0", "3.13.1")
    assert not is_listed("9.0.0", "2.10.0", "2.10.0.post4")
    assert not is_listed("9.0.0", "2.10.0", python="3.9")
    assert not is_listed("8.5.1", "2.9.0")


def test_every_row_can_be_read():
    assert all(is_listed(row.cann, row.torch, row.torch_npu) for row in pairings())
    assert all(any(is_listed(row.cann, row.torch, python=v) for v in ("3.9", "3.10")) for row in pairings())


@pytest.mark.skipif(not os.environ.get("CI_LIB_SHARED"), reason="CI_LIB_SHARED is not set")
def test_the_table_holds_the_published_one():
    with open(Path(os.environ["CI_LIB_SHARED"], "data/ascend-compat.csv")) as file:
        published = {tuple(row[:3]) for row in list(csv.reader(file))[1:]}
    assert {(row.cann, row.torch, row.torch_npu) for row in pairings()} >= published
