"""Our rules against the real torch_npu, and the stand-in host that it runs on."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from ci_lib.devices.ascend.error_codes import explain
from ci_lib.devices.ascend.family import Ascend
from ci_lib.devices.names import KNOWN, matches
from tests.support import REPOSITORY

# torch_npu keeps the first name that it sees, so each chip gets a process.
pytestmark = pytest.mark.slow

ASK_SUPPORTED_DEVICES = """
import json, multiprocessing, os, sys, unittest
from torch_npu.testing.common_utils import SupportedDevices

def runs(pattern):
    try:
        return SupportedDevices([pattern])(lambda self: True)(None)
    except unittest.SkipTest:
        return False

def ask(chip):
    os.environ["STANDIN_NAME"] = chip
    try:
        return chip, [pattern for pattern in patterns if runs(pattern)]
    except RuntimeError:
        return chip, None

chips, patterns = json.loads(sys.argv[1])
with multiprocessing.get_context("fork").Pool(2, maxtasksperchild=1) as pool:
    print(json.dumps(dict(pool.map(ask, chips, chunksize=1))))
"""
HOLD_A_CHIP = (
    "import ctypes; assert not ctypes.CDLL('libascendcl.so').aclrtSetDevice(0); print(flush=True); input()"
)


def python(variables, *arguments):
    env = {**os.environ, **variables}
    return subprocess.run([sys.executable, *arguments], env=env, capture_output=True, text=True, timeout=300)


def exercise(standin, tmp_path, ranks, **options):
    program = REPOSITORY / "tests/emulator/samples/every_collective.py"
    return python(standin.environment(**options), program, str(ranks), tmp_path / "store")


def test_device_gates_agree_with_supported_devices(standin):
    models = "910A 910B 910P 910_93 950 310P 310B 910C 910_ 910_95 950P 950D"
    patterns = ["Ascend" + model for model in models.split()]
    done = python(standin.environment(), "-c", ASK_SUPPORTED_DEVICES, json.dumps([KNOWN, patterns]))
    assert done.returncode == 0, done.stderr
    theirs = {chip: passed for chip, passed in json.loads(done.stdout).items() if passed is not None}
    assert set(KNOWN) - set(theirs) <= {"Ascend910_9361", "Ascend910_9363"}
    assert theirs == {chip: [pattern for pattern in patterns if matches(pattern, chip)] for chip in theirs}


@pytest.mark.parametrize(
    ("ranks", "name", "cann"), [(2, "Ascend910B3", "9.0.0"), (4, "Ascend910_9391", "8.3.RC1")]
)
def test_every_collective(standin, tmp_path, ranks, name, cann):
    done = exercise(standin, tmp_path, ranks, name=name, cann=cann, first_chip=4, log=tmp_path / "log")
    assert done.returncode == 0, done.stderr
    assert sorted(opening.chip for opening in standin.openings(tmp_path / "log")) == list(range(4, 4 + ranks))


def test_a_seeded_wrong_sum_shows(standin, tmp_path):
    done = exercise(standin, tmp_path, 2, wrong_sum_on=1)
    assert done.returncode == 1
    assert "Mismatched elements: 1 /" in done.stderr


def test_a_code_in_a_real_traceback_is_explained(standin, tmp_path):
    explanation = explain(exercise(standin, tmp_path, 2, no_fork=True).stderr)
    assert "507899" in explanation.line
    assert explanation.infrastructure


def test_the_log_shows_who_shares_a_chip_and_a_killed_process_lets_go(standin, tmp_path, monkeypatch):
    for name, value in standin.environment(log=tmp_path / "log").items():
        monkeypatch.setenv(name, value)

    def hold():
        env = {**os.environ, **Ascend().gang_env([5], 20000, tmp_path)}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        process = subprocess.Popen([sys.executable, "-c", HOLD_A_CHIP], env=env, **pipes)
        assert process.stdout.readline()
        return process

    with hold() as first, hold() as second:
        assert [device.id for device in Ascend().devices() if device.busy] == [5]
        first.kill()
        second.kill()
    with hold() as third:
        third.kill()
    assert [(o.chip, o.pid, o.base_port, o.shared_with) for o in standin.openings(tmp_path / "log")] == [
        (5, first.pid, 20000, 0),
        (5, second.pid, 20000, first.pid),
        (5, third.pid, 20000, 0),
    ]


def test_the_built_folder_can_be_moved(standin, tmp_path):
    moved = tmp_path / "Ascend"
    shutil.copytree(standin.folder(), moved, symlinks=True, ignore=shutil.ignore_patterns("site", "tmp*"))
    script = f"""
        source {moved}/ascend-toolkit/set_env.sh && npu-smi info && cat $ASCEND_HOME_PATH/*-linux/*.info &&
        python3 -c 'import ctypes; ctypes.CDLL("libhccl.so"); print(open("/proc/self/maps").read())'
    """
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.defpath}"
    output = subprocess.check_output(["bash", "-c", script], env={"PATH": path}, text=True)
    assert "910B3" in output
    assert "package_name=Ascend-cann-toolkit" in output
    assert f"{moved}/lib64/libcann_standin.so" in output


def test_a_combined_backend_reduces_tensors_on_the_chip_and_on_the_cpu(project, npus):
    npus()
    project.write(
        "test_both.py",
        """
        import pytest, torch

        @pytest.mark.ranks(2)
        @pytest.mark.requires(backend="hccl")
        def test_sums(world):
            for device in ("cpu", world.device):
                torch.distributed.all_reduce(total := torch.ones(1).to(device))
                assert total.item() == 2
        """,
    )
    ran = project.run("test", "test_both.py", "--backend", "cpu:gloo,npu:hccl")
    assert (ran.code, ran.outcomes) == (0, {"test_sums": "passed"})
