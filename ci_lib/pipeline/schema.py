"""The keys of a pipeline file. These models validate it, and give editors their JSON Schema."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Optional

from pydantic import Field, create_model
from pydantic.json_schema import GenerateJsonSchema

from ci_lib.devices import families
from ci_lib.model.gates import Gate
from ci_lib.model.options import Option, OptionKind
from ci_lib.model.pipeline import (
    CONDITIONS,
    DEFAULT_CRON,
    DEFAULT_TRIGGERS,
    TRIGGERS,
    Cluster,
    GitHub,
    GitLab,
    HostedSuite,
    Image,
    Runner,
    Step,
)
from ci_lib.model.suite import LAUNCHERS, MAX_RANKS, OPTIONS, Suite
from ci_lib.pipeline.fields import (
    AnyText,
    Choices,
    Cron,
    Day,
    Duration,
    ExistingPath,
    Flag,
    Format,
    InnerPath,
    Label,
    Many,
    Model,
    MountText,
    Name,
    PassedThrough,
    Reason,
    Registry,
    Release,
    Requires,
    Size,
    Source,
    Text,
    Variable,
    choice,
    count,
    reference,
    version,
)

MAX_SHARDS = 200  # GitLab's limit on `parallel`
ANCHOR_PREFIXES = (".", "x-")  # of top-level keys that only hold anchors

Arch = Annotated[str, choice("architecture", ("amd64", "arm64"), x86_64="amd64", aarch64="arm64")]
Devices = Annotated[int, count(1, MAX_RANKS)]
ImageName = Annotated[str, reference("image")]
Retries = Annotated[int, count(*OPTIONS["retries"].limits)]


def key(description: str, default: object = None) -> Any:
    return Field(default, description=description)


class ImageKeys(Model):
    forms: ClassVar = {"context": ("dockerfile",), "image": ()}
    needs_a_form: ClassVar = False

    context: ExistingPath = key("The folder to build from.", "")
    dockerfile: Text = key("Relative to the context.", Image.dockerfile)
    args: dict[Variable, AnyText] = key("Build arguments. Values may hold {axis} placeholders.", {})
    image: Text = key("A ready image to pull. It may hold {axis} placeholders.", "")


class RunnerKeys(Model):
    tags: Many[Text] = key("The tags that select these runners.", ())
    count: Optional[Devices] = key("The devices that one job gets.")
    arch: Arch = key("The hosts' architecture.", Runner.arch)
    only_if: Variable = key("A CI/CD variable. Where it is unset, these runners get no jobs.", "")


class ClusterKeys(Model):
    forms: ClassVar = {"srun": ("copy_project",), "pod": ("kubectl", "labels")}

    srun: Many[Text] = key(
        "Slurm: srun's own arguments, such as --partition=npu and --gres=npu:{devices}.", ()
    )
    copy_project: Flag = key("Send the project to the nodes, since they do not share its folder.", False)
    pod: PassedThrough = key(
        "Kubernetes: the `spec` of each node's pod. Its first container runs the tests.", {}
    )
    kubectl: Many[Text] = key("kubectl's own arguments, such as --namespace=ci.", ())
    labels: dict[Text, AnyText] = key("Labels for the Job and its pods.", {})
    device: Text = key("Only cells with this device run here.", "")
    arch: Arch = key("The nodes' architecture.", Cluster.arch)
    python: Text = key("The nodes' interpreter, which has torch and pytest.", "")
    wait: Duration = key("How long a job may wait for its nodes.", Cluster.wait)
    tags: Many[Text] = key("In CI, the tags of the runners that can submit.", ())
    image: Text = key("In CI, an image with Python 3.10+, and with srun or kubectl.", "")


class PlatformKeys(Model):
    install: Source = key("The path or git URL that jobs install ci-lib from.", "")
    tags: Many[Text] = key("Runner tags for the jobs that need no device.", ())
    builders: dict[Arch, Many[Text]] = key("Tags of the runners that build images, by architecture.", {})


class GitLabKeys(PlatformKeys):
    image: Text = key("An image with Python 3.10+, for the jobs that belong to no cell.", GitLab.image)
    version: Release = key("The server's version. Newer ones can retry more faults.", GitLab.version)


class GitHubKeys(PlatformKeys):
    image: Text = key("A job container with Python 3.10+, for the jobs that belong to no cell.", "")
    branches: Many[Text] = key("The names that the default branch may have.", GitHub.branches)
    login: Flag = key("Log in to the registry, with two secrets.", False)
    buildctl_image: AnyText = key(
        "Where image jobs get buildctl. Empty: they have it.", GitHub.buildctl_image
    )


class MatrixKeys(Model):
    image: ImageName = key("Where the cells run. Without it, in the caller's environment.", "")
    axes: Choices = key("Every combination is a cell. Axes of your own become variables.", {})
    exclude: Many[Choices] = key("Combinations to leave out.", ())
    include: Many[Choices] = key("Further cells, each with all of its axes.", ())
    listed_only: Flag = key("Leave out the pairings that Huawei does not list.", False)


class DefaultKeys(Model):
    image: ImageName = key("The image to run in.", "ascend")
    cann: Annotated[str, version("cann")] = ""
    torch: Annotated[str, version("torch")] = ""
    torch_npu: Annotated[str, version("torch_npu")] = ""
    python: Annotated[str, version("python")] = ""


class OverrideKeys(Model):
    requires: Requires = key("Further gates for these tests.", Gate())
    timeout: Optional[Duration] = key("In place of the suite's.")
    devices: Optional[Devices] = key("The devices that these tests lease.")
    alone: Flag = key("Run nothing beside these tests.", False)
    disabled: Optional[Reason] = key("Skip these tests, for this reason.")
    expect_deaths: Flag = key("A child process that dies is no failure.", False)
    retries: Optional[Retries] = key("In place of the suite's.")
    ignore_collectives: Flag = key("Do not record or check these tests' collectives.", False)
    env: dict[Variable, AnyText] = key("Further variables. These tests get processes of their own.", {})
    xfail: Optional[Reason] = key("These tests are expected to fail, for this reason.")
    inputs: Many[Text] = key("For `affected`: further globs and $VARIABLES that these tests depend on.", ())
    quarantine: Optional[Reason] = key("These tests run, but their failures do not count, for this reason.")
    until: Day = key("The last day of the quarantine.", "")


def _type_of(option: Option) -> Any:
    return {
        OptionKind.COUNT: Annotated[int, count(*option.limits)],
        OptionKind.COUNT_OR_AUTO: Annotated[int, count(*option.limits, or_auto=True)],
        OptionKind.SECONDS: Duration,
        OptionKind.SWITCH: Flag,
        OptionKind.BACKEND: Annotated[str, choice("backend", families.BACKENDS)],
        OptionKind.LAUNCHER: Annotated[str, choice("launcher", LAUNCHERS)],
    }[option.kind]


if TYPE_CHECKING:
    _OptionKeys = Model
else:
    _OptionKeys = create_model(
        "_OptionKeys",
        __base__=Model,
        **{
            name: (Optional[_type_of(one)], key(one.help, getattr(Suite, name)))
            for name, one in OPTIONS.items()
        },
    )


class SuiteKeys(_OptionKeys):
    forms: ClassVar = {"tests": ("pytest_args", "launch", "span_files"), "command": ()}

    tests: Many[Text] = key("Files, folders, pytest node ids and globs. ! excludes, and @ reads a file.", ())
    ranks: Optional[Annotated[Any, count(1, MAX_RANKS, or_axis=True)]] = key(OPTIONS["ranks"].help)
    command: Many[Text] = key("Shell commands. Each is one case, run as `ranks` processes.", ())
    pytest_args: Many[AnyText] = key("A list of arguments, or one text to split as a shell does.", ())
    fallback: Optional[Annotated[str, choice("fallback", (families.CPU.backend,))]] = key(
        "The backend when no cell is named and the machine has no device."
    )
    requires: Requires = key("Gates on devices and versions.", Gate())
    overrides: dict[Text, OverrideKeys] = key("Settings for the tests whose id matches a pattern.", {})
    env: dict[Variable, AnyText] = key("Values may hold placeholders such as {rank}, and {env:NAME}.", {})
    cwd: ExistingPath = key("The working folder of the tests. By default, the project's root.", "")
    inputs: Many[Text] = key("For `affected`: globs and $VARIABLES that only native code reads.", ())
    preload: Many[Text] = key("Modules for the warm parent to import.", ())
    private_folder: Optional[Flag] = key("It has no effect. Remove it.")

    default: Optional[DefaultKeys] = key("The image and versions when no cell is named.")
    fallback_packages: Many[Source] = key("What pip installs to run on CPU.", HostedSuite.fallback_packages)
    setup: Many[Text] = key("Commands to run first, in a container or the CPU environment.", ())
    keep_exports: Flag = key("The variables that `setup` exports reach the tests.", False)
    artifacts: Many[InnerPath] = key("Paths to keep, and to pass on to the steps that need this suite.", ())
    mounts: Many[MountText] = key("SOURCE[:TARGET][:ro], for a container.", ())
    pass_env: Many[Variable] = key("The caller's variables that a container receives.", ())
    shm_size: Optional[Size] = key("A container's shared memory, like 16g.")
    shards: Annotated[int, count(1, MAX_SHARDS)] = key("In CI, split each job into so many.", 1)
    changes: Many[InnerPath] = key("In CI, run only for changes under these paths.", ())
    job_timeout: Optional[Duration] = key("In CI, for a whole job or shard.")


class CacheKeys(Model):
    paths: Many[InnerPath] = Field(description="What to keep from one run to the next.")
    key_files: Many[InnerPath] = key("A change to these files starts an empty cache.", ())


class StepKeys(Model):
    forms: ClassVar = {"suite": ("affected", "audit_affected"), "run": ("timeout", "image", "tags")}

    name: Name = key("What `needs` calls it. By default, the name of its suite.", "")
    suite: Annotated[str, reference("suite")] = key("The suite to run.", "")
    matrix: Annotated[str, reference("matrix")] = key("The cells to run it in.", "")
    run: Many[Text] = key("Shell commands, in place of a suite.", ())
    needs: Optional[Many[Text]] = key("The steps to wait for. By default, all of the earlier stages.")
    artifacts: Many[InnerPath] = key("Paths to pass on to the steps that need this one.", ())
    allow_failure: Flag = key("A failure neither fails the workflow nor holds up other steps.", False)
    timeout: Optional[Duration] = key("For all of its commands.")
    image: Text = key("In CI, the ready image to run the commands in.", "")
    tags: Many[Text] = key("In CI, the runner tags for the commands.", ())
    when: Annotated[str, choice("condition", CONDITIONS, on_failure="failure", on_success="success")] = key(
        "Run after the success of the needed steps, after a failure, or always.", Step.when
    )
    affected: Flag = key(OPTIONS["affected"].help, False)
    audit_affected: Flag = key(OPTIONS["audit_affected"].help, False)
    label: Label = key("In a merge request, run only if it has this label.", "")
    cache: Many[CacheKeys] = key("In CI, paths to keep from one run to the next.", ())
    gitlab: PassedThrough = key("GitLab's own keys, for this step's jobs.", {})
    github: PassedThrough = key("GitHub's own keys, for this step's jobs.", {})


class WorkflowKeys(Model):
    when: Many[Annotated[str, choice("trigger", TRIGGERS)]] = key("What starts it in CI.", DEFAULT_TRIGGERS)
    stages: dict[Name, Many[StepKeys]] = Field(description="The steps of each stage, in order.")
    allow_empty: Flag = key("The workflow passes although no test ran.", False)
    cron: Cron = key("On GitHub, the time of its schedule, in UTC.", DEFAULT_CRON)


class TopKeys(Model):
    """The top level by itself. Each named entry is validated apart, so that one slip hides no other."""

    version: Format = Field(description="The version of this format: 1.")
    registry: Registry = key("Where built images are pushed and looked for.", "")
    gitlab: Optional[GitLabKeys] = key("Settings for GitLab's pipeline.")
    github: Optional[GitHubKeys] = key("Settings for GitHub's workflows.")
    suites: Mapping[Name, Any] = {}
    matrices: Mapping[Name, Any] = {}
    workflows: Mapping[Name, Any] = {}
    images: Mapping[Name, Any] = {}
    runners: Mapping[Name, Any] = {}
    clusters: Mapping[Name, Any] = {}


def json_schema() -> dict[str, Any]:
    """Only editors need the whole as one model, so no run pays for making it."""

    class PipelineKeys(TopKeys):
        suites: Mapping[Name, SuiteKeys] = key("Which tests to run, and how.")
        matrices: Mapping[Name, MatrixKeys] = key("Devices and versions to run suites on.")
        workflows: Mapping[Name, WorkflowKeys] = key("Stages of suites and commands.")
        images: Mapping[Name, ImageKeys] = key("Images besides ascend, cpu and cuda, or in their place.")
        runners: Mapping[Name, Many[RunnerKeys]] = key("What your CI has, by device: one size, or several.")
        clusters: Mapping[Name, ClusterKeys] = key("Where suites with several `nodes` are submitted.")

    class WithoutDefaults(GenerateJsonSchema):
        """Defaults are in their parsed form, which is not what a user would write."""

        def default_schema(self, schema: Any) -> dict[str, Any]:
            return self.generate_inner(schema["schema"])

    return {
        "$schema": WithoutDefaults.schema_dialect,
        **PipelineKeys.model_json_schema(schema_generator=WithoutDefaults),
        "title": "ci-lib pipeline",
        "patternProperties": {"^" + prefix.replace(".", r"\."): {} for prefix in ANCHOR_PREFIXES},
    }
