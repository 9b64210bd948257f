"""Leases, gates and the HCCL path, through the real torch_npu on the CANN stand-in."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest

from tests.supervisor.chips import chips_of, hold, release, run_collectives
from tests.support import wait_until

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "options",
    [
        pytest.param(["--cold", "--reuse"], id="reused"),
        pytest.param(["--cold"], id="fresh", marks=pytest.mark.exhaustive),
    ],
)
def test_collectives_pass_cold_over_hccl(project, npus, options):
    npus(chips=2)
    ran = run_collectives(project, *options)
    assert (ran.code, set(ran.outcomes.values())) == (0, {"passed"})
    assert "hccl on 2 x Ascend910B3" in ran.output
    assert "warning" not in ran.output


def test_a_wrong_sum_fails_the_collectives(project, npus):
    npus(chips=2, wrong_sum_on=1)
    ran = run_collectives(project, "--", "-k", "float32 and (all_reduce or broadcast)")
    assert ran.code == 1
    assert ran.cases["test_all_reduce[float32-sum]"].message.startswith("rank 1: AssertionError")
    assert ran.outcomes["test_broadcast[float32]"] == "passed"


def test_a_gang_sees_only_its_own_chips(project, npus):
    npus(chips=8, busy=[2], unhealthy=[3])
    project.write(
        "test_a.py",
        """
        import os, pytest, torch
        torch.npu.is_available()  # freezes the count of devices

        def chips(count):
            ids = [int(word) for word in os.environ["ASCEND_RT_VISIBLE_DEVICES"].split(",")]
            assert ids == sorted(ids) and set(ids) <= {1, 4, 5, 7}
            assert len(ids) == torch.npu.device_count() == count

        @pytest.mark.ranks(1, 2, 4, 8)
        def test_sizes(world):
            chips(world.size)
            assert (world.backend, world.device) == ("hccl", torch.device("npu", world.rank))

        def test_unmarked_gets_all_usable_chips(): chips(4)

        @pytest.mark.requires(device="A2", cann=">=9.0.0", torch_npu=">=2.7", cann_modules={"hccl": ">=8.5"})
        def test_open_gate(): pass

        @pytest.mark.requires(device="Ascend910C")
        def test_doubtful_gate(): pass
        """,
    )
    ran = project.run("test", "test_a.py", env={"ASCEND_RT_VISIBLE_DEVICES": "1,2,3,4,5,7"})
    skipped = {name: case.message for name, case in ran.cases.items() if case.outcome != "passed"}
    assert skipped == {
        "test_sizes[ranks8]": "needs 8 devices, found 6",
        "test_doubtful_gate": "needs device Ascend910C, found Ascend910B3",
    }
    assert ran.code == 0
    assert re.search("warning: .*Ascend910C", ran.output)


def test_runs_queue_in_order_and_a_killed_runs_chips_are_free(project, npus):
    npus(chips=2)
    first = hold(project, "first", 1, "--cold")
    assert chips_of(project, "first") == "0"
    wide = hold(project, "wide", 2, "--cold")
    wait_until(lambda: "waiting for 2 devices: of 2 installed, 0 leased" in wide.log.read_text())
    narrow = hold(project, "narrow", 1, "--cold")  # a chip is free, but it is promised
    wait_until(lambda: "waiting for 1 device" in narrow.log.read_text())

    holder = r"0  \w+ \(pid \d+\), for \d+ (s|min): suite test, test_hold.py::test_hold"
    assert re.search(holder, wide.log.read_text())
    doctor = project.run("doctor").output
    assert re.search(r"0  Ascend910B3  healthy  leased\n +1  Ascend910B3  healthy  free", doctor)
    assert re.search(holder, doctor)
    assert re.search(r"Waiting:\n.* wants 2: .*\n.* wants 1: ", doctor)
    found = json.loads(project.run("doctor", "--json").output)
    assert [(one["devices"], one["test"]) for one in found["leases"]] == [([0], "test_hold.py::test_hold")]
    assert [one["count"] for one in found["queue"]] == [2, 1]

    first.kill()
    assert chips_of(project, "wide") == "0,1"
    assert not (project.scratch / "narrow.holds").exists()
    release(project, "wide")
    release(project, "narrow")
    assert [project.finish(process).code for process in (wide, narrow)] == [0, 0]


def test_busy_chips_are_waited_for(project, npus):
    busy = project.scratch / "busy"
    busy.write_text("1")
    npus(chips=2, busy=busy)
    process = hold(project, "run", 2)
    wait_until(lambda: "1 busy outside ci-lib" in process.log.read_text())
    busy.write_text("")
    release(project, "run")
    assert project.finish(process).code == 0


def test_a_shortfall_is_a_fault_and_never_a_skip(project, npus):
    npus(chips=2, unhealthy=[1])
    project.write("test_a.py", "import pytest\n@pytest.mark.ranks(2, 1)\ndef test_a(): pass")
    project.write("pipelines/ci.yml", "version: 1\nsuites: {s: {tests: test_a.py, device_wait: 1s}}")
    ran = project.run("run", "s")
    assert (ran.code, ran.outcomes) == (3, {"test_a[ranks2]": "error", "test_a[ranks1]": "passed"})
    assert "1 unhealthy" in ran.cases["test_a[ranks2]"].message


@pytest.mark.parametrize(
    ("axes", "chips", "complaint"),
    [
        ("device: Ascend910B3, cann: 8.5.0", 2, "the cell says cann 8.5.0, found 9.0.0"),
        ("device: A3", 2, "the cell says device A3, found Ascend910B3"),
        ("device: A2", 1, "needs 2 devices"),
        ("device: A2", 0, "the cell says device A2, found none"),
        ("torch: 2.13.0", 0, "backend hccl needs devices"),
    ],
)
def test_a_cell_is_what_it_claims(project, npus, axes, chips, complaint):
    npus(chips=chips)
    project.write("test_a.py", "def test_a(): pass")
    suites = "suites: {s: {tests: test_a.py, ranks: 2, backend: hccl, fallback: gloo}}"
    project.write("pipelines/ci.yml", f"version: 1\nmatrices: {{m: {{axes: {{{axes}}}}}}}\n{suites}")
    ran = project.run("run", "s", "--matrix", "m", "--cell", axes.partition(",")[0].replace(": ", "="))
    assert (ran.code, ran.outcomes) == (3, {"(job)": "error"})
    assert complaint in ran.cases["(job)"].message


def test_a_driver_that_cannot_fork_means_cold_starts(project, npus):
    npus(chips=2, no_fork=True)
    release(project, "run")
    ran = project.finish(hold(project, "run", 2))
    assert ran.code == 0
    assert "starting cold: a forked process could not use its device" in ran.output


def test_an_import_that_starts_the_device_still_works(project, npus):
    npus(chips=2)
    project.write(
        "test_a.py",
        """
        import pytest, torch
        torch.ones(1).npu()
        @pytest.mark.ranks(2)
        def test_a(world): torch.distributed.all_reduce(torch.ones(1).to(world.device))
        """,
    )
    ran = project.run("test", "test_a.py")
    assert (ran.code, ran.outcomes) == (0, {"test_a": "passed"})
    assert "the import started a device" in ran.output


def test_error_codes_are_explained(project, npus):
    npus(chips=2)
    project.write(
        "test_a.py",
        """
        import pytest, torch
        @pytest.mark.ranks(2)
        @pytest.mark.parametrize("code", ["", "EJ0002", "EI0005"], ids=["fine", "machine", "test"])
        def test_a(world, code):
            if code and world.rank:
                raise RuntimeError(f"HCCL failed\\n{code}: [PID: 1] details")
            torch.distributed.barrier()
        """,
    )
    machine = project.run("test", "test_a.py", "--", "-k", "fine or machine")
    assert machine.code == 3
    assert machine.cases["test_a[machine]"].element[0].get("type") == "infrastructure"
    both = project.run("test", "test_a.py")
    assert both.code == 1
    assert "Ascend error EI0005: " in both.cases["test_a[test]"].text


@pytest.mark.parametrize("fault", ["garbled", "hang"])
def test_a_broken_probe_is_never_no_devices(project, npus, fault):
    npus(smi=fault)
    project.env["CI_LIB_PROBE_TIMEOUT"] = "2" if fault == "hang" else "60"
    ran = run_collectives(project)
    assert ran.code == 3
    assert "npu-smi" in ran.output
    doctor = project.run("doctor", "--json")
    assert (doctor.code, json.loads(doctor.output)["devices"]) == (3, None)


def test_doctor(project, npus):
    npus(chips=3, name="Ascend910B4", cann="8.3.RC1", busy=[1], unhealthy=[2])
    found = json.loads(project.run("doctor", "--json").output)
    assert found["devices"] == [
        {"id": 0, "name": "Ascend910B4", "healthy": True, "busy": False},
        {"id": 1, "name": "Ascend910B4", "healthy": True, "busy": True},
        {"id": 2, "name": "Ascend910B4", "healthy": False, "busy": False},
    ]
    versions = found["versions"]
    assert (versions["cann"], versions["torch_npu"][:6], versions["torch"][:6]) == (
        "8.3.RC1",
        "2.13.0",
        "2.13.0",
    )
    assert {"driver", "torchair", "cann.hccl"} <= set(versions)
    text = project.run("doctor").output
    for phrase in ("Device 1 is busy", "Device 2 reports", "not a pairing that Huawei lists", "Docker: "):
        assert phrase in text


def seed(project, name):
    """A third party's test file, unchanged."""
    if "CI_LIB_SHARED" not in os.environ:
        pytest.skip("CI_LIB_SHARED names no folder of third-party test files")
    [path] = Path(os.environ["CI_LIB_SHARED"], "seeds").glob(f"{name}_*")
    shutil.copyfile(path, project.folder / "test_theirs.py")


@pytest.mark.exhaustive
def test_torch_npus_silent_check_test_passes_four_copies_at_once(project, npus):
    npus(chips=8)
    seed(project, "001")
    for copy in range(3):
        shutil.copy(project.folder / "test_theirs.py", project.folder / f"test_copy{copy}.py")
    ran = project.run("test", ".", "--ranks", "2")
    assert ran.code == 0
    assert ": 4 passed" in ran.output


@pytest.mark.slow
def test_torchairs_cache_test_is_blamed_on_the_ranks_error_not_its_symptom(project, npus):
    npus(chips=2)
    seed(project, "000")
    case = project.run("test", "test_theirs.py", "--", "-k", "without_patch").cases[
        "test_cache_codegen_without_patch"
    ]
    assert re.match(r"rank \d \(pid \d+\): BackendCompilerFailed", case.message)
    assert "not emulated: the graph engine" in case.text
    assert "torchair" in case.text.partition("To reproduce")[0].partition("the test process")[0]
