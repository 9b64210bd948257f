import os
import select
import shutil
from pathlib import Path

import pytest

from ci_lib.devices.ascend import cann
from ci_lib.devices.ascend.family import Ascend
from ci_lib.model.errors import InfrastructureError, UsageError
from tests.standin import environment, install_cann, install_npu_smi


@pytest.fixture
def host(tools, tmp_path, monkeypatch):
    """Makes the stand-in npu-smi and CANN folder this process's own, and returns a fresh probe."""

    def set_up(**options):
        install_npu_smi(tools)
        for name, value in environment(root=tmp_path, **options).items():
            monkeypatch.setenv(name, value)
        return Ascend(dev=tmp_path)

    return set_up


@pytest.mark.parametrize("name", ["Ascend910B4-1", "Ascend910_9391", "Ascend310P3", "Ascend950PR_9579"])
def test_each_layout(host, name):
    devices = host(chips=4, name=name, busy=[1], unhealthy=[2]).devices()
    assert [(d.id, d.name, d.healthy, d.busy, d.physical_id) for d in devices] == [
        (n, name, n != 2, n == 1, None) for n in range(4)
    ]


@pytest.mark.parametrize("name", ["Ascend910B3", "Ascend910_9391"])
def test_a_container_keeps_the_physical_ids_of_its_host(host, name):
    devices = host(chips=2, name=name, first_chip=6, busy=[1]).devices()
    assert [(d.id, d.physical_id, d.busy) for d in devices] == [(0, 6, False), (1, 7, True)]


def test_device_nodes_give_the_physical_ids_that_the_tool_does_not_print(host, tmp_path):
    for node in ("davinci2", "davinci10", "davinci_manager"):
        (tmp_path / node).touch()
    assert [d.physical_id for d in host(chips=2, name="Ascend310P3").devices()] == [2, 10]


def test_a_chip_that_is_down_does_not_shift_the_ids_of_the_others(script, tmp_path):
    rows = "".join(f"|{n} 910B3|{health}|0|\n|0|NA|0|\n" for n, health in enumerate(["UNKNOWN", "OK"]))
    (tmp_path / "info").write_text("|NPU Name|Health|Power|\n|Chip|Bus-Id|HBM|\n" + rows)
    (tmp_path / "info-m").write_text("NPU ID\tChip ID\tChip Logic ID\tChip Name\n1\t0\t0\tAscend 910B3\n")
    script("npu-smi", f'cat "{tmp_path}/$1$2"')
    assert [(d.id, d.physical_id, d.healthy) for d in Ascend(tmp_path).devices()] == [
        (0, 1, True),
        (1, 0, False),
    ]


def test_probing_again_sees_changes_but_asks_the_board_once(host, tmp_path, monkeypatch):
    busy = tmp_path / "busy"
    busy.write_text("0")
    ascend = host(chips=1, name="Ascend910_9391", busy=busy)
    assert ascend.devices()[0].busy
    busy.write_text("")
    monkeypatch.setenv("STANDIN_SMI", "no-board")
    assert [(d.name, d.busy) for d in ascend.devices()] == [("Ascend910_9391", False)]
    assert Ascend(tmp_path).devices()[0].name == "Ascend910"


@pytest.mark.parametrize(("mask", "ids"), [("1,2,7", [1, 2, 7]), ("1,3,8", [1, 3]), ("1, 2", [1]), ("", [])])
def test_the_callers_mask(host, monkeypatch, mask, ids):
    monkeypatch.setenv(Ascend.mask_variable, mask)
    assert [device.id for device in host().devices()] == ids


@pytest.mark.parametrize("mask", ["3,1", "1,1", "12", "all"])
def test_a_mask_that_hides_every_chip_by_mistake(host, monkeypatch, mask):
    monkeypatch.setenv(Ascend.mask_variable, mask)
    with pytest.raises(UsageError, match="ascending order; here they are 0,1,2,3"):
        host(chips=4).devices()


def test_no_card_is_no_devices(host):
    assert host(chips=0).devices() == ()


@pytest.mark.parametrize(
    ("fault", "says"), [("garbled", "Cannot read the output"), ("held", "Another container")]
)
def test_a_broken_tool_is_an_infrastructure_error(host, fault, says):
    with pytest.raises(InfrastructureError, match=says) as caught:
        host(smi=fault).devices()
    assert str(caught.value).replace("\n", "").isprintable()


