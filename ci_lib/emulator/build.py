"""Builds a folder that is laid out like an install of CANN. No file in it records its own path."""

from __future__ import annotations

import hashlib
import importlib.util
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from ci_lib.emulator import cache, installed, npu_smi, symbols
from ci_lib.emulator.installed import TorchNpu
from ci_lib.model.errors import InfrastructureError, UsageError
from ci_lib.model.hardware.emulation import VARIABLE

SOURCES = Path(__file__).with_name("cann")
LIBRARY = "libemulated_cann.so"
# One library answers to the names of all those that torch_npu loads.
ALIASES = tuple(
    f"lib{name}.so"
    for name in (
        *("acl_op_compiler", "acl_tdt_channel", "ascend_hal", "ascend_ml", "ascend_protobuf", "ascendcl"),
        *(
            "ascendsk",
            "atb",
            "dcmi",
            "fmk_parser",
            "ge_runner",
            "graph",
            "hccl",
            "hcomm",
            "lcal",
            "msprofiler",
        ),
        *("ms_tools_ext", "mspti", "nnopbase", "opapi", "runtime", "shmem"),
    )
)
_OLDEST_GLIBC = "2.17"
_PACKAGES = ("runtime", "bisheng-compiler", "hccl", "ops-legacy", "oam-tools")
_CPP_DESTRUCTOR = re.compile(r"_Z\w+D[012]Ev")


def variables(home: Path, chip: str, inherited: Mapping[str, str]) -> dict[str, str]:
    """Return what makes a process use this folder, even if a real CANN has been set up."""

    def ahead_of(name: str, folder: Path, otherwise: str = "") -> str:
        entries = inherited.get(name, otherwise).split(os.pathsep)
        return os.pathsep.join([str(folder), *(entry for entry in entries if entry not in ("", str(folder)))])

    return {
        VARIABLE: chip,
        "PATH": ahead_of("PATH", home / "bin", os.defpath),
        "LD_LIBRARY_PATH": ahead_of("LD_LIBRARY_PATH", home / "lib64"),
        "ASCEND_HOME_PATH": str(home),
        "ASCEND_TOOLKIT_HOME": str(home),
        "ASCEND_OPP_PATH": str(home / "opp"),
        "ASCEND_CUSTOM_OPP_PATH": "",
        "TASK_QUEUE_ENABLE": "0",
    }


def find_or_build(torch_npu: TorchNpu, say: Callable[[str], None]) -> Path:
    def announce() -> None:
        _zig()  # no promise of a build that cannot start
        say(f"building the emulator for torch_npu {torch_npu.version}. This is needed only once.")

    return cache.find_or_make(_name_of(torch_npu), lambda home: _fill(home, torch_npu), announce)


def build_library(library: Path, torch_npu: TorchNpu, machine: str = "") -> None:
    wanted = symbols.wanted_by(_libraries(torch_npu))
    with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
        stubs = Path(scratch, "stubs.c")
        stubs.write_text('#include "cann.h"\n' + "".join(map(_stub, sorted(wanted))))
        compile_library(
            library,
            [*sorted(SOURCES.glob("*.c")), stubs],
            f'-DCANN_VERSION="{installed.cann_for(torch_npu.version)}"',
            f'-DDRIVER_VERSION="{npu_smi.DRIVER_VERSION}"',
            f"-DCHIP_COUNT={npu_smi.CHIP_COUNT}",
            machine=machine,
        )


