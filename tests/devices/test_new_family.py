"""A family that ci_lib has never heard of works once its one folder is there."""

import json
import shutil

import pytest

from tests.support import REPOSITORY, wait_until

FAMILY = """
import os
from ci_lib.devices.family import Family
from ci_lib.model.hardware.devices import Device

class Abacus(Family):
    name, backend, device_type = "abacus", "gloo", "cpu"  # it shares the CPU's backend
    mask_variable, name_shape, known_names = "ABACUS_VISIBLE", "abacus", ("Abacus1", "Abacus2")
    container_options, plugins = "--device /dev/abacus", ("torch_abacus",)

    def devices(self):
        return tuple(Device(number, "Abacus1") for number in range(int(os.environ["ABACI"])))

FAMILY = Abacus()
"""
PIPELINE = """
version: 1
github: {install: ci-lib}
images: {lab: {image: "registry.example.com/abacus:1"}}
runners: {Abacus1: {count: 4, tags: [abacus]}}
suites: {unit: {tests: test_a.py}}
matrices: {all: {image: lab, axes: {device: Abacus1}}}
workflows: {check: {when: [merge_request], stages: {test: [{suite: unit, matrix: all}]}}}
"""
TESTS = """
import os, pathlib, time, pytest

@pytest.mark.ranks(2)
@pytest.mark.requires(device="Abacus1")
def test_leased(world):
    scratch = pathlib.Path(os.environ["SCRATCH"])
    if world.rank == 0:
        (scratch / f"holds {os.environ['ABACUS_VISIBLE']}").touch()
    while not (scratch / "go").exists(): time.sleep(0.02)

@pytest.mark.ranks(1)
@pytest.mark.requires(device="Abacus2")
def test_other_model(): pass

@pytest.mark.ranks(8)
def test_too_wide(): pass
"""


@pytest.fixture
def lab(project, tmp_path):
    package = shutil.copytree(REPOSITORY / "ci_lib", tmp_path / "copy/ci_lib")
    (package / "devices/abacus").mkdir()
    (package / "devices/abacus/family.py").write_text(FAMILY)
    (package.parent / "torch_abacus").mkdir()
    (package.parent / "torch_abacus/__init__.py").touch()
    (package.parent / "torch_abacus/version.py").write_text("__version__ = '1.2.3'")
    project.env.update(PYTHONPATH=str(package.parent), ABACI="4", CI_LIB_LOCKS=str(tmp_path / "locks"))
    return project


@pytest.mark.slow
def test_it_is_probed(lab):
    found = json.loads(lab.run("doctor", "--json").output)
    assert (found["backend"], [device["name"] for device in found["devices"]]) == ("gloo", ["Abacus1"] * 4)
    assert (found["problems"], found["versions"]["torch_abacus"]) == ([], "1.2.3")


def test_its_ci_jobs_get_its_devices(lab):
    lab.write("test_a.py", "")
    lab.write("pipelines/ci.yml", PIPELINE)
    assert lab.run("github").code == 0
    [workflow] = lab.folder.glob(".github/workflows/*.yml")
    assert "--device /dev/abacus" in workflow.read_text()


def test_it_is_gated_and_leased(lab):
    lab.write("test_a.py", TESTS)
    runs = [lab.start("test", "test_a.py") for _ in range(2)]
    wait_until(lambda: len(list(lab.scratch.glob("holds *"))) == 2, "two runs to hold devices")
    assert sorted(path.name for path in lab.scratch.glob("holds *")) == ["holds 0,1", "holds 2,3"]
    (lab.scratch / "go").touch()
    for ran in map(lab.finish, runs):
        assert (ran.code, "gloo on 4 x Abacus1" in ran.output) == (0, True)
        assert ran.cases["test_other_model"].message == "needs device Abacus2, found Abacus1"
        assert ran.cases["test_too_wide"].message == "needs 8 devices, found 4"
