import pytest

from ci_lib.devices.families import owners
from ci_lib.devices.names import KNOWN, doubt, image_chip, matches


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


def test_nvidia_names_match_by_glob():
    assert matches("*H100*", "NVIDIA H100 80GB HBM3")
    assert not matches("A2", "NVIDIA A2")


def test_good_names_raise_no_doubt():
    names = (*KNOWN, "A2", "A3", "Ascend910P", "Ascend*", "*910B*", "cpu", "*H100*", "NVIDIA H200")
    assert not any(map(doubt, names))


@pytest.mark.parametrize(
    ("pattern", "meant"),
    [
        ("Ascend910C", "A3"),
        ("Ascend910_", "Ascend910_93"),
        ("Ascend910_95", "Ascend950"),
        ("Acend910B", "Ascend910B"),
        ("910B3", "Ascend910B3"),
        ("H100", "*H100*"),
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
    ],
)
def test_image_and_backend(name, chip, backend):
    assert (image_chip(name), [family.backend for family in owners(name)]) == (chip, [backend])


def test_an_unknown_name_belongs_to_no_family():
    assert owners("MLU590") == owners("*MLU*") == []
