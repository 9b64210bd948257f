"""A pipeline after validation. Paths are relative to its root, and times are in seconds."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from ci_lib.model import references
from ci_lib.model.suite import Cell, Suite

SHIPPED_IMAGES = ("ascend", "cpu", "cuda")
TRIGGERS = ("merge_request", "default_branch", "tag", "schedule", "manual")
DEFAULT_TRIGGERS = ("merge_request", "default_branch")
DEFAULT_CRON = "17 18 * * *"  # in UTC. GitHub delays the runs that ask for a full hour.
CONDITIONS = ("success", "failure", "always")


@dataclass(frozen=True)
class Image:
    """Built from `context`, or pulled as `ready`. With neither, the shipped Dockerfile of that name."""

    name: str
    context: str = ""
    dockerfile: str = "Dockerfile"  # relative to the context
    args: dict[str, str] = field(default_factory=dict)
    ready: str = ""


@dataclass(frozen=True)
class Runner:
    """A CI service's runners of one size, for one device."""

    device: str
    tags: tuple[str, ...] = ()
    count: int | None = None  # the devices that one job gets
    arch: str = "amd64"
    only_if: str = ""  # a CI variable; where it is unset, these runners get no jobs


@dataclass(frozen=True)
class Cluster:
    """Where suites with several nodes are submitted: to Kubernetes if there is a `pod`, and else to Slurm."""

    name: str
    srun: tuple[str, ...] = ()  # these three may hold placeholders
    pod: dict[str, object] = field(default_factory=dict)
    labels: dict[str, str] = field(default_factory=dict)
    kubectl: tuple[str, ...] = ()
    device: str = ""
    arch: str = Runner.arch
    python: str = ""
    copy_project: bool = False
    wait: float = 3600.0
    # Of the CI job that submits.
    tags: tuple[str, ...] = ()
    image: str = ""

    @property
    def uses_images(self) -> bool:
        return bool(self.pod) or any("{image}" in word for word in self.srun)


@dataclass(frozen=True)
class Platform:
    """The settings that GitLab and GitHub have in common."""

    install: str = ""  # what pip installs ci-lib from
    image: str = ""  # for the jobs that belong to no cell
    tags: tuple[str, ...] = ()  # for the jobs that need no device
    builders: dict[str, tuple[str, ...]] = field(default_factory=dict)  # runner tags by architecture


@dataclass(frozen=True)
class GitLab(Platform):
    image: str = "python:3.12"
    version: tuple[int, int] = (16, 11)  # of the server, at least


@dataclass(frozen=True)
class GitHub(Platform):
    branches: tuple[str, ...] = ("main", "master")  # a trigger cannot ask for the default one
    login: bool = False  # to the registry, with two secrets
    buildctl_image: str = "moby/buildkit"


@dataclass(frozen=True)
class Gap:
    """A combination of a matrix's axes that is left out."""

    cell: Cell
    reason: str


@dataclass(frozen=True)
class Matrix:
    name: str
    cells: tuple[Cell, ...]
    image: Image | None = None  # None: the cells run in the caller's environment
    gaps: tuple[Gap, ...] = ()


@dataclass(frozen=True)
class Mount:
    source: str  # absolute, from the home folder (~), or relative to the root
    target: str
    read_only: bool = False


@dataclass(frozen=True)
class DefaultCell:
    """A cell but for its device, which is whatever the machine has."""

    image: Image
    axes: dict[str, str]


@dataclass(frozen=True)
class HostedSuite:
    """A suite, and what the host arranges around it. The runner sees only `suite`."""

    suite: Suite
    default: DefaultCell | None = None
    fallback_packages: tuple[str, ...] = ("torch", "numpy", "pytest")
    setup: tuple[str, ...] = ()
    mounts: tuple[Mount, ...] = ()
    pass_env: tuple[str, ...] = ()
    shm_size: int | None = None  # in bytes
    shards: int = 1
    changes: tuple[str, ...] = ()
    job_timeout: float | None = None
    keep_exports: bool = False  # of `setup`
    artifacts: tuple[str, ...] = ()
    ranks_axis: str = ""  # each cell's value of it is the suite's `ranks`

    @property
    def name(self) -> str:
        return self.suite.name


@dataclass(frozen=True)
class Cache:
    paths: tuple[str, ...]
    key_files: tuple[str, ...] = ()  # a change to them starts an empty cache


@dataclass(frozen=True)
class Step:
    """A suite or shell commands, perhaps over a matrix."""

    name: str
    stage: str = ""
    suite: str = ""
    matrix: str = ""
    run: tuple[str, ...] = ()
    needs: tuple[str, ...] = ()  # as written, or else every step of the earlier stages
    artifacts: tuple[str, ...] = ()
    allow_failure: bool = False
    timeout: float | None = None
    when: str = "success"  # of the steps that it needs
    affected: bool = False  # these two turn on the suite's options of the same names
    audit_affected: bool = False
    # For a CI service alone.
    image: str = ""
    tags: tuple[str, ...] = ()
    label: str = ""  # that a merge request must have
    cache: tuple[Cache, ...] = ()
    gitlab: dict[str, object] = field(default_factory=dict)  # passed through to its jobs
    github: dict[str, object] = field(default_factory=dict)

    @property
    def options(self) -> list[str]:
        return [name for name in ("affected", "audit_affected") if getattr(self, name)]


@dataclass(frozen=True)
class Workflow:
    name: str
    when: tuple[str, ...]
    steps: tuple[Step, ...]  # stage by stage, and each after those that it needs
    allow_empty: bool = False  # it passes although no test ran
    cron: str = DEFAULT_CRON


@dataclass(frozen=True)
class Pipeline:
    root: Path
    source: Path  # the file or folder that was read; absolute, like the root
    suites: dict[str, HostedSuite]
    matrices: dict[str, Matrix] = field(default_factory=dict)
    workflows: dict[str, Workflow] = field(default_factory=dict)
    images: dict[str, Image] = field(default_factory=dict)  # the shipped ones included
    runners: tuple[Runner, ...] = ()
    registry: str = ""
    gitlab: GitLab = field(default_factory=GitLab)
    github: GitHub = field(default_factory=GitHub)
    warnings: tuple[str, ...] = ()
    clusters: tuple[Cluster, ...] = ()

    @property
    def secret_names(self) -> tuple[str, ...]:
        """Those of every suite count, since a job outside a container inherits all variables."""
        suites = self.suites.values()
        referred = references.names_in(value for hosted in suites for value in hosted.suite.values_of_env)
        return tuple(sorted({*referred, *(name for hosted in suites for name in hosted.pass_env)}))
