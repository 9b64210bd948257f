from pathlib import Path

import pytest

from ci_lib.devices.nvidia.family import Nvidia
from ci_lib.model.errors import InfrastructureError, UsageError
from ci_lib.model.hardware.devices import Device

GPUS = """\
0, GPU-aa11, 570.86.15, 0, NVIDIA H100 80GB HBM3
1, GPU-aa22, 570.86.15, [N/A], NVIDIA H100 80GB HBM3
2, GPU-bb33, 570.86.15, 2, NVIDIA H100 80GB HBM3
3, GPU-cc44, 570.86.15, [GPU requires reset], NVIDIA H100 80GB HBM3"""


@pytest.fixture
def nvidia(script, tmp_path):
    script("nvidia-smi", f"case $1 in --query-gpu=*) echo '{GPUS}';; *) echo GPU-aa22;; esac")
    return Nvidia(tmp_path)


def test_devices(nvidia):
    name = "NVIDIA H100 80GB HBM3"
    assert nvidia.devices() == (
        Device(0, name, health="OK"),
        Device(1, name, busy=True, health="OK"),
        Device(2, name, healthy=False, health="uncorrected ECC errors: 2"),
        Device(3, name, healthy=False, health="GPU requires reset"),
    )
    assert nvidia.versions() == {"driver": "570.86.15"}


@pytest.mark.parametrize(("mask", "ids"), [("3,1", [1, 3]), ("GPU-bb,0", [0, 2]), ("1,9,2", [1]), ("-1", [])])
def test_the_callers_mask(nvidia, monkeypatch, mask, ids):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", mask)
    assert [device.id for device in nvidia.devices()] == ids


@pytest.mark.parametrize("mask", ["GPU-aa", "MIG-1234", "9"])
def test_a_mask_that_names_no_gpu(nvidia, monkeypatch, mask):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", mask)
    with pytest.raises(UsageError, match="names no whole GPU"):
        nvidia.devices()


def test_only_a_plain_answer_means_no_devices(nvidia, script):
    script("nvidia-smi", "echo No devices were found; exit 6")
    assert nvidia.devices() == ()
    for body in ("echo Driver/library version mismatch; exit 18", "echo what", "true"):
        script("nvidia-smi", body)
        with pytest.raises(InfrastructureError, match="nvidia-smi"):
            nvidia.devices()


def test_gang_env():
    env = Nvidia().gang_env([3, 1], 20000, Path("/logs"))
    assert env == {"CUDA_VISIBLE_DEVICES": "1,3", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}


def test_errors():
    assert Nvidia().explain("CUDA error: uncorrectable ECC error encountered").infrastructure
    assert "--shm-size" in Nvidia().explain("NCCL WARN Error while creating shared memory segment").line
    assert Nvidia().explain("assert 1 == 2") is None
