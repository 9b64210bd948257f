"""What the emulator needs, how it is built, and where the build is kept."""

import multiprocessing
import os
import signal
import struct
import subprocess
import sys
import tempfile

import pytest

from ci_lib.emulator import build, cache, installed, symbols
from ci_lib.emulator.installed import TESTED, TorchNpu
from ci_lib.model.errors import InfrastructureError, UsageError
from tests.support import PATIENCE, REPOSITORY

FORK = multiprocessing.get_context("fork")


@pytest.mark.parametrize(
    ("versions", "accelerator", "says", "installs"),
    [
        ({}, "", "needs torch and torch_npu", "torch==2.13.0+cpu 'torch-npu==2.13.0.*'"),
        ({"torch": "2.9.0+cpu"}, "", "is not installed", "--no-deps 'torch-npu==2.9.0.*'"),
        ({"torch": "2.7.1", "torch_npu": "2.13.0"}, "", "not built for torch 2.7.1", "'torch-npu==2.7.1.*'"),
        ({"torch": "2.6.0", "torch_npu": "2.6.0"}, "", "needs torch 2.7.1 or later", "torch==2.13.0+cpu"),
        ({"torch": "2.8.0+cu128", "torch_npu": "2.8.0"}, "cuda", "a CUDA build", "torch==2.8.0+cpu"),
        ({"torch": "2.10.0a0+git12ab"}, "", "is not installed", "'torch-npu==2.10.0.*'"),
    ],
)
def test_what_is_missing_comes_with_its_command(versions, accelerator, says, installs):
    cause, command = installed.problem_with(versions, accelerator, "pip install").split("un: pip install ")
    assert says in cause
    assert installs in command


@pytest.mark.parametrize(
    ("torch", "torch_npu", "cann"), [("2.7.1", "2.7.1.post2", "8.5.0"), ("2.13.0+cpu", "2.13.0", "9.1.0")]
)
def test_a_pair_that_fits_gets_its_own_cann(torch, torch_npu, cann):
    assert installed.problem_with({"torch": torch, "torch_npu": torch_npu}, "", "pip install") == ""
    assert installed.cann_for(torch_npu) == cann


def test_the_emulator_goes_ahead_of_a_real_cann_once(tmp_path):
    real = {"PATH": "/real/bin", "LD_LIBRARY_PATH": "/real/lib64:", "ASCEND_HOME_PATH": "/real"}
    variables = build.variables(tmp_path, "A2", real)
    assert variables["LD_LIBRARY_PATH"] == f"{tmp_path}/lib64:/real/lib64"
    assert (variables["PATH"], variables["ASCEND_HOME_PATH"]) == (f"{tmp_path}/bin:/real/bin", str(tmp_path))
    assert build.variables(tmp_path, "A2", variables) == variables


# The cache


