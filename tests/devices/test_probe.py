import importlib.metadata
import json
import os
import platform
import subprocess
import sys

import pytest

from ci_lib.devices.families import choose, needs_devices
from ci_lib.devices.gates import parse_gate, refusal
from ci_lib.devices.probe import describe
from ci_lib.model.errors import InfrastructureError, UsageError
from ci_lib.model.hardware.devices import Machine
from tests.standin import install_npu_smi

ASK = """
import json, sys
from ci_lib.devices.probe import python_versions
print(json.dumps(python_versions()))
assert not {"torch", "torch_npu"} & set(sys.modules)
"""


def versions_with(tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    root = os.path.dirname(sys.modules["ci_lib"].__path__[0])
    env = {"PYTHONPATH": f"{tmp_path}{os.pathsep}{root}"}
    return json.loads(subprocess.check_output([sys.executable, "-S", "-c", ASK], env=env, cwd=tmp_path))


def test_versions_come_from_files_or_metadata_and_nothing_is_imported(tmp_path):
    files = {
        "torch/__init__.py": "raise SystemExit",
        "torch/version.py": "__all__ = ['__version__']\n__version__: str = '2.7.1+cpu'\n",
        "torch_npu/__init__.py": "raise SystemExit",
        "torch_npu/dynamo/torchair/__init__.py": "",
        "torch_npu-2.7.1.post2.dist-info/METADATA": "Name: torch-npu\nVersion: 2.7.1.post2\n",
    }
    assert versions_with(tmp_path, files) == {
        "python": platform.python_version(),
        "torch": "2.7.1+cpu",
        "torch_npu": "2.7.1.post2",
        "torchair": "bundled",
    }


def test_a_bare_folder_is_no_install(tmp_path):
    assert list(versions_with(tmp_path, {"torch/notes.txt": ""})) == ["python"]


def test_the_cpu():
    machine = describe(choose("gloo"))
    assert (machine.backend, machine.devices) == ("gloo", ())
    assert machine.versions["pytest"] == importlib.metadata.version("pytest")


def test_the_first_family_with_devices_is_chosen_and_a_broken_probe_is_never_passed_over(tools, monkeypatch):
    install_npu_smi(tools)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert choose(None).backend == "hccl"
    monkeypatch.setenv("STANDIN_CHIPS", "0")
    assert choose(None).backend == "gloo"
    monkeypatch.setenv("STANDIN_SMI", "garbled")
    with pytest.raises(InfrastructureError):
        choose(None)


@pytest.mark.parametrize(
    ("backend", "name"),
    [
        ("cpu:gloo,cuda:nccl", "cuda"),
        ("cuda:nccl,cpu:gloo", "cuda"),
        ("cpu:gloo,npu:hccl", "npu"),
        ("cpu:gloo", "cpu"),
    ],
)
def test_a_backend_for_each_type_of_device_means_that_of_the_devices(backend, name):
    family = choose(backend)
    assert (family.name, needs_devices(backend)) == (name, name != "cpu")
    assert refusal(parse_gate({"backend": backend}), Machine(family.backend)) is None


def test_an_unknown_backend():
    with pytest.raises(UsageError, match="Did you mean 'hccl'"):
        choose("hcl")
