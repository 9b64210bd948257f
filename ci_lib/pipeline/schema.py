"""The keys of a pipeline file. These models validate it, and give editors their JSON Schema."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Optional

from pydantic import Field, create_model
from pydantic.json_schema import GenerateJsonSchema

from ci_lib.devices import families
from ci_lib.model.gates import Gate
from ci_lib.model.options import Option, OptionKind
from ci_lib.model.pipeline import DEFAULT_TRIGGERS, TRIGGERS, GitLab, HostedSuite, Image, Runner
from ci_lib.model.suite import LAUNCHERS, MAX_RANKS, OPTIONS, Suite
from ci_lib.pipeline.fields import (
    AnyText,
    Choices,
    Duration,
    ExistingPath,
    Flag,
    Format,
    InnerPath,
    Many,
    Model,
    MountText,
    Name,
    Reason,
    Registry,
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


class GitLabKeys(Model):
    install: Source = key("The path or git URL that jobs install ci-lib from.", "")
    image: Text = key("An image with Python 3.10+, for the jobs that belong to no cell.", GitLab.image)
    tags: Many[Text] = key("Runner tags for the jobs that need no device.", ())
    builders: dict[Arch, Many[Text]] = key("Tags of the runners that have Docker, by architecture.", {})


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


def _type_of(option: Option) -> Any:
    return {
        OptionKind.COUNT: Annotated[int, count(*option.limits)],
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

    tests: Many[ExistingPath] = key("Files, folders or pytest node ids.", ())
    command: Many[Text] = key("Shell commands. Each is one case, run as `ranks` processes.", ())
    pytest_args: Many[AnyText] = key("A list of arguments, or one text to split as a shell does.", ())
    fallback: Optional[Annotated[str, choice("fallback", (families.CPU.backend,))]] = key(
        "The backend when no cell is named and the machine has no device."
    )
    requires: Requires = key("Gates on devices and versions.", Gate())
    overrides: dict[Text, OverrideKeys] = key("Settings for the tests whose id matches a pattern.", {})
    env: dict[Variable, AnyText] = key("Values may hold placeholders such as {rank}.", {})
    cwd: ExistingPath = key("The working folder of the tests. By default, the project's root.", "")
    preload: Many[Text] = key("Modules for the warm parent to import.", ())

    default: Optional[DefaultKeys] = key("The image and versions when no cell is named.")
    fallback_packages: Many[Source] = key("What pip installs to run on CPU.", HostedSuite.fallback_packages)
    setup: Many[Text] = key("Commands to run first, in a container or the CPU environment.", ())
    mounts: Many[MountText] = key("SOURCE[:TARGET][:ro], for a container.", ())
    pass_env: Many[Variable] = key("The caller's variables that a container receives.", ())
    shm_size: Optional[Size] = key("A container's shared memory, like 16g.")
    shards: Annotated[int, count(1, MAX_SHARDS)] = key("On GitLab, split each job into so many.", 1)
    changes: Many[InnerPath] = key("On GitLab, run only for changes under these paths.", ())
    job_timeout: Optional[Duration] = key("On GitLab, for a whole job or shard.")


class StepKeys(Model):
    forms: ClassVar = {"suite": ("matrix",), "run": ("artifacts", "timeout", "image", "tags")}

    name: Name = key("What `needs` calls it. By default, the name of its suite.", "")
    suite: Annotated[str, reference("suite")] = key("The suite to run.", "")
    matrix: Annotated[str, reference("matrix")] = key("The cells to run it in.", "")
    run: Many[Text] = key("Shell commands, in place of a suite.", ())
    needs: Optional[Many[Text]] = key("The steps to wait for. By default, all of the earlier stages.")
    artifacts: Many[InnerPath] = key("Paths to pass on to the steps that need this one.", ())
    allow_failure: Flag = key("A failure neither fails the workflow nor holds up other steps.", False)
    timeout: Optional[Duration] = key("For all of its commands.")
    image: Text = key("On GitLab, the ready image to run the commands in.", "")
    tags: Many[Text] = key("On GitLab, the runner tags for the commands.", ())


class WorkflowKeys(Model):
    when: Many[Annotated[str, choice("trigger", TRIGGERS)]] = key(
        "What starts it on GitLab.", DEFAULT_TRIGGERS
    )
    stages: dict[Name, Many[StepKeys]] = Field(description="The steps of each stage, in order.")


class TopKeys(Model):
    """The top level by itself. Each named entry is validated apart, so that one slip hides no other."""

    version: Format = Field(description="The version of this format: 1.")
    registry: Registry = key("Where built images are pushed and looked for.", "")
    gitlab: Optional[GitLabKeys] = key("Settings for the generated pipeline.")
    suites: Mapping[Name, Any] = {}
    matrices: Mapping[Name, Any] = {}
    workflows: Mapping[Name, Any] = {}
    images: Mapping[Name, Any] = {}
    runners: Mapping[Name, Any] = {}


def json_schema() -> dict[str, Any]:
    """Only editors need the whole as one model, so no run pays for making it."""

    class PipelineKeys(TopKeys):
        suites: Mapping[Name, SuiteKeys] = key("Which tests to run, and how.")
        matrices: Mapping[Name, MatrixKeys] = key("Devices and versions to run suites on.")
        workflows: Mapping[Name, WorkflowKeys] = key("Stages of suites and commands.")
        images: Mapping[Name, ImageKeys] = key("Images besides ascend, cpu and cuda, or in their place.")
        runners: Mapping[Name, RunnerKeys] = key("What GitLab has, by device.")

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
