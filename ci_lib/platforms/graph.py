"""A workflow's CI jobs: what each runs, where, and after which. GitLab and GitHub each write this down."""

from __future__ import annotations

import math
import shlex
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from enum import Enum

from ci_lib.devices import names
from ci_lib.linux.shell import exports
from ci_lib.model.hardware.versions import COMPONENTS
from ci_lib.model.options import flag_of
from ci_lib.model.passes import PASSES
from ci_lib.model.pipeline import DEFAULT_TRIGGERS, Pipeline, Platform, Runner, Step, Workflow
from ci_lib.model.plan import Job, Plan, PlannedStep
from ci_lib.model.workflows import variables_of
from ci_lib.platforms import conditions
from ci_lib.platforms.conditions import Condition
from ci_lib.platforms.scripts import REPORT, RESULTS, USE_CANN, if_carried

JOB_SECONDS, BUILD_SECONDS = 3600, 7200
HEADROOM_SECONDS = 1800  # to pull a CANN image, install, stop and upload


class Kind(Enum):
    IMAGE = "image"
    COMMANDS = "commands"
    SUITE = "suite"


@dataclass(frozen=True, eq=False)
class Node:
    """One CI job, or one for each of its shards."""

    kind: Kind
    step: Step  # of an image: the first that uses it
    job: Job
    tags: tuple[str, ...]
    condition: Condition
    may_fail: bool
    own_lines: tuple[str, ...] = ()  # of its script
    lines: tuple[str, ...] = ()  # the rest, which it shares with its step's other cells
    image: str = ""  # empty: the service's default
    is_built: bool = False  # so `image` is a name:tag within the registry
    awaited_image: str = ""  # the name:tag of the built image that it runs in, or that its cluster does
    has_builder: bool = False  # an image job's runner is set up for building
    seconds: float | None = None
    needs: tuple[Node, ...] = ()

    @property
    def shards(self) -> int:
        return self.job.hosted.shards if self.kind is Kind.SUITE else 1

    @property
    def artifacts(self) -> tuple[str, ...]:
        return () if self.kind is Kind.IMAGE else self.job.hosted.artifacts

    @property
    def records_passes(self) -> bool:
        return self.kind is Kind.SUITE and _records_passes(self.step, self.job)

    @property
    def reads_carried_files(self) -> bool:
        return self.shards > 1 or self.records_passes

    def takes_results_of(self, other: Node) -> bool:
        """A step that runs after a failure is likely to look at it."""
        return other.kind is Kind.SUITE and self.step.when != "success"


@dataclass(frozen=True)
class Graph:
    workflow: Workflow
    nodes: tuple[Node, ...]  # each after those that it needs
    report_lines: tuple[str, ...]  # none if it has no suite

    @property
    def suites(self) -> list[Node]:
        return [node for node in self.nodes if node.kind is Kind.SUITE]

    @property
    def records_passes(self) -> bool:
        return any(node.records_passes for node in self.nodes)

    def may_run_nothing(self, node: Node) -> bool:
        """A shard may get no test. The report checks that every test ran in one of them."""
        return node.kind is Kind.SUITE and (node.shards > 1 or self.workflow.allow_empty)


@dataclass(frozen=True)
class Setting:
    """What all workflows of a pipeline share."""

    pipeline: Pipeline
    platform: Platform
    file_flag: tuple[str, ...]  # how commands name the pipeline
    tag_of: Callable[[Job, str], str]  # the name:tag of a job's image, for an architecture
    warnings: dict[str, None] = field(default_factory=dict)

    def warn(self, text: str) -> None:
        self.warnings[text] = None

    def command(self, *words: str) -> str:
        return shlex.join(["ci_lib", *words, *self.file_flag])


def build(setting: Setting, plan: Plan) -> Graph:
    """Return the graph of a workflow's plan, or of the plan of every suite. Its jobs must have their runners."""
    workflow = setting.pipeline.workflows.get(plan.workflow, Workflow("ci", DEFAULT_TRIGGERS, ()))
    steps = {planned.step.name: planned for planned in plan.steps}
    drafts = [
        _node(setting, planned.step, job) for planned in plan.steps for job in planned.all_jobs if job.runs
    ]
    images = dict(_images(setting, plan, [node for node in drafts if node.awaited_image]))
    nodes: dict[tuple[str, str], Node] = {}
    for node in drafts:
        keys = [
            (name, other.cell_id) for name in node.step.needs for other in _awaited(steps[name], node.job)
        ]
        needs = (
            *([images[node.awaited_image]] if node.awaited_image else []),
            *(nodes[key] for key in keys if key in nodes),
        )
        nodes[node.step.name, node.job.cell_id if node.step.matrix else ""] = replace(node, needs=needs)
    has_suites = any(planned.step.suite for planned in plan.steps)
    graph = Graph(workflow, (*images.values(), *nodes.values()), _report(setting, plan) if has_suites else ())
    if has_suites and not workflow.allow_empty and all(node.condition for node in graph.suites):
        setting.warn(
            f"A run of {workflow.name!r} may have no test job, and then it fails. "
            "If that may pass, give the workflow `allow_empty: true`."
        )
    return graph


def arch_of(job: Job) -> str:
    return (job.cluster or job.runner or Runner).arch


def _records_passes(step: Step, job: Job) -> bool:
    return bool(step.options) or job.hosted.suite.records_passes


def _awaited(need: PlannedStep, job: Job) -> list[Job]:
    """Return the jobs of `need` that `job` waits for. A suite's default cell is no cell of a matrix."""
    return [other if need.step.matrix else replace(other, cell=None) for other in need.awaited_by(job)]


