"""A pipeline's records, and with them the keys of its file. `model.keys` says how to add a key.

Paths are relative to the pipeline's root, and times are in seconds. A field that is not a key is filled in by
`pipeline.loading`.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Optional

from ci_lib.model import references
from ci_lib.model.keys import (
    INLINE,
    AnyText,
    Arguments,
    Axes,
    Choice,
    Count,
    Cron,
    Duration,
    ExistingPath,
    Format,
    InnerPath,
    Label,
    Name,
    PassedThrough,
    Reference,
    Registry,
    Release,
    Size,
    Source,
    Variable,
    Version,
    key,
)
from ci_lib.model.mounts import Mount
from ci_lib.model.suite import OPTIONS, Cell, DeviceCount, Suite

SHIPPED_IMAGES = ("ascend", "cpu", "cuda")
TRIGGERS = ("merge_request", "default_branch", "tag", "schedule", "manual")
DEFAULT_TRIGGERS = ("merge_request", "default_branch")
DEFAULT_CRON = "17 18 * * *"  # in UTC. GitHub delays the runs that ask for a full hour.
CONDITIONS = ("success", "failure", "always")
MAX_SHARDS = 200  # GitLab's limit on `parallel`

Arch = Annotated[str, Choice("architecture", ("amd64", "arm64"), (("x86_64", "amd64"), ("aarch64", "arm64")))]
Condition = Annotated[
    str, Choice("condition", CONDITIONS, (("on_failure", "failure"), ("on_success", "success")))
]
Trigger = Annotated[str, Choice("trigger", TRIGGERS)]
Shards = Annotated[int, Count(1, MAX_SHARDS)]
ImageName = Annotated[str, Reference("image")]
MatrixName = Annotated[str, Reference("matrix")]
SuiteName = Annotated[str, Reference("suite")]


@dataclass(frozen=True)
class Image:
    """An image is built from `context`, or pulled as `ready`. With neither, it is the shipped one of that name."""

    name: str
    context: ExistingPath = key("The folder to build from.", "", is_form=True)
    dockerfile: str = key("Relative to the context.", "Dockerfile", only_with="context")
    args: dict[Variable, AnyText] = key("Build arguments. Values may hold {axis} placeholders.", factory=dict)
    ready: str = key(
        "A ready image to pull. It may hold {axis} placeholders.", "", name="image", is_form=True
    )


@dataclass(frozen=True)
class Runner:
    """A CI service's runners of one size, for one device."""

    device: str
    tags: tuple[str, ...] = key("The tags that select these runners.", ())
    count: Optional[DeviceCount] = key("The devices that one job gets.", None)
    arch: Arch = key("The hosts' architecture.", "amd64")
    only_if: Variable = key("A CI/CD variable. Where it is unset, these runners get no jobs.", "")


@dataclass(frozen=True)
class Cluster:
    """Where suites with several nodes are submitted: to Kubernetes if there is a `pod`, and else to Slurm."""

    name: str
    srun: Arguments = key(
        "Slurm: srun's own arguments, such as --partition=npu and --gres=npu:{devices}.", (), is_form=True
    )
    pod: PassedThrough = key(
        "Kubernetes: the `spec` of each node's pod. Its first container runs the tests.",
        factory=dict,
        is_form=True,
    )
    labels: dict[str, AnyText] = key("Labels for the Job and its pods.", factory=dict, only_with="pod")
    annotations: dict[str, AnyText] = key(
        "Annotations for the Job and its pods.", factory=dict, only_with="pod"
    )
    kubectl: Arguments = key("kubectl's own arguments, such as --namespace=ci.", (), only_with="pod")
    device: str = key("Only cells with this device run here.", "")
    arch: Arch = key("The nodes' architecture.", Runner.arch)
    python: str = key("The nodes' interpreter, which has torch and pytest.", "")
    copy_project: bool = key(
        "Send the project to the nodes, since they do not share its folder.", False, only_with="srun"
    )
    wait: Duration = key("How long a job may wait for its nodes.", 3600.0)
    tags: tuple[str, ...] = key("In CI, the tags of the runners that can submit.", ())
    image: str = key("In CI, an image with Python 3.10+, and with srun or kubectl.", "")

    @property
    def uses_images(self) -> bool:
        return bool(self.pod) or any("{image}" in word for word in self.srun)


