"""A host that others use too, on a stand-in that keeps CANN's rules about masks, logs and giving chips back."""

import json
import os
import re
import socket
import subprocess

import pytest

from tests.supervisor.chips import chips_of, hold, run_collectives, run_shipped

pytestmark = pytest.mark.slow

NAMING_CHIPS = """
    import os, subprocess, sys, pytest, torch

    MASK = "ASCEND_RT_VISIBLE_DEVICES"
    USE = "import torch; [torch.ones(1).to(f'npu:{i}') for i in (0, 1)]"
    CHILD = f"{USE}; import os; assert os.environ['{MASK}'] == '0,1'"

    @pytest.mark.ranks(2)
    def test_beside(world):
        torch.distributed.all_reduce(torch.ones(1).to(world.device))

    def test_subprocess():
        subprocess.run([sys.executable, "-c", CHILD], env={**os.environ, MASK: "0,1"}, check=True)

    def test_shell_line():
        subprocess.run(f'{MASK}=0,1 {sys.executable} -c "{CHILD}"', shell=True, check=True)

    def test_shell_script(tmp_path):
        (tmp_path / "s.sh").write_text(f'export {MASK}=0,1\\n{sys.executable} -c "{CHILD}"')
        subprocess.run(["sh", tmp_path / "s.sh"], check=True)

    def test_environ(monkeypatch):
        monkeypatch.setenv(MASK, "0,1")
        assert os.environ[MASK] == os.getenv(MASK) == "0,1"
        exec(USE)
"""


@pytest.fixture
def log(project):
    return project.scratch / "chips.log"


def test_hccl_2rank_finalises_every_chip_also_after_a_killed_run(project, npus, standin, log):
    npus(chips=2, log=log, refusals=1, late_frees=3)
    killed = hold(project, "killed", 2)
    chips_of(project, "killed")
    killed.kill()
    project.close()
    before = len(standin.openings(log))

    ran = run_collectives(project)
    assert (ran.code, set(ran.outcomes.values())) == (0, {"passed"})
    assert "hccl on 2 x Ascend910B3" in ran.output
    assert not re.search("cold|FLAKY", ran.output)
    later = standin.openings(log)[before:]
    assert len(later) > 2 * len(ran.outcomes)
    assert any(one.was_refused for one in later)
    assert not any(one.found_memory for one in later)
    assert all(one.is_finalised for one in later if not one.was_refused)


def test_a_killed_gang_costs_the_next_test_nothing(project, npus, standin, log):
    npus(chips=1, log=log, refusals=2, late_frees=2)
    project.write(
        "test_a.py",
        """
        import os, pytest, torch
        def test_dies(): torch.ones(1).npu(); os.kill(os.getpid(), 9)
        def test_next(): torch.ones(1).npu()
        @pytest.mark.ranks(1)
        def test_marked(world): pass
        """,
    )
    ran = project.run("test", "test_a.py", "--jobs", "1")
    assert ran.outcomes == {"test_dies": "error", "test_next": "passed", "test_marked": "passed"}
    assert "flaky" not in ran.output
    attempts = ran.cases["test_next"].element.findtext("system-out")
    assert attempts.count("set aside, since a killed process had not left") == 2
    seen = [(one.was_refused, one.found_memory, one.is_finalised) for one in standin.openings(log)]
    assert seen[1:] == [(False, False, False), *[(True, False, False)] * 2, *[(False, False, True)] * 2]


def test_the_words_of_a_taken_chip_excuse_no_failure(project, npus):
    npus(chips=1)
    project.write(
        "test_a.py",
        """
        import os
        def test_a():
            os.mkdir("once")
            raise RuntimeError("error code is 507033")
        """,
    )
    assert "507033" in project.run("test", "test_a.py").cases["test_a"].message


def test_a_chip_that_stays_taken_is_the_machines_fault(project, npus):
    npus(chips=1, open_error=507033)
    project.write("test_a.py", "import pytest\n@pytest.mark.ranks(1)\ndef test_a(world): pass")
    ran = project.run("test", "test_a.py", "--device-wait", "2")
    assert ran.code == 3
    assert "Ascend error 507033" in ran.cases["test_a"].text


def test_three_runs_that_name_chips_0_and_1_keep_to_their_leases(project, npus, standin, log):
    npus(chips=8, log=log, busy=[0], full=[1])
    project.write("test_a.py", NAMING_CHIPS)
    processes = [project.start("test", "test_a.py", "--ranks", "2") for _ in range(3)]
    for ran in map(project.finish, processes):
        assert (ran.code, list(ran.outcomes.values())) == (0, ["passed"] * 5)
    openings = standin.openings(log)
    assert len(openings) >= 3 * 5 * 2
    assert not [one for one in openings if one.shared_with or one.chip < 2 or not one.is_finalised]


