"""What every test of a job depends on: its settings, its machine and the installed packages.

Each is a digest, under a name that says what has changed.
"""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterable, Iterator
from dataclasses import fields
from pathlib import Path

from ci_lib.devices.families import FAMILIES
from ci_lib.linux import boot
from ci_lib.model import references
from ci_lib.model.batches import Batch
from ci_lib.model.hardware.devices import Machine
from ci_lib.model.ipc.protocol import Collection
from ci_lib.model.job_spec import JobSpec
from ci_lib.model.suite import SCHEDULING_FIELDS
from ci_lib.selection import log, rules
from ci_lib.selection.current import CurrentInputs, content_of, digest
from ci_lib.selection.traces import Entry

_WITHOUT_EFFECT = (*SCHEDULING_FIELDS, "overrides")  # `of_batch` has what the overrides set
# An interpreter, pytest or native code reads these, unseen.
_VARIABLES = (
    *("PYTHON[!PU]*", "PYTHONUTF8", "PYTEST_ADDOPTS", "PYTEST_PLUGINS", "PYTEST_DISABLE_*"),
    *("LD_*", "LANG", "LC_*", "TZ", "OMP_*", "MKL_*", "ATEN_*", "TORCH_*", "PYTORCH_*", "GLOO_*"),
    *(pattern for family in FAMILIES for pattern in family.native_variables),
)


def of_job(spec: JobSpec, machine: Machine, current: CurrentInputs) -> dict[str, str]:
    suite = spec.suite
    variables = (*_VARIABLES, *references.names_in(suite.values_of_env))  # tests read these under other names
    path = [
        entry for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry != boot.site_folder()
    ]
    values: dict[str, object] = {
        **{
            f"the suite's `{field.name}`": getattr(suite, field.name)
            for field in fields(suite)
            if field.name not in _WITHOUT_EFFECT
        },
        **{f"the variable {name}": current.state(f"{rules.VARIABLE} {name}") for name in variables},
        **{f"the version of {name}": version for name, version in machine.versions.items()},
        **dict(_packages()),
        "the variable PYTHONPATH": path,
        "the interpreter": sys.version,
        "the cell": spec.cell,
        "the machine's kind": (
            machine.backend,
            [device.name for device in machine.devices],
            os.uname().machine,
        ),
        "ci-lib": [content_of(str(file)) for file in sorted(_own_sources())],
    }
    return {name: digest(current.without_root(repr(value))) for name, value in values.items()}


def of_collection(collection: Collection, entries: Iterable[Entry], current: CurrentInputs) -> dict[str, str]:
    """The session that collects all files passes these on to the sessions of single files."""
    paths = sorted({entry.detail for entry in entries if entry.kind == log.COLLECTED})
    folders = (os.path.realpath(folder) for path in paths for folder in path.split("\n"))
    values = {
        "pytest's configuration": (collection.rootdir, collection.inifile),
        "the project's part of sys.path": list(dict.fromkeys(filter(current.is_in_project, folders))),
    }
    return {name: digest(current.without_root(repr(value))) for name, value in values.items()}


def of_batch(batch: Batch) -> str:
    kinds = {
        (
            (case.style.value, case.processes, case.devices, case.timeout, case.env),
            (case.xfail, case.inputs, case.expect_deaths, case.ignore_collectives, case.ignore_races),
        )
        for case in batch
    }
    return repr(sorted(map(repr, kinds)))


def _own_sources() -> Iterator[Path]:
    return (file for file in boot.PACKAGE.rglob("*") if file.suffix in (".py", ".c", ".h"))


def _packages() -> Iterator[tuple[str, object]]:
    for folder in map(Path, log.package_folders()):
        unlisted = {entry.name for entry in folder.iterdir()} - {"__pycache__"}
        for info in sorted(folder.glob("*.dist-info")):
            with contextlib.suppress(OSError):
                lines = (info / "RECORD").read_text(errors="replace").splitlines()
                # Scripts name their interpreter, and a project's own version often names its commit.
                files = [line for line in lines if not line.startswith(("..", "__editable__", info.name))]
                unlisted -= {info.name, *(line.partition(",")[0].partition("/")[0] for line in lines)}
                hashed = sorted(line for line in files if not line.endswith(",,") and ".pth," not in line)
                name = info.name.partition("-")[0]
                yield f"the package {name}", (digest(hashed), content_of(str(info / "entry_points.txt")))
        paths = sorted(file.read_text(errors="replace") for file in folder.glob("*.pth") if file.is_file())
        yield f"a .pth file in {folder.name}", paths
        for name in sorted(name for name in unlisted if not name.endswith(".pth")):
            below = [folder / name, *sorted((folder / name).rglob("*"))]
            yield (
                f"the package {name}",
                [content_of(str(file), 1 << 16) for file in below if "__pycache__" not in file.parts],
            )
