"""A workflow's CI jobs: what each runs, where, and after which. GitLab and GitHub each write this down."""

from __future__ import annotations

import math
import re
import shlex
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from enum import Enum

from ci_lib.devices import families, names
from ci_lib.devices.family import Family
from ci_lib.linux.shell import exports
from ci_lib.model.hardware import emulation
from ci_lib.model.hardware.versions import COMPONENTS
from ci_lib.model.options import flag_of
from ci_lib.model.passes import PASSES
from ci_lib.model.pipeline import DEFAULT_TRIGGERS, Pipeline, Platform, Runner, Step, Workflow
from ci_lib.model.plan import Plan, PlannedJob, PlannedStep
from ci_lib.model.slugs import digest
from ci_lib.model.workflows import variables_of
from ci_lib.platforms import conditions
from ci_lib.platforms.conditions import Condition
from ci_lib.platforms.scripts import PIP_CACHE, REPORT, RESULTS, if_carried

JOB_SECONDS, BUILD_SECONDS = 3600, 7200
HEADROOM_SECONDS = 1800  # to pull a large image, install, stop and upload
USE_CANN = "use_cann"  # the call of the function that `scripts` defines

_PYTHON_IMAGE = re.compile(r"((?:.*/)?python:)3[\d.]*(-[\w.-]+)?")  # Docker's own, or a mirror of it


class Kind(Enum):
    IMAGE = "image"
    COMMANDS = "commands"
    SUITE = "suite"


@dataclass(frozen=True, eq=False)
class Node:
    """One CI job, or one for each of its shards."""

    kind: Kind
    step: Step  # of an image: the first that uses it
    job: PlannedJob
    tags: tuple[str, ...]
    condition: Condition
    may_fail: bool
    own_lines: tuple[str, ...] = ()  # of its script
    lines: tuple[str, ...] = ()  # the rest, which it shares with its step's other cells
    image: str = ""  # empty: the service's default
    is_built: bool = False  # so `image` is a name:tag within the registry
    awaited_image: str = ""  # the name:tag of the built image that it runs in, or that its cluster does
    has_builder: bool = False  # an image job's runner is set up for building
    family: Family | None = None  # of the devices that its runner gives it
    python: str = ""  # the version that the service must install, since there is no image
    pip_cache: str = ""  # the key of the cache for the packages that it installs
    pip_variables: tuple[str, ...] = ()  # the project's CI variables that it needs for that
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
    prepare_lines: tuple[str, ...]  # none if no job reads what earlier runs have recorded
    report_lines: tuple[str, ...]  # none if it has no suite

    @property
    def suites(self) -> list[Node]:
        return [node for node in self.nodes if node.kind is Kind.SUITE]

    @property
    def records_passes(self) -> bool:
        return any(node.records_passes for node in self.nodes)

    @property
    def uses_cann(self) -> bool:
        return any(USE_CANN in node.lines for node in self.nodes)

    def may_run_nothing(self, node: Node) -> bool:
        """A shard may get no test. The report checks that every test ran in one of them."""
        return node.kind is Kind.SUITE and (node.shards > 1 or self.workflow.allow_empty)


@dataclass(frozen=True)
class Setting:
    """What all workflows of a pipeline share."""

    pipeline: Pipeline
    platform: Platform
    file_flag: tuple[str, ...]  # how commands name the pipeline
    tag_of: Callable[[PlannedJob, str], str]  # the name:tag of a job's image, for an architecture
    packages_of: Callable[[PlannedJob], tuple[str, ...]]  # what pip installs for it on emulated chips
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
        keys = [(name, cell) for name in node.step.needs for cell in _awaited(steps[name], node.job)]
        needs = (
            *([images[node.awaited_image]] if node.awaited_image else []),
            *(nodes[key] for key in keys if key in nodes),
        )
        nodes[node.step.name, node.job.cell_id if node.step.matrix else ""] = replace(node, needs=needs)
    has_suites = any(planned.step.suite for planned in plan.steps)
    graph = Graph(workflow, (*images.values(), *nodes.values()), (), ())
    passes = ("--with-passes",) if graph.records_passes else ()
    if any(node.reads_carried_files for node in graph.nodes):
        graph = replace(
            graph, prepare_lines=(shlex.join(["ci_lib", "carry", f"--workflow={workflow.name}", *passes]),)
        )
    if has_suites:
        expect = ("--expect", plan.workflow, *setting.file_flag) if plan.workflow else ()
        words = ["ci_lib", "report", RESULTS, *expect, "--out", REPORT, f"--carry={workflow.name}", *passes]
        graph = replace(graph, report_lines=(f"mkdir -p {RESULTS}", shlex.join(words)))
    if has_suites and not workflow.allow_empty and all(node.condition for node in graph.suites):
        setting.warn(
            f"A run of {workflow.name!r} may have no test job, and then it fails. "
            "If that may pass, give the workflow `allow_empty: true`."
        )
    return graph


def arch_of(job: PlannedJob) -> str:
    return (job.cluster or job.runner or Runner).arch


def _records_passes(step: Step, job: PlannedJob) -> bool:
    return bool(step.options) or job.hosted.suite.records_passes


def _awaited(need: PlannedStep, job: PlannedJob) -> list[str]:
    """Return the cells of `need` that `job` waits for. A suite's default cell is no cell of a matrix."""
    return [other.cell_id if need.step.matrix else "" for other in need.awaited_by(job)]


