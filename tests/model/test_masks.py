import pytest
from hypothesis import given
from hypothesis import strategies as st

from ci_lib.model.hardware.masks import confine, in_shell_line, parse_lease

leases = st.sets(st.integers(0, 15), min_size=1, max_size=8).map(sorted)


@pytest.mark.parametrize(
    ("mask", "mapped", "needed"),
    [
        ("0,1", "4,5", 0),
        ("1", "5", 0),
        ("5", "5", 0),
        ("1,0", "5,4", 0),
        ("", "", 0),
        ("-1", "", 0),
        (None, "4,5", 0),
        ("0,x,1", "4", 0),
        ("GPU-1f", "GPU-1f", 0),
        ("0,1,2,3", "4,5", 4),
        ("7", "", 8),
    ],
)
def test_examples(mask, mapped, needed):
    assert confine(mask, (4, 5)) == (mapped, needed)


@pytest.mark.parametrize(("mask", "mapped"), [("1", "GPU-b"), ("1,0", "GPU-b,GPU-a"), ("GPU-a", "GPU-a")])
def test_a_lease_of_uuids_is_counted_from_zero(mask, mapped):
    assert confine(mask, parse_lease("GPU-a,GPU-b")) == (mapped, 0)


@given(leases, st.text("0123456789,-x ", max_size=12))
def test_no_mask_leaves_the_lease_and_a_second_mapping_changes_nothing(lease, mask):
    mapped, _ = confine(mask, lease)
    assert {int(word) for word in mapped.split(",") if word} <= set(lease)
    assert confine(mapped, lease) == (mapped, 0)


@given(leases)
def test_ranks_that_name_one_device_each_get_one_each(lease):
    for ids in (range(len(lease)), lease):
        assert sorted(int(confine(str(number), lease)[0]) for number in ids) == lease


@pytest.mark.parametrize(
    ("line", "result"),
    [
        ("M=0,1 run", "<0,1> run"),
        ("cd x && A=b M='0' run; export M=\"1\"", "cd x && A=b <0> run; export <1>"),
        ("if x; then env M=2 run; fi", "if x; then env <2> run; fi"),
        ("echo M=0", None),
        ("AM=0 run", None),
        ("M=$ID run", None),
        ("python -c 'a; M=0 '", None),
    ],
)
def test_only_a_commands_own_assignments_are_replaced(line, result):
    assert in_shell_line(line, "M", "<{}>".format) == (result or line)
