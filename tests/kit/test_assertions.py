"""The parts of the kit that need no ranks."""

import re

import pytest
import torch

from ci_lib import kit
from ci_lib.kit.groups import members_of, shape_of
from ci_lib.kit.timing import figure_of


@pytest.mark.parametrize(
    ("dtype", "forgiven", "refused"),
    [
        (torch.float16, 2**-10, 2**-8),
        (torch.bfloat16, 2**-6, 2**-4),
        (torch.float32, 1e-4, 1e-3),
        (torch.float64, 1e-7, 1e-6),
        (torch.complex64, 1e-4, 1e-3),
        (torch.int64, 0, 1),
    ],
)
def test_each_dtype_has_its_tolerance(dtype, forgiven, refused):
    ones = torch.ones(2, 2, dtype=dtype)
    kit.assert_close(ones + forgiven, ones)
    with pytest.raises(AssertionError, match="4 of 4 elements differ"):
        kit.assert_close(ones + refused, ones)
    kit.assert_close(ones + refused, ones, atol=2 * refused)


@pytest.mark.parametrize(
    ("actual", "expected", "said"),
    [
        ([1.0, torch.nan], [1.0, torch.nan], "first at [1], nan instead of nan"),
        (torch.inf, 1.0, "inf instead of 1.0"),
        ([1.0], [1.0, 1.0], "The shape is"),
        ([1], [1.0], "The dtype is torch.int64, not torch.float32"),
        ([2**60 + 1], [2**60], "1 of 1"),
        ([True], [False], "True instead of False"),
    ],
)
def test_what_is_never_close(actual, expected, said):
    with pytest.raises(AssertionError, match=re.escape(said)):
        kit.assert_close(torch.tensor(actual), torch.tensor(expected))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8, torch.uint8, torch.bool])
def test_a_pair_is_seeded_equal_and_separate(dtype):
    with kit.keep_random_state():
        kit.seed(1)
        reference, copy = kit.pair((20, 30), dtype, "cpu", high=3)
        kit.seed(1)
        again, _ = kit.pair((20, 30), dtype, "cpu", high=3, npu_format=29)
    assert (reference.dtype, reference.shape) == (dtype, (20, 30))
    assert -5 <= reference.min().item() < reference.max().item() <= 3
    assert torch.equal(reference, copy)
    copy.zero_()
    assert torch.equal(reference, again)


@pytest.mark.parametrize(
    ("names", "said"),
    [
        ({"ran": ["aten::mul", "mm"]}, "^mm did not run"),
        ({"ran": "mu"}, "mu did not run"),
        ({"not_ran": ["aten::mul"]}, "aten::mul ran, and must not"),
        ({"not_ran": "mul"}, "mul ran, and must not"),
        ({"not_ran": ["contiguous_d_Slice"]}, "Slice ran, and must not"),
    ],
)
def test_operators(names, said):
    def block():
        with torch.profiler.record_function("cached_contiguous_d_Slice"):
            torch.ones(2) * 2

    with kit.assert_operators(ran=["mul"], not_ran=["aten::mm"]):
        block()
    with pytest.raises(AssertionError, match=said), kit.assert_operators(**names):
        block()


def test_an_empty_profile_fails():
    with pytest.raises(AssertionError, match="profile is empty"), kit.assert_operators(not_ran=["mm"]):
        pass


def test_the_error_of_a_profiled_block_is_not_hidden():
    with pytest.raises(KeyError), kit.assert_operators(ran=["mm"]):
        raise KeyError


def test_a_figure_is_the_median_of_the_slowest_ranks():
    assert figure_of([[1, 5, 1], [4, 1, 900]]) == 5


@pytest.mark.parametrize(
    ("call", "said"),
    [
        (lambda: members_of([], 2), "one or more different ranks from 0 to 1"),
        (lambda: members_of([0, 2], 2), "not [0, 2]"),
        (lambda: members_of([-1], 2), "not [-1]"),
        (lambda: members_of([0, 0], 2), "not [0, 0]"),
        (lambda: members_of(1, 2), "a list of ranks"),
        (lambda: shape_of({}, 1), "does not fit"),
        (lambda: shape_of({"dp": -1, "tp": 3}, 4), "mesh(dp=-1, tp=3) does not fit 4 ranks"),
        (lambda: shape_of({"dp": -1, "tp": -1}, 1), "one may be -1"),
        (lambda: shape_of({"dp": -2, "tp": -2}, 4), "does not fit"),
        (lambda: kit.seed("7"), "whole number"),
        (lambda: kit.pair((1,), torch.float32, "cpu", low=6), "6 is not below 5"),
        (lambda: kit.assert_close([1], [1]), "takes tensors, not list"),
        (kit.assert_operators, "Name at least one operator"),
    ],
)
def test_bad_input_is_explained(call, said):
    with pytest.raises((TypeError, ValueError), match=re.escape(said)):
        call()
