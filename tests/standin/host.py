"""What a real Ascend host has besides its libraries: npu-smi, a CANN folder and their variables.

The built folder is laid out like /usr/local/Ascend, so that an image can put it there.
"""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path

from ci_lib.emulator import npu_smi
from ci_lib.emulator.build import write_version_files
from tests.standin.build import folder

DEFAULT_CANN = "9.0.0"

_SET_ENV = """\
# Source this from bash. It finds the install from its own place, so the folder can be moved.
export ASCEND_HOME_PATH="$(dirname "$(readlink -f "${{BASH_SOURCE[0]}}")")"
export ASCEND_TOOLKIT_HOME="$ASCEND_HOME_PATH" ASCEND_OPP_PATH="$ASCEND_HOME_PATH/opp" STANDIN_CANN={version}
export LD_LIBRARY_PATH="$ASCEND_HOME_PATH/{root}/lib64${{LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}}"
export PATH="$ASCEND_HOME_PATH/{root}/bin:$PATH"
"""


def environment(
    chips: int = 8,
    name: str = "Ascend910B3",
    cann: str = DEFAULT_CANN,
    *,
    first_chip: int = 0,
    busy: Iterable[int] | Path = (),
    unhealthy: Iterable[int] | Path = (),
    full: Iterable[int] | Path = (),
    smi: str = "",
    log: Path | None = None,
    refusals: int = 0,
    late_frees: int = 0,
    wrong_sum_on: int | None = None,
    open_error: int = 0,
    no_fork: bool = False,
    root: Path | None = None,
) -> dict[str, str]:
    """Return the variables to add to os.environ for a child that is to see a stand-in host.

    first_chip     the physical id of logical chip 0, as in a container that has some of a host's chips
    busy           logical ids that npu-smi shows a process on, or a file of them that a test may rewrite
    unhealthy      the same, for chips in Critical health
    full           the same, for chips whose memory is in use by no process
    smi            a fault of npu-smi: "garbled", "hang", "held" (by another container) or "no-board"
    log            a file for `openings`; with it, npu-smi also shows the chips that are really open as busy
    refusals       with `log`: how many openings a chip refuses after a process has ended without finalising it
    late_frees     with `log`: how many times npu-smi still shows that process's memory
    wrong_sum_on   the rank that gets one element of each float32 all_reduce wrong
    open_error     the Ascend error code with which opening a chip fails
    no_fork        opening a chip fails in a process forked after torch_npu was imported
    """
    root = root or folder()
    home = install_cann(root, cann)
    return {
        "PATH": _prepend("PATH", root / "bin"),
        "PYTHONPATH": _prepend("PYTHONPATH", root / "site"),
        "LD_LIBRARY_PATH": _prepend("LD_LIBRARY_PATH", root / "lib64"),
        "ASCEND_HOME_PATH": str(home),
        "ASCEND_OPP_PATH": str(home / "opp"),
        "STANDIN_CANN": cann,
        "STANDIN_CHIPS": str(chips),
        "STANDIN_NAME": name,
        "STANDIN_FIRST_CHIP": str(first_chip),
        "STANDIN_BUSY": _ids(busy),
        "STANDIN_UNHEALTHY": _ids(unhealthy),
        "STANDIN_FULL": _ids(full),
        "STANDIN_REFUSALS": str(refusals),
        "STANDIN_LATE_FREES": str(late_frees),
        "STANDIN_SMI": smi,
        "STANDIN_LOG": str(log.resolve()) if log else "",
        "STANDIN_WRONG_SUM": "" if wrong_sum_on is None else str(wrong_sum_on),
        "STANDIN_OPEN_ERROR": str(open_error),
        "STANDIN_NO_FORK": str(int(no_fork)),
    }


def torch_npu_only() -> dict[str, str]:
    """Return the variables of a user who has installed torch_npu and has no CANN, for `--emulate`."""
    return {"PYTHONPATH": _prepend("PYTHONPATH", folder() / "site")}


def install_npu_smi(bin_folder: Path) -> None:
    """It needs no build, so a test of the probes alone can put it in a folder of its own."""
    bin_folder.mkdir(parents=True, exist_ok=True)
    sources = {"emulated_npu_smi.py": npu_smi.__file__, "npu-smi": Path(__file__).with_name("npu_smi.py")}
    for name, source in sources.items():
        draft = bin_folder / f".{name}.{os.getpid()}"
        shutil.copyfile(source, draft)
        draft.chmod(0o755)
        draft.replace(bin_folder / name)


def install_cann(root: Path, version: str) -> Path:
    """Lay out the version files of that release, unless they are there. Return its ASCEND_HOME_PATH."""
    is_old = tuple(map(int, version.split(".")[:2])) < (8, 5)
    home = root / (f"ascend-toolkit/{version}" if is_old else f"cann-{version}")
    if home.is_dir():
        return home
    home.parent.mkdir(parents=True, exist_ok=True)
    # Tests that run at once may ask for the same release, so it appears whole or not at all.
    with tempfile.TemporaryDirectory(dir=home.parent) as scratch:
        draft = Path(scratch, "home")
        draft.mkdir()
        write_version_files(draft, version)
        (draft / "set_env.sh").write_text(_SET_ENV.format(version=version, root=os.path.relpath(root, home)))
        if is_old:
            shutil.rmtree(draft / "share")
            modules = ("runtime", "compiler", "hccl", "opp", "toolkit")
            lines = (f"{name}_running_version=[1.0.0.0.1:{version}]\n" for name in modules)
            (draft / "version.cfg").write_text("".join(lines))
        try:
            draft.rename(home)
        except OSError:
            if not home.is_dir():
                raise
    return home


def select_cann(root: Path, version: str) -> None:
    """Point the paths that name no version at this release."""
    home = install_cann(root, version)
    (root / "ascend-toolkit").mkdir(exist_ok=True)
    links = {"cann": home, "ascend-toolkit/latest": home, "ascend-toolkit/set_env.sh": home / "set_env.sh"}
    for name, target in links.items():
        draft = (root / name).with_name(f".link.{os.getpid()}")
        draft.symlink_to(os.path.relpath(target, draft.parent))
        draft.replace(root / name)


def _prepend(variable: str, path: Path) -> str:
    return os.pathsep.join(filter(None, (str(path), os.environ.get(variable))))


def _ids(chips: Iterable[int] | Path) -> str:
    return f"@{chips.resolve()}" if isinstance(chips, Path) else ",".join(map(str, chips))
