"""What the `ci-lib` processes of the nodes say to each other, besides their supervisors' messages."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Union

from ci_lib import __version__
from ci_lib.host import provenance
from ci_lib.linux.boot import PACKAGE
from ci_lib.model.ipc.codec import Codec
from ci_lib.model.nodes import Node
from ci_lib.nodes.places import Place


@dataclass(frozen=True)
class Hello:
    """A node's first words. It and `Goodbye` never change, so that any two releases can say how they differ."""

    index: int
    host: str
    facts: dict[str, str]


@dataclass(frozen=True)
class Goodbye:
    """Node 0's last words."""

    exit_code: int
    message: str = ""


@dataclass(frozen=True)
class BeginJob:
    suite: str
    cell: str
    run: str
    seed: int
    nodes: tuple[Node, ...]


@dataclass(frozen=True)
class JobOver:
    """From node 0 an order, and from another node the word that nothing of the job is left there."""

    message: str = ""  # if it has failed
    exit_code: int = 0


@dataclass(frozen=True)
class KeptFiles:
    """From a node of a submitted job, whose own results are about to be removed: more of their archive."""

    base64: str


Control = Union[Hello, Goodbye, BeginJob, JobOver, KeptFiles]
CONTROLS: Codec[Control] = Codec(Control)


def facts_of(place: Place, root: Path) -> dict[str, str]:
    """Two commits of ci-lib may have one version."""
    code = hashlib.sha256()
    for file in sorted(PACKAGE.rglob("*.py")):
        code.update(file.read_bytes())
    facts = {
        "ci-lib": f"{__version__} (checksum {code.hexdigest()[:12]})",
        "the number of nodes": str(place.count),
    }
    return {**facts, "the commit": commit} if (commit := provenance.commit_of(root)) else facts
