"""The shipped Dockerfiles, built with no network, and real torch inside them."""

import json
import shutil

import pytest

from tests.containers.lab import OLD_STACK, write_pipeline
from tests.support import REPOSITORY, Project, read_junit

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("containers")]

PIPELINE = """
    version: 1
    matrices:
      cpu: {image: cpu, axes: {device: cpu, torch: 2.13.0, python: 3.11}}
    suites:
      hccl-2rank:
        tests: tests/suites/collectives
        ranks: 2
        backend: hccl
        requires: {device: [A2, A3], cann: ">=8.1.RC1"}
        default: {cann: 9.0.0, torch: 2.13.0, torch_npu: 2.13.0, python: 3.11}
        env: {STANDIN_CHIPS: 2}
      gloo-2rank: {tests: [tests/suites/collectives, tests/suites/test_place.py], ranks: 2, backend: gloo}
      nodes:
        command: test "$(echo /dev/davinci*)" = "/dev/davinci6 /dev/davinci7" -a -d "$ASCEND_OPP_PATH"
        ranks: 2
        backend: hccl
        default: {cann: 9.0.0, torch: 2.13.0, torch_npu: 2.13.0, python: 3.11}
        env: {STANDIN_CHIPS: 2}
"""


def write_project(project):
    shutil.copytree(REPOSITORY / "tests/suites/collectives", project.folder / "tests/suites/collectives")
    shutil.copy(REPOSITORY / "tests/suites/pytest.ini", project.folder / "tests/suites")
    project.write("tests/suites/test_place.py", "import os\ndef test_not_root():\n    assert os.getuid()\n")
    project.write("pipelines/ci.yml", PIPELINE)


@pytest.fixture(scope="module")
def built(lab, standin, tmp_path_factory):
    """Both at once, since each takes a core for a minute."""
    project = Project(tmp_path_factory.mktemp("shipped"))
    lab.admit(project)
    write_project(project)
    builds = [
        project.start("build", "gloo-2rank", "--matrix", "cpu"),
        project.start("build", "hccl-2rank", env=standin.environment()),
    ]
    for build in builds:
        build.wait(900)
    ran = dict(zip(("cpu", "ascend"), map(project.finish, builds)))
    assert [one.code for one in ran.values()] == [0, 0]
    return {name: one.output.rpartition("ready: ")[2].strip() for name, one in ran.items()}


def test_the_collectives_pass_in_the_cpu_image_as_an_ordinary_user(project, lab, built):
    write_project(project)
    user, ran = lab.run_as_ordinary_user(project, "run", "gloo-2rank", "--matrix", "cpu")
    assert ran.returncode == 0
    assert "building" not in ran.stdout
    (junit,) = project.folder.glob("ci-results/*/*/junit.xml")
    outcomes = {name: case.outcome for name, case in read_junit(junit).items()}
    assert outcomes["test_not_root"] == outcomes["test_all_reduce[float32-sum]"] == "passed"
    assert {path.lstat().st_uid for path in project.folder.rglob("*")} == {user}


def test_hccl_2rank_passes_over_hccl_in_the_ascend_image(project, standin, built):
    write_project(project)
    ran = project.run("run", "hccl-2rank", env=standin.environment())
    assert ran.code == 0
    assert f"in {built['ascend']}, with the host's devices 0, 1" in ran.output
    assert "hccl on 2 x Ascend910B3" in ran.output
    assert set(ran.outcomes.values()) == {"passed"}


def test_the_container_gets_the_nodes_of_the_leased_chips_and_cann(project, standin, built):
    write_project(project)
    assert project.run("run", "nodes", env=standin.environment(4, first_chip=4, busy=[0])).code == 0


def test_a_version_gate_is_open_in_one_cell_and_shut_in_the_other(project, lab, built):
    lab.api.tag(built["cpu"], OLD_STACK.partition(":")[0], "2.13.0")
    project.write(
        "test_gate.py",
        """
        import pytest, torch, torch.distributed as dist

        @pytest.mark.ranks(2)
        def test_sum(world):
            dist.all_reduce(one := torch.ones(1))
            assert one.item() == 2

        @pytest.mark.requires(torch=">=2.4")
        def test_new():
            assert torch.nn.RMSNorm
        """,
    )
    write_pipeline(project, "ci-lib-test/torch:{torch}", {"torch": ["2.3.1", "2.13.0"]}, tests="test_gate.py")
    assert project.run("run", "s", "--matrix", "m").code == 0
    found = {
        path.parent.name: {name: case.outcome for name, case in read_junit(path).items()}
        for path in project.folder.glob("ci-results/*/*/junit.xml")
    }
    assert found == {
        "s-torch2.3.1": {"test_sum": "passed", "test_new": "skipped"},
        "s-torch2.13.0": {"test_sum": "passed", "test_new": "passed"},
    }


def test_an_image_is_its_base_and_one_layer_with_no_trace_of_the_mirror(lab, built):
    base = lab.api.inspect_image(f"{lab.registry}/ascendai/cann:9.0.0-910b-ubuntu22.04-py3.11")
    assert lab.api.inspect_image(built["ascend"])["RootFS"]["Layers"][:-1] == base["RootFS"]["Layers"]
    assert "PIP_" not in json.dumps(lab.api.history(built["ascend"]))
    assert all(image["Size"] < 1e9 for image in lab.api.images(filters={"dangling": True}))
