"""What all nodes of a job must agree on."""

from __future__ import annotations

import contextlib
import hashlib
import os
from pathlib import Path

from ci_lib.model.hardware.devices import Machine
from ci_lib.model.suite import Suite
from ci_lib.supervisor.collect import Found

_SHOWN = ("ranks", "launch", "span_files", "reuse", "cold", "ignore_collectives")
_DIGESTED = ("commands", "env", "overrides")  # their text stays on its node


def of_machine(machine: Machine, suite: Suite) -> dict[str, str]:
    names = " and ".join(sorted({device.name for device in machine.devices}))
    return {
        "the backend": machine.backend,
        "the hardware": f"{len(machine.devices)} x {names}" if names else "",
        **machine.versions,
        **{f"the suite's `{name}`": str(getattr(suite, name) or "") for name in _SHOWN},
        **{
            f"the checksum of the suite's `{name}`": _digest(repr(getattr(suite, name)).encode())
            for name in _DIGESTED
        },
    }


def of_tests(found: Found) -> dict[str, str]:
    job, facts = found.job, {}
    if not job.suite.commands and job.suite.launch != "torchrun":  # whose ranks' tests are compared already
        for verdict in job.uncollected.values():
            facts[f"a problem with importing {verdict.test}"] = f"{verdict.outcome.value}: {verdict.message}"
        for test in found.tests:
            facts[f"the test {test.id}"] = f"marked {test.marks}" if test.marks else ""
    root, files = Path(job.spec.root), {Path(file) for file in job.collection.files}
    folders = {folder for file in files for folder in file.parents if folder.is_relative_to(root)}
    for file in sorted(files | {folder / "conftest.py" for folder in folders}):
        with contextlib.suppress(OSError):
            content = file.read_bytes().replace(b"\r\n", b"\n")
            facts[f"the file {os.path.relpath(file, root)}"] = f"checksum {_digest(content)}"
    return facts


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:12]