def _node(setting: Setting, step: Step, job: PlannedJob) -> Node:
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
        lines=(USE_CANN, *step.run) if job.image and _may_have_cann(setting, job) else step.run,
        image=node.image or step.image or setting.platform.image,
        seconds=step.timeout,
    )


def _without_devices(setting: Setting, job: PlannedJob) -> tuple[str, ...]:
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


def _family(job: PlannedJob) -> Family | None:
    """Return the family of the job's devices, if it takes any and the pipeline shows which."""
    device = job.runner.device if job.runner else job.axes.get("device")
    backend = job.hosted.suite.backend
    found = families.owners(device) or [
        family
        for family in families.FAMILIES
        if backend and family.backend == families.device_backend(backend)
    ]
    return next((family for family in found if family.uses_devices), None)


def _may_have_cann(setting: Setting, job: PlannedJob) -> bool:
    """A job without devices may still import torch_npu, unless all of the pipeline's devices are of another kind."""
    own = _family(job)
    of_runners = [family for runner in setting.pipeline.runners for family in families.owners(runner.device)]
    kinds = {own.name} if own else {family.name for family in of_runners if family.uses_devices}
    return not kinds or "npu" in kinds or "cann" in job.axes


def _with_python(setting: Setting, node: Node) -> Node | None:
    """Give a job that names no image, runner or framework the platform's image, with the Python of its cell."""
    job, image = node.job, setting.platform.image
    if job.image or job.runner or job.cluster or not job.axes.keys().isdisjoint({*COMPONENTS} - {"python"}):
        return None
    return _in_python(node, image, job.axes.get("python", ""))


def _in_python(node: Node, image: str, python: str) -> Node | None:
    if not python:
        return replace(node, image=image)
    if not re.fullmatch(r"3\.\d\d(\.\d+)?", python):  # ci-lib itself needs 3.10
        return None
    if official := _PYTHON_IMAGE.fullmatch(image):
        return replace(node, image=f"{official[1]}{python}{official[2] or ''}")
    return None if image else replace(node, python=python)


def _emulated(setting: Setting, node: Node) -> Node:
    """It runs where jobs without devices do, and pip installs what its image would have brought."""
    image, python = setting.platform.image, node.job.axes.get("python")
    placed = _in_python(node, image, python or emulation.PYTHON)
    if python and not placed:
        setting.warn(
            f"The emulated jobs of {node.job.suite!r} need Python {python} as their runner's `python3`."
        )
    hosted, otherwise = node.job.hosted, f"{{ echo {shlex.quote(emulation.INDEX_ADVICE)}; exit 1; }}"
    if not node.job.emulated and families.CPU.backend in hosted.suite.fallback:
        otherwise = _pip_install(hosted.fallback_packages)
    node = replace(placed or replace(node, image=image), pip_variables=(emulation.INDEX_VARIABLE,))
    return _in_cpu_environment(node, setting.packages_of(node.job), f" || {otherwise}")


def _pip_install(packages: tuple[str, ...]) -> str:
    return shlex.join(["pip", "install", "--quiet", "--cache-dir", PIP_CACHE, *packages])


def _in_cpu_environment(node: Node, packages: tuple[str, ...], otherwise: str = "") -> Node:
    if not packages:
        return node
    lines = (
        'python3 -m venv "$ci_lib_home/cpu"',
        '. "$ci_lib_home/cpu/bin/activate"',
        f'install -d -o "$(id -u)" {PIP_CACHE}',  # pip ignores a cache that belongs to another user
        _pip_install(packages) + otherwise,
    )
    key = digest(repr((packages, node.image, node.python, node.tags)))
    return replace(node, lines=lines, pip_cache=f"ci-lib.pip-{key}")


def _suite(setting: Setting, node: Node) -> Node:
    step, job, hosted = node.step, node.job, node.job.hosted
    falls_back = emulation.EMULATED in hosted.suite.fallback and not job.cell and not job.runner
    if job.emulated or falls_back:
        node = _emulated(setting, node)
    elif on_cpu := _with_python(setting, node):
        node = _in_cpu_environment(on_cpu, hosted.fallback_packages)
    elif not job.cluster:
        node = replace(node, lines=(USE_CANN,) if _may_have_cann(setting, job) else ())
        if not job.image and not (job.runner and job.matrix):
            owner = (
                f"matrix {job.matrix!r} has no image"
                if job.matrix
                else f"suite {job.suite!r} has no `default`"
            )
            setting.warn(f"The {owner}, so the runner's own environment must have its versions.")
    if hosted.mounts:
        setting.warn(
            f"The `mounts` of {job.suite!r} apply only on your machine. In CI, give the runners those volumes: "
            "`volumes` in GitLab's config.toml, or the pod's template."
        )
    command, seconds = setting.command("run", step.suite), math.ceil(hosted.job_timeout or JOB_SECONDS)
    if step.matrix:
        command += f' --matrix {shlex.quote(step.matrix)} --cell "$CI_LIB_CELL"'
    if job.emulated:
        command += f" --emulate {job.emulated}"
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
    return replace(
        node,
        lines=(*node.lines, f'{command} --here --deadline "$(deadline {seconds})"'),
        family=_family(job) if job.runner else None,
        seconds=seconds + HEADROOM_SECONDS,
    )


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
            own_lines=(f"{command} --arch {arch_of(job)} --log-in --push",),
            image=setting.platform.image,
            has_builder=builder is not None,
            seconds=BUILD_SECONDS,
        )
        yield tag, node