@pytest.fixture
def places(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return tmp_path / "cache/ci-lib/emulator", tmp_path / f"ci-lib-emulator-{os.geteuid()}"


def make_whole(folder):
    (folder / "whole").touch()


def test_runs_that_ask_at_once_share_one_build(places, tmp_path):
    all_have_asked = FORK.Barrier(3)

    def make(folder):
        (tmp_path / f"built-by-{os.getpid()}").touch()
        make_whole(folder)

    def ask():
        assert (cache.find_or_make("a", make, lambda: all_have_asked.wait(PATIENCE)) / "whole").exists()

    runs = [FORK.Process(target=ask) for _ in range(3)]
    for step in ("start", "join"):
        for run in runs:
            getattr(run, step)()
    assert [run.exitcode for run in runs] == [0] * 3
    assert len(list(tmp_path.glob("built-by-*"))) == 1
    assert cache.find_or_make("a", pytest.fail, pytest.fail) == places[0] / "a"


def test_a_killed_build_is_not_used_and_leaves_nothing(places):
    def die(folder):
        (folder / "half").touch()
        os.kill(os.getpid(), signal.SIGKILL)

    (killed := FORK.Process(target=cache.find_or_make, args=("a", die, list))).start()
    killed.join()
    assert list(places[0].rglob("half"))
    cache.find_or_make("a", make_whole, list)
    assert sorted(path.name for path in places[0].rglob("*")) == ["a", "whole"]


def test_a_user_with_no_cache_folder_gets_a_private_temporary_one(places, tmp_path):
    (tmp_path / "cache").touch()
    assert cache.find_or_make("a", make_whole, list) == places[1] / "a"
    places[1].chmod(0o777)  # then anyone could have put a library there
    with pytest.raises(InfrastructureError, match="Set XDG_CACHE_HOME"):
        cache.find_or_make("a", make_whole, list)


def test_a_cache_folder_that_a_group_shares_is_used(places):
    places[0].mkdir(parents=True)
    places[0].chmod(0o775)
    assert cache.find_or_make("a", make_whole, list) == places[0] / "a"


# The build


def test_a_missing_compiler_or_a_damaged_wheel_gets_one_message(places, tmp_path, monkeypatch):
    (tmp_path / "_C.so").write_text("cut short")
    with pytest.raises(UsageError, match="is damaged"):
        build.find_or_build(TorchNpu(tmp_path, TESTED), print)
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(UsageError, match=r"-m pip install ziglang$"):
        build.find_or_build(TorchNpu(tmp_path, TESTED), pytest.fail)


@pytest.mark.slow
def test_a_torch_that_would_crash_torch_npu_is_refused(standin, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(standin.folder() / "site")
    assert installed.find_torch_npu().version == TESTED
    (tmp_path / "torch/lib").mkdir(parents=True)
    (tmp_path / "other.c").write_text('const char *name(void) { return "__pybind11_internals_v4_gcc__"; }')
    build.compile_library(tmp_path / "torch/lib/libtorch_python.so", [tmp_path / "other.c"])
    (tmp_path / "torch/__init__.py").touch()
    (tmp_path / "torch/version.py").write_text(f"__version__ = '{TESTED}'")
    monkeypatch.delitem(sys.modules, "torch", raising=False)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(UsageError, match=r"another pybind11.*torch==2.13.0\+cpu"):
        installed.find_torch_npu()


@pytest.mark.slow
def test_every_function_that_torch_npu_names_is_there(standin):
    wanted = symbols.wanted_by([standin.folder() / "site/torch_npu/lib/libtorch_npu.so"])
    assert {"aclrtMemcpy", "HcclCommResume", "aclnnAdd", "aclnnAddGetWorkspaceSize"} <= wanted
    program = """if True:
        import ctypes, sys
        cann = ctypes.CDLL(sys.argv[1])
        cann.aclGetRecentErrMsg.restype = ctypes.c_char_p
        assert all(hasattr(cann, name) for name in sys.stdin.read().split())
        print(cann.aclnnAddGetWorkspaceSize(), cann.aclGetRecentErrMsg().decode())
    """
    command = [sys.executable, "-c", program, standin.folder() / "lib64" / build.LIBRARY]
    said = subprocess.check_output(command, input=" ".join(wanted), text=True)
    assert said == "500000 not emulated: aclnnAdd\n"


@pytest.mark.exhaustive
@pytest.mark.parametrize(("machine", "number"), [("x86_64", 62), ("aarch64", 183)])
def test_it_compiles_for_each_machine_with_no_other_program(standin, tmp_path, monkeypatch, machine, number):
    monkeypatch.setenv("PATH", "")
    build.build_library(tmp_path / "library", TorchNpu(standin.folder() / "site/torch_npu", TESTED), machine)
    assert struct.unpack_from("<H", (tmp_path / "library").read_bytes(), 18) == (number,)


@pytest.mark.slow
def test_a_shell_gets_emulated_chips(standin, tmp_path):
    script = f"""
        eval "$({sys.executable} -m ci_lib.emulator A2)" && npu-smi info -l &&
        {sys.executable} {REPOSITORY}/tests/emulator/samples/every_collective.py 3 {tmp_path}/store
    """
    env = {**os.environ, **standin.torch_npu_only()}
    said = subprocess.check_output(["sh", "-c", script], env=env, text=True, timeout=PATIENCE)
    assert said.split()[:4] == ["Total", "Count", ":", "8"]