def _node(setting: Setting, step: Step, job: Job) -> Node:
    is_built = job.image is not None and not job.image.ready
    image = setting.tag_of(job, arch_of(job)) if is_built else job.image.ready if job.image else ""
    node = Node(
        Kind.SUITE,
        step,
        job,
        job.runner.tags if job.runner else setting.platform.tags,
        conditions.of_job(step, job),
        step.allow_failure,
        image=image,
        is_built=is_built,
        awaited_image=image if is_built else "",
    )
    return _suite(setting, node) if step.suite else _commands(setting, node)


def _commands(setting: Setting, node: Node) -> Node:
    step, job = node.step, node.job
    return replace(
        node,
        kind=Kind.COMMANDS,
        tags=step.tags or _without_devices(setting, job),
        own_lines=tuple(exports(variables_of(job.cell))),
        lines=(*[USE_CANN, "use_cann"] * bool(job.image), *step.run),
        image=node.image or step.image or setting.platform.image,
        seconds=step.timeout,
    )


def _without_devices(setting: Setting, job: Job) -> tuple[str, ...]:
    """Return the tags of a runner with the architecture of the job's cell, and if possible with no chips."""
    arch, platform = arch_of(job), setting.platform
    plain = [
        runner.tags
        for runner in setting.pipeline.runners
        if (runner.device, runner.arch) == (names.CPU, arch)
    ]
    if not job.cell or (arch == Runner.arch and not plain):
        return platform.tags
    return next(iter(plain), platform.builders.get(arch) or (job.runner.tags if job.runner else ()))


def _suite(setting: Setting, node: Node) -> Node:
    step, job, hosted = node.step, node.job, node.job.hosted
    # Nothing says where it runs, or on which versions. It then gets the suite's CPU environment.
    is_plain = not (job.image or job.runner) and job.axes.keys().isdisjoint(COMPONENTS)
    if not is_plain and not job.image and not (job.runner and job.matrix) and not job.cluster:
        owner = (
            f"matrix {job.matrix!r} has no image" if job.matrix else f"suite {job.suite!r} has no `default`"
        )
        setting.warn(f"The {owner}, so the runner's own environment must have its versions.")
    if hosted.mounts:
        setting.warn(
            f"The `mounts` of {job.suite!r} apply only on your machine. In CI, give the runners those volumes: "
            "`volumes` in GitLab's config.toml, or the pod's template."
        )
    if hosted.shm_size:
        setting.warn(
            f"The `shm_size` of {job.suite!r} applies only on your machine. In CI, set it on the runners."
        )
    lines = [] if is_plain or job.cluster else ["use_cann"]
    if is_plain and not job.cluster and hosted.fallback_packages:
        lines += ['python3 -m venv "$ci_lib_home/cpu"', '. "$ci_lib_home/cpu/bin/activate"']
        lines.append(shlex.join(["pip", "install", "--quiet", *hosted.fallback_packages]))
    command, seconds = setting.command("run", step.suite), math.ceil(hosted.job_timeout or JOB_SECONDS)
    if step.matrix:
        command += f' --matrix {shlex.quote(step.matrix)} --cell "$CI_LIB_CELL"'
    if hosted.shards > 1:
        command += f' --shard "$CI_NODE_INDEX/$CI_NODE_TOTAL" {if_carried("--durations", "durations.json")}'
    if _records_passes(step, job):
        command = " ".join([command, *map(flag_of, step.options), if_carried("--passes", PASSES)])
    if cluster := job.cluster:  # the CI job only submits
        seconds += math.ceil(cluster.wait)
        return replace(
            node,
            lines=(f'{command} --deadline "$(deadline {seconds})"',),
            tags=cluster.tags or setting.platform.tags,
            image=cluster.image or setting.platform.image,
            is_built=False,
            awaited_image=node.awaited_image if cluster.uses_images else "",
            seconds=seconds + HEADROOM_SECONDS,
        )
    lines.append(f'{command} --here --deadline "$(deadline {seconds})"')
    image = setting.platform.image if is_plain else node.image
    return replace(node, lines=tuple(lines), image=image, seconds=seconds + HEADROOM_SECONDS)


def _images(setting: Setting, plan: Plan, users: list[Node]) -> Iterator[tuple[str, Node]]:
    """Yield one job for each image, however many cells and steps use it."""
    by_tag: dict[str, list[Node]] = {}
    for user in users:
        by_tag.setdefault(user.awaited_image, []).append(user)
    for tag, sharing in by_tag.items():
        step, job = sharing[0].step, sharing[0].job
        cell = (
            ("--matrix", job.matrix, "--cell", job.cell_id)
            if job.matrix
            else ("--device", job.axes["device"])
        )
        command = setting.command("build", step.suite or plan.workflow, *cell)
        builder = setting.platform.builders.get(arch_of(job))
        node = Node(
            Kind.IMAGE,
            step,
            job,
            # Without a builder, the runner that will use the image builds it: that one exists, and fits.
            sharing[0].tags if builder is None else builder,
            conditions.for_any([user.condition for user in sharing]),
            all(user.may_fail for user in sharing),
            own_lines=(f"log_in; {command} --arch {arch_of(job)} --push",),
            image=setting.platform.image,
            has_builder=builder is not None,
            seconds=BUILD_SECONDS,
        )
        yield tag, node


def _report(setting: Setting, plan: Plan) -> tuple[str, ...]:
    expect = ("--expect", plan.workflow, *setting.file_flag) if plan.workflow else ()
    command = shlex.join(["ci_lib", "report", RESULTS, *expect, "--out", REPORT])
    if any(_records_passes(one.step, job) for one in plan.steps for job in one.jobs):
        command += f" {if_carried('--passes', PASSES)}"
    command += f" {if_carried('--history', 'history.sqlite')}"
    return f"mkdir -p {RESULTS}", f"{command} {if_carried('--previous', 'report.json')}"
