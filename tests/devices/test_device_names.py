import pytest

from ci_lib.devices.families import owners
from ci_lib.devices.names import KNOWN, doubt, image_chip, matches, overlap


@pytest.mark.parametrize(
    ("pattern", "yes", "no"),
    [
        ("Ascend910B", "Ascend910B Ascend910B3 Ascend910B4-1", "Ascend910_9391 Ascend910ProB"),
        ("A2", "Ascend910B2C Ascend910B9", "Ascend910B Ascend910_9391"),
        ("a3", "Ascend910_9391 Ascend910_9399 Ascend910", "Ascend910B3"),
        ("Ascend910_93", "Ascend910_9362 Ascend910", "Ascend910A"),
        ("Ascend950", "Ascend950PR Ascend950DT_9581x Ascend950XY_1", "Ascend910B3"),
        ("Ascend910B4", "Ascend910B4", "Ascend910B4-1"),
        ("Ascend910B[34]*", "Ascend910B3 Ascend910B4-1", "Ascend910B2"),
        ("Ascend990_1", "Ascend990_1", "Ascend990_12"),
    ],
)
def test_matching(pattern, yes, no):
    assert [name for name in f"{yes} {no}".split() if matches(pattern, name)] == yes.split()


@pytest.mark.parametrize(
    ("pattern", "yes", "no"),
    [
        ("H100", "NVIDIA H100 80GB HBM3", "NVIDIA H200"),
        ("*H100*", "NVIDIA H100 PCIe", "NVIDIA A100 80GB PCIe"),
        ("a100", "NVIDIA A100-SXM4-80GB", "NVIDIA RTX A1000"),
        ("H200", "NVIDIA H200 NVL", "NVIDIA GH200 480GB"),
        ("L40", "NVIDIA L40", "NVIDIA L40S"),
        ("T4", "Tesla T4", "NVIDIA T400"),
        ("RTX 4090", "NVIDIA GeForce RTX 4090", "NVIDIA GeForce RTX 3090"),
        ("A2", "Ascend910B3", "NVIDIA A2"),
    ],
)
def test_nvidia_names_match_by_whole_words(pattern, yes, no):
    assert (matches(pattern, yes), matches(pattern, no)) == (True, False)


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ("H100", "NVIDIA*", True),
        ("H100", "*H100*", True),
        ("H100", "NVIDIA H100 PCIe", True),
        ("H100", "A100", False),
        ("H100", "*4090*", False),
        ("H100", "A2", False),
        ("A2", "Ascend910B", True),
        ("A3", "*910_93*", True),
        ("A2", "A3", False),
    ],
)
def test_whether_two_patterns_can_mean_one_device(first, second, expected):
    assert overlap(first, second) == overlap(second, first) == expected


def test_good_names_raise_no_doubt():
    names = (*KNOWN, "A2", "A3", "Ascend910P", "Ascend*", "*910B*", "cpu", "*H100*", "H100", "NVIDIA H200")
    assert not any(map(doubt, names))


@pytest.mark.parametrize(
    ("pattern", "meant"),
    [
        ("Ascend910C", "A3"),
        ("Ascend910_", "Ascend910_93"),
        ("Ascend910_95", "Ascend950"),
        ("Acend910B", "Ascend910B"),
        ("910B3", "Ascend910B3"),
        ("gpu", "NVIDIA*"),
    ],
)
def test_a_doubt_comes_with_a_suggestion(pattern, meant):
    assert doubt(pattern) == f"No known device matches {pattern!r}. Did you mean {meant!r}?"


@pytest.mark.parametrize(
    ("name", "chip", "backend"),
    [
        ("Ascend910B3", "910b", "hccl"),
        ("Ascend910B9", "910b", "hccl"),
        ("A2", "910b", "hccl"),
        ("Ascend910_9391", "a3", "hccl"),
        ("Ascend910ProB", "910", "hccl"),
        ("Ascend310P3", "310p", "hccl"),
        ("Ascend950DT_9571", "950", "hccl"),
        ("Ascend310B4", None, "hccl"),
        ("Ascend*", None, "hccl"),
        ("cpu", None, "gloo"),
        ("NVIDIA H200", None, "nccl"),
        ("H100", None, "nccl"),
    ],
)
def test_image_and_backend(name, chip, backend):
    assert (image_chip(name), [family.backend for family in owners(name)]) == (chip, [backend])


def test_an_unknown_name_belongs_to_no_family():
    assert owners("MLU590") == owners("*MLU*") == []