@dataclass(frozen=True)
class Platform:
    """The settings that GitLab and GitHub have in common."""

    install: Source = key("The path or git URL that jobs install ci-lib from.", "")
    image: str = key("A job container with Python 3.10+, for the jobs that belong to no cell.", "")
    tags: tuple[str, ...] = key("Runner tags for the jobs that need no device.", ())
    builders: dict[Arch, tuple[str, ...]] = key(
        "Tags of the runners that build images, by architecture.", factory=dict
    )


@dataclass(frozen=True)
class GitLab(Platform):
    image: str = key("An image with Python 3.10+, for the jobs that belong to no cell.", "python:3.12")
    version: Release = key("The server's version. Newer ones can retry more faults.", (16, 11))


@dataclass(frozen=True)
class GitHub(Platform):
    # A trigger cannot ask for the default branch.
    branches: tuple[str, ...] = key("The names that the default branch may have.", ("main", "master"))
    login: bool = key("Log in to the registry, with two secrets.", False)
    buildctl_image: AnyText = key("Where image jobs get buildctl. Empty: they have it.", "moby/buildkit")


@dataclass(frozen=True)
class MatrixRules:
    """A matrix as it is written. The loader expands it into a `Matrix`."""

    image: ImageName = key("Where the cells run. Without it, in the caller's environment.", "")
    axes: Axes = key("Every combination is a cell. Axes of your own become variables.", factory=dict)
    exclude: tuple[Axes, ...] = key("Combinations to leave out.", ())
    include: tuple[Axes, ...] = key("Further cells, each with all of its axes.", ())
    listed_only: bool = key("Leave out the pairings that Huawei does not list.", False)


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
class DefaultVersions:
    """A suite's `default` as it is written. The loader completes it into a `DefaultCell`."""

    image: ImageName = key("The image to run in.", "ascend")
    cann: Annotated[str, Version("cann")] = key("The version of CANN.", "")
    torch: Annotated[str, Version("torch")] = key("The version of torch.", "")
    torch_npu: Annotated[str, Version("torch_npu")] = key("The version of torch_npu.", "")
    python: Annotated[str, Version("python")] = key("The version of Python.", "")


@dataclass(frozen=True)
class DefaultCell:
    """A cell without its device, which is whatever the machine has."""

    image: Image
    axes: dict[str, str]


@dataclass(frozen=True)
class HostedSuite:
    """A suite, and what the host arranges around it. The supervisor sees only `suite`."""

    suite: Suite = field(metadata=INLINE)
    default: Optional[DefaultCell] = key(
        "The image and versions when no cell is named.", None, written=Optional[DefaultVersions]
    )
    fallback_packages: tuple[Source, ...] = key(
        "What pip installs to run on the CPU, or on emulated chips.", ("torch", "numpy", "pytest")
    )
    setup: tuple[str, ...] = key("Commands to run first, in a container or the CPU environment.", ())
    mounts: tuple[Mount, ...] = key("SOURCE[:TARGET][:ro], for a container.", ())
    pass_env: tuple[Variable, ...] = key("The caller's variables that a container receives.", ())
    shm_size: Optional[Size] = key("A container's shared memory, like 16g.", None)
    shards: Shards = key("In CI, split each job into so many.", 1)
    changes: tuple[InnerPath, ...] = key("In CI, run only for changes under these paths.", ())
    job_timeout: Optional[Duration] = key("In CI, for a whole job or shard.", None)
    keep_exports: bool = key("The variables that `setup` exports reach the tests.", False)
    artifacts: tuple[InnerPath, ...] = key(
        "Paths to keep, and to pass on to the steps that need this suite.", ()
    )
    private_folder: Optional[bool] = key("It has no effect. Remove it.", None)
    ranks_axis: str = ""  # each cell's value of it is the suite's `ranks`

    @property
    def name(self) -> str:
        return self.suite.name


@dataclass(frozen=True)
class Cache:
    paths: tuple[InnerPath, ...] = key("What to keep from one run to the next.", (), is_required=True)
    key_files: tuple[InnerPath, ...] = key("A change to these files starts an empty cache.", ())