def compile_library(library: Path, inputs: Iterable[Path], *options: str, machine: str = "") -> None:
    """The result runs on any processor of that kind, since a cache may be shared or put into an image."""
    target = f"{machine or platform.machine()}-linux-gnu.{_OLDEST_GLIBC}"
    flags = (
        "-shared",
        "-fPIC",
        "-O2",
        "-s",
        "-std=gnu11",
        "-fwrapv",
        "-fno-strict-aliasing",
        "-funwind-tables",
    )
    command = [_zig(), "cc", "-target", target, *flags, f"-I{SOURCES}", *options, *map(str, inputs)]
    with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
        done = subprocess.run(
            [*command, "-o", str(library), "-lpthread", "-ldl", "-lm"],
            env={"ZIG_GLOBAL_CACHE_DIR": scratch, **_zig_settings(), "ZIG_LOCAL_CACHE_DIR": scratch},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            check=False,
        )
    if done.returncode:
        said = done.stdout.decode(errors="replace").strip()[-2000:]
        raise InfrastructureError(
            f"The emulator could not be compiled. zig exited with {done.returncode}:\n{said}"
        )


def write_version_files(home: Path, cann: str) -> None:
    for folder in ("runtime", "compiler", "opp"):  # torch_npu looks for these
        (home / folder).mkdir()
    files = {f"share/info/{package}/version.info": f"Version={cann}\n" for package in _PACKAGES}
    files[f"{platform.machine()}-linux/ascend_toolkit_install.info"] = (
        f"package_name=Ascend-cann-toolkit\nversion={cann}\n"
    )
    for name, text in files.items():
        (home / name).parent.mkdir(parents=True)
        (home / name).write_text(text)


def _fill(home: Path, torch_npu: TorchNpu) -> None:
    (home / "lib64").mkdir()
    build_library(home / "lib64" / LIBRARY, torch_npu)
    for alias in ALIASES:
        (home / "lib64" / alias).symlink_to(LIBRARY)
    write_version_files(home, installed.cann_for(torch_npu.version))
    tool = home / "bin" / "npu-smi"
    tool.parent.mkdir()
    shutil.copyfile(npu_smi.__file__, tool.with_suffix(".py"))
    tool.write_text(f'#!/bin/sh\nexec {shlex.quote(_python())} -I -S "$0.py" "$@"\n')
    tool.chmod(0o755)


def _name_of(torch_npu: TorchNpu) -> str:
    """It changes with everything that goes into the folder."""
    programs = map(Path, (__file__, npu_smi.__file__, symbols.__file__))
    sources = [path.read_bytes() for path in (*programs, *sorted(SOURCES.glob("*.[ch]")))]
    libraries = [(path.name, path.stat().st_size) for path in _libraries(torch_npu)]
    facts = (sources, libraries, installed.cann_for(torch_npu.version), platform.machine(), _python())
    return f"{torch_npu.version}-{hashlib.sha256(repr(facts).encode()).hexdigest()[:16]}"


def _python() -> str:
    return os.path.realpath(sys.executable)


def _libraries(torch_npu: TorchNpu) -> list[Path]:
    patterns = ("*.so", "lib/*.so", "dynamo/torchair/core/*.so")
    return sorted(path for pattern in patterns for path in torch_npu.folder.glob(pattern))


def _stub(name: str) -> str:
    """It is weak, so a real function of the same name takes its place."""
    if _CPP_DESTRUCTOR.fullmatch(name):
        body = "return 0"  # it must not throw
    elif name.startswith("_Z"):
        body = f'throw_not_emulated("{"ATB" if "3atb" in name[:9] else "the graph engine"}")'
    else:
        body = f'return not_emulated("{name.removesuffix("GetWorkspaceSize")}")'
    return f'__attribute__((weak)) int stub_{name}(void) __asm__("{name}");\nint stub_{name}(void) {{ {body}; }}\n'


def _zig() -> str:
    spec = importlib.util.find_spec("ziglang")
    if spec is None or spec.origin is None:
        raise UsageError(
            "The emulator is built with the C compiler in the package ziglang, which `ci-lib[emulator]` includes. "
            f"Run: {installed.pip_install()} ziglang"
        )
    return str(Path(spec.origin).with_name("zig"))


def _zig_settings() -> dict[str, str]:
    """The compiler gets no other variable, since one such as CPATH would bring in the system's headers."""
    return {name: os.environ[name] for name in ("ZIG_GLOBAL_CACHE_DIR", "TMPDIR") if name in os.environ}
