"""Installs torch_npu into site/ and compiles the libraries into lib64/. No file records its own path."""

from __future__ import annotations

import fcntl
import hashlib
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Callable

# Installed without dependencies, so that the interpreter's own torch and numpy serve.
PACKAGES = ("torch-npu==2.13.0", "protobuf", "pyyaml")

_HERE = Path(__file__).parent
_SOURCES = sorted((_HERE / "cann").iterdir())
_LIBRARY = "libcann_standin.so"
_ALIASES = (
    "acl_op_compiler acl_tdt_channel ascend_hal ascend_protobuf ascendcl fmk_parser ge_runner graph "
    "hccl hcomm opapi"
)
# What the wheel expects of CANN: its C interfaces, the graph engine's C++ and the bounded string functions.
_CANN_SYMBOL = re.compile(r"acl\w+|rt[A-Z]\w+|Hccl\w+|Msprof\w+|_ZNK?2ge\w+|[a-z]+_s")
_STUB = """\
int {0}(void) {{ fputs("the CANN stand-in lacks {0}\\n", stderr); return 207000; /* not supported */ }}
"""


def folder() -> Path:
    return Path(os.environ.get("CI_LIB_STANDIN") or _HERE.parents[1] / ".cache/standin").resolve()


def is_built(root: Path | None = None) -> bool:
    """Return whether the folder is there, and was built from these sources for this Python."""
    return all(_is_current((root or folder()) / name, stamp) for name, stamp, _ in _parts())


def build(root: Path) -> None:
    root.mkdir(parents=True, exist_ok=True)
    with open(root / ".lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        for name, stamp, make in _parts():
            if not _is_current(root / name, stamp):
                print(f"Building {root / name}", file=sys.stderr)
                shutil.rmtree(root / name, ignore_errors=True)
                make(root / name)
                (root / name / ".stamp").write_text(stamp)


def _parts() -> list[tuple[str, str, Callable[[Path], None]]]:
    wheels = " ".join((*PACKAGES, sysconfig.get_config_var("SOABI")))
    sources = hashlib.sha256(b"".join(path.read_bytes() for path in (Path(__file__), *_SOURCES))).hexdigest()
    return [("site", wheels, _install), ("lib64", f"{wheels} {sources}", _compile)]


def _is_current(part: Path, stamp: str) -> bool:
    return (part / ".stamp").is_file() and (part / ".stamp").read_text() == stamp


def _install(site: Path) -> None:
    _run(sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", site, *PACKAGES)


def _compile(lib: Path) -> None:
    """Build one shared object under every library's name. What the sources lack gets a stub that fails aloud."""
    # The ATB plugin needs another product, and is loaded only on demand.
    wheel = [path for path in (lib.parent / "site/torch_npu").rglob("*.so") if "atb" not in path.name]
    gcc = ("gcc", "-O2", "-Wall", "-fPIC")
    lib.mkdir()
    with tempfile.TemporaryDirectory() as scratch:
        _run(*gcc, "-c", *(path for path in _SOURCES if path.suffix == ".c"), cwd=scratch)
        objects = sorted(Path(scratch).glob("*.o"))
        missing = _symbols("-D", "--undefined-only", *wheel) - _symbols("-D", "--defined-only", *wheel)
        missing -= _symbols("--defined-only", *objects)
        stubs = Path(scratch, "stubs.c")
        bodies = (_STUB.format(name) for name in sorted(missing) if _CANN_SYMBOL.fullmatch(name))
        stubs.write_text("#include <stdio.h>\n" + "".join(bodies))
        _run(*gcc, "-shared", "-o", lib / _LIBRARY, *objects, stubs, "-lm")
    for alias in _ALIASES.split():
        (lib / f"lib{alias}.so").symlink_to(_LIBRARY)


def _symbols(*arguments: str | Path) -> set[str]:
    return {line.split()[0] for line in _run("nm", "--portability", *arguments).splitlines() if line}


def _run(*argv: str | Path, cwd: str | None = None) -> str:
    if not shutil.which(argv[0]):
        sys.exit(f"The stand-in needs {argv[0]}. Install gcc and binutils.")
    done = subprocess.run(argv, cwd=cwd, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(map(str, argv))} failed:\n{done.stdout}{done.stderr}")
    return done.stdout