@dataclass(frozen=True)
class Step:
    """A suite or shell commands, perhaps over a matrix."""

    name: Name = key("What `needs` calls it. By default, the name of its suite.", "")
    stage: str = ""
    suite: SuiteName = key("The suite to run.", "", is_form=True)
    matrix: MatrixName = key("The cells to run it in.", "")
    run: tuple[str, ...] = key("Shell commands, in place of a suite.", (), is_form=True)
    needs: tuple[str, ...] = key(
        "The steps to wait for. By default, all of the earlier stages.", (), written=Optional[tuple[str, ...]]
    )
    artifacts: tuple[InnerPath, ...] = key("Paths to pass on to the steps that need this one.", ())
    allow_failure: bool = key("A failure neither fails the workflow nor holds up other steps.", False)
    timeout: Optional[Duration] = key("For all of its commands.", None, only_with="run")
    when: Condition = key("Run after the success of the needed steps, after a failure, or always.", "success")
    affected: bool = key(OPTIONS["affected"].help, False, only_with="suite")
    audit_affected: bool = key(OPTIONS["audit_affected"].help, False, only_with="suite")
    emulate: bool = key("Run its Ascend cells on emulated chips, on CPU runners.", False, only_with="suite")
    image: str = key("In CI, the ready image to run the commands in.", "", only_with="run")
    tags: tuple[str, ...] = key("In CI, the runner tags for the commands.", (), only_with="run")
    label: Label = key("In a merge request, run only if it has this label.", "")
    cache: tuple[Cache, ...] = key("In CI, paths to keep from one run to the next.", ())
    gitlab: PassedThrough = key("GitLab's own keys, for this step's jobs.", factory=dict)
    github: PassedThrough = key("GitHub's own keys, for this step's jobs.", factory=dict)

    @property
    def options(self) -> list[str]:
        """Return the options of its suite that this step turns on."""
        return [name for name in ("affected", "audit_affected") if getattr(self, name)]


@dataclass(frozen=True)
class Workflow:
    name: str
    when: tuple[Trigger, ...] = key("What starts it in CI.", DEFAULT_TRIGGERS)
    # Once loaded, they are in the order of the stages, and each comes after those that it needs.
    steps: tuple[Step, ...] = key(
        "The steps of each stage, in order.",
        (),
        name="stages",
        written=dict[Name, tuple[Step, ...]],
        is_required=True,
    )
    allow_empty: bool = key("The workflow passes although no test ran.", False)
    cron: Cron = key("On GitHub, the time of its schedule, in UTC.", DEFAULT_CRON)


@dataclass(frozen=True)
class Pipeline:
    root: Path
    source: Path  # the file or folder that was read; absolute, like the root
    version: Format = key("The version of this format: 1.", 1, is_required=True)
    registry: Registry = key("Where built images are pushed and looked for.", "")
    gitlab: GitLab = key("Settings for GitLab's pipeline.", factory=GitLab, written=Optional[GitLab])
    github: GitHub = key("Settings for GitHub's workflows.", factory=GitHub, written=Optional[GitHub])
    suites: dict[Name, HostedSuite] = key("Which tests to run, and how.", factory=dict)
    matrices: dict[str, Matrix] = key(
        "Devices and versions to run suites on.", factory=dict, written=dict[Name, MatrixRules]
    )
    workflows: dict[Name, Workflow] = key("Stages of suites and commands.", factory=dict)
    images: dict[Name, Image] = key("Images besides ascend, cpu and cuda, or in their place.", factory=dict)
    runners: tuple[Runner, ...] = key(
        "What your CI has, by device: one size, or several.", (), written=dict[Name, tuple[Runner, ...]]
    )
    clusters: tuple[Cluster, ...] = key(
        "Where suites with several `nodes` are submitted.", (), written=dict[Name, Cluster]
    )
    warnings: tuple[str, ...] = ()

    @property
    def secret_names(self) -> tuple[str, ...]:
        """The secrets of every suite count, since a job outside a container inherits all variables."""
        suites = self.suites.values()
        referred = references.names_in(value for hosted in suites for value in hosted.suite.values_of_env)
        return tuple(sorted({*referred, *(name for hosted in suites for name in hosted.pass_env)}))
