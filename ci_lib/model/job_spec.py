"""A job, as the supervisor is told about it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Optional

from ci_lib.model.codec import Codec
from ci_lib.model.garbage import collector_paused
from ci_lib.model.handover import Handover
from ci_lib.model.import_log import Learned
from ci_lib.model.nodes import Nodes
from ci_lib.model.passes import Passes
from ci_lib.model.suite import Cell, Debug, Shard, Suite
from ci_lib.model.training import Side


@dataclass(frozen=True)
class Watch:
    """What a round of `--watch` knows of the earlier ones."""

    failed: dict[str, float] = field(default_factory=dict)  # with the seconds that each test took
    shares_files: bool = False  # a test has read a file that a test wrote


@dataclass(frozen=True)
class JobSpec:
    """All that the supervisor needs. Paths are absolute, as the supervisor sees them."""

    suite: Suite
    root: str  # where pytest starts, and what the suite's paths are relative to
    results: str  # the job's folder, for logs and kept files
    seed: int
    cell: Optional[Cell] = None  # a named cell, which the machine must match
    shard: Optional[Shard] = None
    durations: dict[str, float] = field(default_factory=dict)  # by test id
    only: tuple[str, ...] = ()  # test ids; empty means all
    stands_in_for: str = ""  # the backend that the suite asked for, if `suite` is its fallback
    debug: Optional[Debug] = None  # then one gang runs at a time, with no deadline
    learned: Learned = field(default_factory=Learned)  # by earlier runs
    files: tuple[str, ...] = ()  # import only these: the caller's own session has chosen the tests
    run: str = ""  # its name
    passes: Passes = field(default_factory=Passes)  # of earlier runs
    repeat: int = 1  # rounds of all the tests
    until_failure: bool = False
    explain: bool = False  # only say why each test would run, or would not
    nodes: Optional[Nodes] = None
    logs_origins: bool = False  # of the code that its processes run from outside `root`
    watch: Optional[Watch] = None
    side: Optional[Side] = None
    # Under plain pytest.
    terminal: Optional[Debug] = None  # in case a rank reaches a breakpoint
    handover: Optional[Handover] = None
    says_when_settled: bool = False


class _SpecCodec(Codec[JobSpec]):
    """A spec may hold a large record of passes."""

    def encode(self, record: JobSpec) -> bytes:
        with collector_paused():
            return super().encode(record)

    def decode(self, line: bytes) -> JobSpec:
        with collector_paused():
            return super().decode(line)


SPECS = _SpecCodec(JobSpec)
DEBUGS: Codec[Debug] = Codec(Debug)