def test_other_programs_get_the_lease_and_a_mask_beyond_it_fails(project, npus):
    npus(chips=4, busy=[0])
    project.write(
        "test_a.py",
        """
        import os, subprocess, pytest, torch
        MASK = "ASCEND_RT_VISIBLE_DEVICES"
        def seen(command, **options): return subprocess.check_output(command, text=True, **options).strip()

        def test_programs(monkeypatch, capfd):
            assert seen(["printenv", MASK], env={MASK: "1"}) == "3"
            assert seen(["printenv", MASK], env={}) == "2,3"
            assert seen(f"true; export {MASK}='0'; printenv {MASK}", shell=True) == "2"
            assert seen(["bash", "-c", f"A=1 {MASK}=0,1 printenv {MASK}"]) == "2,3"
            assert seen(["env", f"{MASK}=1", "printenv", MASK]) == "3"
            assert seen(f"echo {MASK}=0", shell=True) == f"{MASK}=0"
            os.system(f"{MASK}=1 printenv {MASK}")
            assert capfd.readouterr().out == "3\\n"
            monkeypatch.delenv(MASK)
            assert MASK not in os.environ and seen(["printenv", MASK]) == "2,3"

        def test_beyond(monkeypatch):
            monkeypatch.setenv(MASK, "0,1,4")

        def test_bad_mask(monkeypatch):
            monkeypatch.setenv(MASK, "1,0")
            torch.ones(1).npu()
        """,
    )
    ran = project.run("test", "test_a.py", "--ranks", "2")
    assert ran.code == 1
    assert ran.outcomes == {"test_programs": "passed", "test_beyond": "failure", "test_bad_mask": "failure"}
    assert "ASCEND_RT_VISIBLE_DEVICES=0,1,4" in ran.cases["test_beyond"].message
    assert "requires(devices=5)" in ran.cases["test_beyond"].text
    assert ran.cases["test_bad_mask"].element[0].get("type") != "infrastructure"


@pytest.mark.parametrize("how", ["preload", "library"])
def test_an_import_that_fixes_the_mask_moves_no_gang(project, npus, standin, log, how):
    npus(chips=4, log=log)
    site = project.scratch / "site-packages"
    site.mkdir()
    (site / "asks.py").write_text("import time, torch, torch_npu\ntorch_npu._C._npu_getDeviceCount()")
    project.env["PYTHONPATH"] += f":{site}"
    project.write(
        "test_a.py",
        """
        import os, asks, pytest, torch
        @pytest.mark.ranks(1)
        @pytest.mark.parametrize("turn", range(2))
        def test_a(world, turn, record_property):
            record_property("mask", os.environ["ASCEND_RT_VISIBLE_DEVICES"])
        """,
    )
    ran = project.run("test", "test_a.py", *(["--preload", "asks"] if how == "preload" else []))
    assert ran.code == 0
    assert ("starting cold" in ran.output) == (how == "preload")
    masks = [case.element.find(".//property[@name='mask']").get("value") for case in ran.cases.values()]
    assert len(set(masks)) == 2
    assert sorted(str(one.chip) for one in standin.openings(log)[-2:]) == sorted(masks)


@pytest.mark.parametrize("options", [[], ["--cold"]], ids=["warm", "cold"])
def test_a_failure_keeps_its_own_device_log_and_says_where_it_ran(project, npus, options):
    npus(chips=2, first_chip=4)
    project.write(
        "test_a.py",
        """
        import ctypes, os, pytest
        @pytest.mark.ranks(1)
        @pytest.mark.parametrize("name", ["fine", "port"])
        def test_a(world, name):
            ctypes.CDLL("libascendcl.so").log_error(f"{name}: listen on specific port[16666] fail.".encode())
            if name == "port": os.kill(os.getpid(), 9)
        """,
    )
    git = ["git", "-C", project.folder, "-c", "user.name=ci", "-c", "user.email=ci@localhost"]
    for words in (["init", "-q"], ["commit", "-qm", "Start", "--allow-empty"]):
        subprocess.run([*git, *words], check=True)
    commit = subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()

    text = project.run("test", "test_a.py", *options).cases["test_a[port]"].text
    (job,) = project.folder.glob("ci-results/*/test")
    (kept,) = job.glob("logs/*.device/**/*.log")
    assert str(kept.relative_to(job)) in text
    assert "Ascend error EI0020" in text
    for shown in (text, kept.read_text()):
        assert "port: listen" in shown
        assert "fine: listen" not in shown
    chip = int(
        re.search(rf"It ran on chip ([45]) of {socket.gethostname()}, at commit {commit[:12]}", text)[1]
    )

    project.run("report")
    report = json.loads((project.folder / "ci-results/report.json").read_text())
    (stored,) = report["suites"][0]["jobs"]
    assert (stored["hosts"], stored["commits"]) == ([socket.gethostname()], [commit])
    assert stored["failed_on"] == {"test_a.py::test_a[port]": {"host": socket.gethostname(), "chips": [chip]}}


def test_an_ordinary_user_gets_a_private_network(project, npus):
    npus(chips=1)
    project.write("test_a.py", "import socket\ndef test_a(): assert socket.if_nameindex()[0] == (1, 'lo')")
    project.write("pipelines/ci.yml", "version: 1\nsuites: {s: {tests: test_a.py, private_network: true}}")
    under = () if os.getuid() else ("setpriv", "--bounding-set=-sys_admin")  # as little as any user has
    assert project.run("run", "s", under=under).code == 0
    refused = project.run("run", "s", under=under, env={"ASCEND_COREDUMP_SIGNAL": "all"})
    assert refused.code == 2
    assert "has started a thread" in refused.output


def test_the_silent_check_suite_fails_when_the_check_never_runs(project, npus):
    npus(chips=2)
    assert run_shipped(project, "silent-check").code == 0
    project.write(
        "tests/suites/silent_check/conftest.py",
        "import torch, torch_npu\ntorch_npu._C._npu_set_call_state = lambda state: None",
    )
    ran = run_shipped(project, "silent-check")
    assert ran.code == 1
    assert "check did not run" in ran.cases["test_broadcast_while_the_check_watches[float32]"].message