@pytest.mark.parametrize(
    ("body", "says"),
    [
        ("exit 0", "printed nothing"),
        ("echo no libdcmi >&2; exit 127", "127.*\nno libdcmi"),
        ("kill -9 $$", "signal 9"),
    ],
)
def test_a_failing_tool_is_quoted(script, tmp_path, body, says):
    script("npu-smi", body)
    with pytest.raises(InfrastructureError, match=says):
        Ascend(tmp_path).devices()


def test_a_hanging_tool_is_ended_with_its_children(script, tmp_path, monkeypatch):
    os.mkfifo(tmp_path / "alive")
    alive = os.open(tmp_path / "alive", os.O_RDONLY | os.O_NONBLOCK)
    script("npu-smi", f"tail -f /dev/null > '{tmp_path}/alive' & wait")
    monkeypatch.setenv("CI_LIB_PROBE_TIMEOUT", "1")
    with pytest.raises(InfrastructureError, match=r"no answer in 1 s.*CI_LIB_PROBE_TIMEOUT"):
        Ascend(tmp_path).devices()
    assert select.select([alive], [], [], 30)[0], "the tool's child still holds the pipe"
    os.close(alive)


@pytest.mark.parametrize("timeout", ["soon", "0", "nan", "inf"])
def test_a_bad_probe_timeout(host, monkeypatch, timeout):
    monkeypatch.setenv("CI_LIB_PROBE_TIMEOUT", timeout)
    with pytest.raises(UsageError, match="number of seconds"):
        host().devices()


def test_device_nodes_without_the_tool(tools, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda *_, **__: None)
    ascend = Ascend(tmp_path)
    assert (ascend.is_present(), ascend.devices()) == (False, ())
    (tmp_path / "davinci3").touch()
    assert ascend.is_present()
    with pytest.raises(InfrastructureError, match="davinci3 exists, but npu-smi is not on PATH"):
        ascend.devices()


@pytest.mark.parametrize("version", ["8.2.RC1", "9.0.0-beta.2"])
def test_versions_in_both_layouts(host, version):
    ascend = host(cann=version)
    ascend.devices()
    versions = ascend.versions()
    assert versions["driver"]
    assert {versions[name] for name in ("cann", "cann.hccl", "cann.compiler", "cann.opp")} == {version}


def test_a_module_may_differ_from_its_cann_and_the_runtime_stands_in_for_a_lost_record(tmp_path):
    home = install_cann(tmp_path, "9.0.0")
    (home / "share/info/hccl/version.info").write_text("required_version=1\nVersion=9.0.1\n")
    next(home.glob("*-linux/*.info")).unlink()
    versions = cann.versions_in(home)
    assert (versions["cann"], versions["cann.hccl"]) == ("9.0.0", "9.0.1")


def test_the_install_that_the_environment_names_is_the_only_one(tools, tmp_path, monkeypatch):
    monkeypatch.setattr(cann, "_ROOTS", [str(tmp_path)])
    (tmp_path / "cann").symlink_to(install_cann(tmp_path, "8.5.0"))
    assert cann.cann_versions()["cann"] == "8.5.0"
    monkeypatch.setenv("ASCEND_HOME_PATH", str(tmp_path / "gone"))
    assert cann.cann_versions() == {}


def test_gang_env(tools, monkeypatch):
    assert Ascend().gang_env([10, 2], 20000, Path("/logs")) == {
        "ASCEND_RT_VISIBLE_DEVICES": "2,10",
        "HCCL_IF_BASE_PORT": "20000",
        "ASCEND_PROCESS_LOG_PATH": "/logs",
    }
    monkeypatch.setenv("HCCL_HOST_SOCKET_PORT_RANGE", "60000-60050")
    assert Ascend().gang_env([0], 20000, Path("/logs"))["HCCL_HOST_SOCKET_PORT_RANGE"] == "20000-20031"


def test_a_rank_table_reaches_tests_only_if_the_suite_sets_it(project, tmp_path):
    install_npu_smi(tmp_path / "Ascend/bin")
    suites = """
        version: 1
        suites:
          plain: {command: 'test -z "$RANK_TABLE_FILE"'}
          wanted: {command: 'test "$RANK_TABLE_FILE" = /hccl.json', env: {RANK_TABLE_FILE: "{env:RANK_TABLE_FILE}"}}
        workflows: {both: {stages: {first: {suite: plain}, second: {suite: wanted}}}}
        """
    project.write("pipelines/ci.yml", suites)
    env = {
        **environment(root=tmp_path / "Ascend"),
        "CI_LIB_LOCKS": str(tmp_path),
        "RANK_TABLE_FILE": "/hccl.json",
    }
    ran = project.run("run", "both", env=env)
    assert (ran.code, ran.output.count("tests do not get RANK_TABLE_FILE")) == (0, 1)
