"""What all nodes of a job must agree on."""

from __future__ import annotations

import contextlib
import hashlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from ci_lib import __version__
from ci_lib.linux.boot import PACKAGE
from ci_lib.model.errors import Exit
from ci_lib.model.hardware.devices import Machine
from ci_lib.model.nodes import Node, NodeError
from ci_lib.model.suite import Suite

if TYPE_CHECKING:
    from ci_lib.supervisor.collect import Found

_SHOWN = ("ranks", "launch", "span_files", "reuse", "cold", "ignore_collectives")
_DIGESTED = ("commands", "env", "overrides")  # their text stays on its node
_MOST_DIFFERENCES = 20


def of_installation(node_count: int, commit: str) -> dict[str, str]:
    """Two commits of ci-lib may have one version, so its code is compared too."""
    code = b"".join(file.read_bytes() for file in sorted(PACKAGE.rglob("*.py")))
    facts = {"ci-lib": f"{__version__} (checksum {_digest(code)})", "the number of nodes": str(node_count)}
    return {**facts, "the commit": commit} if commit else facts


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


def compare(first: Node, ours: Mapping[str, str], other: Node, theirs: Mapping[str, str]) -> NodeError | None:
    """Return the error that lists the differences, if there are any."""
    lines = list(_differences(first, ours, other, theirs))
    if not lines:
        return None
    if len(lines) > _MOST_DIFFERENCES:
        lines[_MOST_DIFFERENCES:] = [f"and {len(lines) - _MOST_DIFFERENCES} more"]
    lines.append("Give every node the same checkout, environment and command.")
    return NodeError(f"{other} differs from {first}: " + "\n".join(lines), Exit.USAGE)


def _differences(
    first: Node, ours: Mapping[str, str], other: Node, theirs: Mapping[str, str]
) -> Iterator[str]:
    """Values are compared up to a colon, after which they may say more."""
    for name in dict.fromkeys((*ours, *theirs)):
        if name not in ours or name not in theirs:
            owner, value = (first, ours[name]) if name in ours else (other, theirs[name])
            yield f"only node {owner.index} has {name}" + (f" ({value})" if value else "")
        elif ours[name].partition(": ")[0] != theirs[name].partition(": ")[0]:
            here, there = ours[name] or "none", theirs[name] or "none"
            yield f"{name} is {here} on node {first.index}, and {there} on node {other.index}"


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:12]
