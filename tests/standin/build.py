"""Installs torch_npu into site/, and puts the emulator and our faults into lib64/. No file records its own path."""

from __future__ import annotations

import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from ci_lib.emulator import build as emulator
from ci_lib.emulator.installed import TESTED, TorchNpu

# Installed without dependencies, so that the interpreter's own torch and numpy serve.
PACKAGES = (f"torch-npu=={TESTED}", "protobuf", "pyyaml")

_HERE = Path(__file__).parent
_FAULTS = sorted((_HERE / "faults").iterdir())
_LIBRARY = "libcann_standin.so"


def folder() -> Path:
    return Path(os.environ.get("CI_LIB_STANDIN") or _HERE.parents[1] / ".cache/standin").resolve()


def is_installed() -> bool:
    """Return whether the folder has torch_npu for this Python. The rest can be built without a download."""
    return _is_current(folder() / "site", _wheels())


def build(root: Path) -> None:
    root.mkdir(parents=True, exist_ok=True)
    with open(root / ".lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        _refresh(root / "site", _wheels(), _install)
        home = emulator.find_or_build(TorchNpu(root / "site/torch_npu", TESTED), _say)
        sources = hashlib.sha256(b"".join(path.read_bytes() for path in (Path(__file__), *_FAULTS)))
        _refresh(root / "lib64", f"{home.name} {sources.hexdigest()}", lambda lib: _compile(lib, home))


def _wheels() -> str:
    return " ".join((*PACKAGES, sysconfig.get_config_var("SOABI")))


def _is_current(part: Path, stamp: str) -> bool:
    return (part / ".stamp").is_file() and (part / ".stamp").read_text() == stamp


def _refresh(part: Path, stamp: str, make) -> None:
    if not _is_current(part, stamp):
        _say(f"building {part}")
        shutil.rmtree(part, ignore_errors=True)
        make(part)
        (part / ".stamp").write_text(stamp)


def _install(site: Path) -> None:
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", site, *PACKAGES]
    subprocess.run(pip, check=True)


def _compile(lib: Path, home: Path) -> None:
    """Every library's name leads to the faults. What they do not define is found in the emulator behind them."""
    lib.mkdir()
    shutil.copy(home / "lib64" / emulator.LIBRARY, lib)
    sources = [path for path in _FAULTS if path.suffix == ".c"]
    emulator.compile_library(lib / _LIBRARY, sources, f"-L{lib}", "-lemulated_cann")
    for alias in emulator.ALIASES:
        (lib / alias).symlink_to(_LIBRARY)


def _say(text: str) -> None:
    print(text, file=sys.stderr)
