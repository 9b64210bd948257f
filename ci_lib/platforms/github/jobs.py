"""The GitHub jobs of one workflow. The cells and shards of a step that run alike are one job, with a matrix."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ci_lib.model import references
from ci_lib.model.errors import UsageError
from ci_lib.model.pipeline import Pipeline
from ci_lib.model.slugs import slug
from ci_lib.platforms import scripts
from ci_lib.platforms.github import shell, steps, text
from ci_lib.platforms.github.steps import Step
from ci_lib.platforms.github.text import Ids, expression
from ci_lib.platforms.graph import Graph, Kind, Node
from ci_lib.platforms.variables import LABELS_VARIABLE, TOKEN_VARIABLE
from ci_lib.platforms.writing import Inline, Shared, merged

MAX_MATRIX, MAX_MINUTES, MAX_NAME = 256, 5 * 24 * 60, 100
MAX_ARTIFACTS = 1000  # that a download lists
_OWN_ARTIFACTS = 4  # what earlier runs recorded, the report, and two stores
PREPARE, CLOSING = "prepare", "result"

_TOOLS = ".buildctl_cache"  # no image's tag depends on a folder of such a name
_STATUS = {"success": "!cancelled() && !failure()", "failure": "failure()", "always": "!cancelled()"}
_LABELS = "github.event.pull_request.labels.*.name"
_IS_FORK = "github.event.pull_request.head.repo.id != github.event.pull_request.base.repo.id"
_SHM_BYTES = 16 << 30  # a limit, not a reservation. Docker's own 64 MB is too little for a collective.
_LOGIN = {
    "username": expression("secrets.CI_LIB_REGISTRY_USER"),
    "password": expression("secrets.CI_LIB_REGISTRY_PASSWORD"),
}


@dataclass(frozen=True)
class _Matrix:
    """What the instances of one job have. A field in which they agree is written out, not looked up."""

    rows: list[dict[str, str]]

    def __getitem__(self, field: str) -> str:
        return expression(f"matrix.{field}") if field in self._varying() else self.rows[0][field]

    def strategy(self) -> dict[str, object] | None:
        varying = self._varying()
        rows = [Inline({field: row[field] for field in varying}) for row in self.rows]
        return {"fail-fast": False, "matrix": {"include": rows}} if varying else None

    def _varying(self) -> list[str]:
        return [field for field in self.rows[0] if len({row[field] for row in self.rows}) > 1]


class WorkflowJobs:
    def __init__(self, graph: Graph, pipeline: Pipeline, name: str) -> None:
        self._graph, self._pipeline, self._github, self._name = graph, pipeline, pipeline.github, name
        self._ids = Ids(PREPARE, CLOSING)
        self._ids_of: dict[Node, tuple[str, ...]] = {}
        self._number_of = {node: number for number, node in enumerate(graph.nodes)}
        self._sizes = Counter(node.step.name for node in graph.nodes if node.kind is not Kind.IMAGE)
        self._step_numbers = {step: number for number, step in enumerate(self._sizes)}
        changes = dict.fromkeys(node.condition.changes for node in graph.nodes if node.condition.changes)
        self._outputs = {paths: f"changes{number}" for number, paths in enumerate(changes, 1)}
        self._check_artifacts()
        self.entries: dict[str, object] = {}
        if graph.prepare_lines or self._outputs:
            self.entries[PREPARE] = _returning_files(self._prepare())
        for nodes in self._groups():
            self._add(nodes)
        self.entries[CLOSING] = _returning_files(self._closing())

    def _check_artifacts(self) -> None:
        count = sum(
            node.shards * ((node.kind is Kind.SUITE) + bool(node.artifacts)) for node in self._graph.nodes
        )
        if count + _OWN_ARTIFACTS > MAX_ARTIFACTS:
            raise UsageError(
                f"The workflow {self._graph.workflow.name!r} would upload {count:,} artifacts, and GitHub's download "
                f"finds only {MAX_ARTIFACTS:,}. Use fewer cells or shards, or split the workflow."
            )

    def _groups(self) -> Iterator[list[Node]]:
        alike: dict[object, list[list[Node]]] = {}
        for node in self._graph.nodes:
            step = "" if node.kind is Kind.IMAGE else node.step.name
            place = (node.tags, bool(node.image), bool(node.python), _options(node))
            key = (node.kind, step, place, node.condition, node.may_fail, node.lines)
            groups = alike.setdefault(key, [[]])
            if (len(groups[-1]) + 1) * node.shards > MAX_MATRIX:
                groups.append([])
            groups[-1].append(node)
        return (group for groups in alike.values() for group in groups)

    def _add(self, nodes: Sequence[Node]) -> None:
        first, is_image = nodes[0], nodes[0].kind is Kind.IMAGE
        matrix = _Matrix([self._row(node, shard) for node in nodes for shard in range(1, node.shards + 1)])
        needs = [PREPARE] if first.reads_carried_files or first.condition.changes else []
        needs += dict.fromkeys(name for node in nodes for need in node.needs for name in self._ids_of[need])
        logs_in = first.is_built and self._github.login
        job: dict[str, Any] = {
            "name": matrix["name"],
            "needs": tuple(needs) or None,
            "if": self._condition(first, bool(needs)),
            "runs-on": _labels(first.tags or self._default_tags(first)),
            "container": _container(matrix["image"], _options(first), _LOGIN if logs_in else None),
            "timeout-minutes": _minutes(first),
            # One image's failure must hold up only its own cells, which then cannot start.
            "continue-on-error": first.may_fail or is_image or None,
            "strategy": matrix.strategy(),
            "steps": self._steps(first, matrix),
        }
        job = _returning_files(job if is_image else merged(job, first.step.github))
        variants = (
            _with_fork_variant(job) if logs_in and "merge_request" in self._graph.workflow.when else {"": job}
        )
        title, device = "images" if is_image else first.step.name, first.job.axes.get("device", "")
        entries = {self._ids.take(title, device, ending): variant for ending, variant in variants.items()}
        self.entries.update(entries)
        self._ids_of.update(dict.fromkeys(nodes, tuple(entries)))

    def _row(self, node: Node, shard: int) -> dict[str, str]:
        title = "image" if node.kind is Kind.IMAGE else slug(node.step.name, 40)
        inputs = self._patterns([need for need in node.needs if need.artifacts], "files")
        inputs += self._patterns([need for need in node.needs if node.takes_results_of(need)], "results")
        ending = f" {shard}/{node.shards}" if node.shards > 1 else ""
        own_lines = _with_exec(node.own_lines) if node.kind is Kind.IMAGE else node.own_lines
        return {
            "name": f"{title} {node.job.cell_id}".strip()[: MAX_NAME - len(ending)] + ending,
            "cell": node.job.cell_id,
            "shard": str(shard),
            "key": f"{self._key(node)}-{shard}",
            "image": f"{self._registry()}/{node.image}" if node.is_built else text.value(node.image),
            "inputs": f"{{{','.join(inputs)}}}" if len(inputs) > 1 else "".join(inputs) or "none",
            "script": "\n".join(map(text.command, own_lines)),
            "python": node.python,
            "pip": node.pip_cache,
        }

    def _key(self, node: Node) -> str:
        return f"ci-lib-{self._step_numbers[node.step.name]}-{self._number_of[node]}"

    def _patterns(self, needs: Sequence[Node], kind: str) -> list[str]:
        """Return patterns for the names of their artifacts. One pattern stands for all the cells of a step."""
        counts = Counter(need.step.name for need in needs)
        keys = (
            self._key(need).rpartition("-")[0]
            if counts[need.step.name] == self._sizes[need.step.name]
            else self._key(need)
            for need in needs
        )
        return [f"{key}-*-{kind}" for key in dict.fromkeys(keys)]

    def _condition(self, node: Node, has_needs: bool) -> str | None:
        """A job that needs one which was left out still runs, as on GitLab."""
        condition, when = node.condition, "success" if node.kind is Kind.IMAGE else node.step.when
        terms = [_STATUS[when]] if has_needs else []
        if condition.switches:
            switches = [f"vars.{name}" for name in condition.switches]
            if condition.label:  # a fork sees no variable, and whoever adds the label has asked for the job
                switches.append(_IS_FORK)
            terms.append(f"({' || '.join(switches)})")
        if condition.label:
            terms.append(
                f"(github.event_name != 'pull_request' || contains({_LABELS}, {text.string(condition.label)}))"
            )
        if condition.changes:
            terms.append(f"needs.{PREPARE}.outputs.{self._outputs[condition.changes]} != 'false'")
        return expression(" && ".join(terms)) if terms else None

    def _steps(self, node: Node, matrix: _Matrix) -> list[Step]:
        found = [steps.checkout()]
        if matrix["inputs"] != "none":
            found += steps.download(matrix["inputs"])
        if node.kind is Kind.IMAGE:
            return [*found, *self._get_buildctl(), self._build(matrix)]
        if node.reads_carried_files:
            found.append(steps.download_previous())
        if node.python:
            found.append(steps.set_up_python(matrix["python"]))
        if node.pip_cache:
            found.append(steps.pip_cache(matrix["pip"]))
        for number, cache in enumerate(node.step.cache, 1):
            found += steps.cache(cache, matrix["cell"], number)
        is_suite = node.kind is Kind.SUITE
        found += [self._test(node, matrix), steps.STOP] if is_suite else [_commands(node, matrix)]
        if node.artifacts:
            found += steps.upload(f"{matrix['key']}-files", node.artifacts, "always()" if is_suite else None)
        if is_suite:  # the report gets every attempt
            found += steps.upload(f"{matrix['key']}-{steps.ATTEMPT}-results", [scripts.RESULTS], "always()")
        return found

    def _build(self, matrix: _Matrix) -> Step:
        env = {**steps.install_variables(self._github.install), "CI_LIB_REGISTRY": self._registry()}
        if self._github.login:
            env |= {"CI_REGISTRY_USER": _LOGIN["username"], "CI_REGISTRY_PASSWORD": _LOGIN["password"]}
        env |= {**steps.secrets(["BUILDKIT_HOST"]), "CI_LIB_SCRIPT": matrix["script"]}
        lines = [
            f"{shell.LOAD}; trust_checkout; install_ci_lib",
            *_export_secrets(["BUILDKIT_HOST"]),
            f'export CI_REGISTRY="${{CI_LIB_REGISTRY%%/*}}" PATH="$PATH:$PWD/{_TOOLS}"',
            'eval "$CI_LIB_SCRIPT"',
        ]
        return steps.run("Run", lines, env)

    def _test(self, node: Node, matrix: _Matrix) -> Step:
        hosted, env = node.job.hosted, steps.install_variables(self._github.install)
        passed = tuple(dict.fromkeys((*hosted.pass_env, *node.pip_variables)))
        env |= steps.secrets([*passed, *references.names_in(hosted.suite.values_of_env)])
        if node.job.cluster and node.awaited_image:
            env["CI_LIB_REGISTRY"] = self._registry()
        if node.step.matrix:
            env["CI_LIB_CELL"] = matrix["cell"]
        if node.shards > 1:
            env |= {"CI_NODE_INDEX": matrix["shard"], "CI_NODE_TOTAL": str(node.shards)}
        own = _with_exec(node.lines)
        if self._graph.may_run_nothing(node):
            own[-1] += " --allow-empty"
        start = f"{shell.LOAD}; allow_stop; trust_checkout; install_ci_lib"
        lines = [start, *_export_secrets(passed), steps.NO_COMMANDS, *map(text.command, own)]
        return steps.run("Run", lines, env)

    def _get_buildctl(self) -> list[Step]:
        if not self._github.buildctl_image:
            return []
        copy = f"mkdir -p {_TOOLS} && cp /usr/bin/buildctl {_TOOLS}/ && chown -R $(stat -c %u:%g .) {_TOOLS}"
        settings = Inline(entrypoint="sh", args=f'-c "{copy}"')
        return [{"uses": f"docker://{text.value(self._github.buildctl_image)}", "with": settings}]

    def _prepare(self) -> dict[str, object]:
        found = (
            [steps.checkout(depth=2), steps.find_changes(self._outputs)]
            if self._outputs
            else [steps.checkout()]
        )
        if self._graph.prepare_lines:
            found += steps.restore_carried(self._name, self._graph.records_passes)
            found += [
                self._reading_history("Read earlier runs", self._graph.prepare_lines, {}),
                steps.upload_previous(),
            ]
        return {
            **self._anywhere(),
            "continue-on-error": True,
            "outputs": {name: expression(f"steps.changes.outputs.{name}") for name in self._outputs.values()},
            "steps": found,
        }

    def _closing(self) -> dict[str, object]:
        """It always runs, because a required check that was skipped counts as passed."""
        failed = expression("contains(needs.*.result, 'failure') || contains(needs.*.result, 'cancelled')")
        verdict = steps.run(
            "Check the other jobs", ["echo 'A job failed, or was cancelled.'; exit 1"], when=failed
        )
        return {
            "name": f"{self._name} result",
            "needs": tuple(self.entries),
            "if": "always()",
            **self._anywhere(),
            "steps": [*(self._report() if self._graph.report_lines else ()), verdict],
        }

    def _report(self) -> list[Step]:
        switches = dict.fromkeys(name for node in self._graph.suites for name in node.condition.switches)
        env = {name: expression(f"vars.{name}") for name in switches}
        env[LABELS_VARIABLE] = expression(f"join({_LABELS}, ',')")
        return [
            steps.checkout(),
            *steps.download("ci-lib-*-results"),
            *steps.restore_carried(self._name, self._graph.records_passes),
            {**self._reading_history("Report", self._graph.report_lines, env), "id": "report"},
            steps.upload_unpacked("report", scripts.REPORT, steps.UNLESS_CANCELLED),
            *steps.save_carried(self._name, self._graph.records_passes),
        ]

    def _reading_history(self, name: str, lines: Sequence[str], env: dict[str, str]) -> Step:
        env = {
            **steps.install_variables(self._github.install),
            TOKEN_VARIABLE: expression("github.token"),
            **env,
        }
        return steps.run(name, [f"{shell.LOAD}; install_ci_lib", *map(text.command, lines)], env)

    def _anywhere(self) -> dict[str, object]:
        return {
            "runs-on": _labels(self._github.tags),
            "container": _container(text.value(self._github.image)),
            "permissions": Inline(
                contents="read", actions="read"
            ),  # the history is in earlier runs' artifacts
            "timeout-minutes": 30,
        }

    def _default_tags(self, node: Node) -> tuple[str, ...]:
        return ("self-hosted",) if node.job.runner or node.job.cluster else ()

    def _registry(self) -> str:
        named = text.value(self._pipeline.registry) or "$CI_LIB_REGISTRY"
        return re.sub(r"\$\{?(\w+)\}?", lambda found: expression(f"vars.{found[1]}"), named)


def _commands(node: Node, matrix: _Matrix) -> Step:
    lines = [f"{shell.LOAD}; trust_checkout"]
    if node.own_lines:
        lines.append('eval "$CI_LIB_SCRIPT"')
    env = {"CI_LIB_SCRIPT": matrix["script"]} if node.own_lines else None
    return steps.run("Run", [*lines, *map(text.command, node.lines)], env)


def _with_exec(lines: Sequence[str]) -> list[str]:
    """Let the last line's ci-lib replace the shell, so that it gets the runner's signals."""
    return [*lines[:-1], f"exec_{lines[-1]}"]


def _labels(tags: Sequence[str]) -> object:
    return tuple(map(text.value, tags)) or "ubuntu-latest"


def _container(image: str, options: str = "", credentials: dict[str, str] | None = None) -> object:
    return {"image": image, "options": options or None, "credentials": credentials} if image else None


def _options(node: Node) -> str:
    """Return the options of a job's container. ARC ignores them, and takes its pod's template instead."""
    if node.kind is not Kind.SUITE or node.job.cluster:
        return ""
    devices = node.family.container_options if node.family else ""
    return f"--shm-size {math.ceil((node.job.hosted.shm_size or _SHM_BYTES) / 2**20)}m {devices}".rstrip()


def _returning_files(job: dict[str, Any]) -> dict[str, Any]:
    return {**job, "steps": [*job["steps"], steps.RETURN_FILES]} if job["container"] else job


def _with_fork_variant(job: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """GitHub does not start a job whose credentials are empty. So a run without secrets gets a job without them."""
    condition = str(job["if"] or "").strip().removeprefix("${{").removesuffix("}}").strip()
    also = f"({condition}) && " if condition else ""
    job = {**job, "steps": Shared(job["steps"])}
    container = (
        {**job["container"], "credentials": None} if isinstance(job["container"], dict) else job["container"]
    )
    return {
        "": {**job, "if": expression(f"{also}github.secret_source != 'None'")},
        "fork": {
            **job,
            "name": f"{job['name']} (fork)",
            "if": expression(f"{also}github.secret_source == 'None'"),
            "container": container,
        },
    }


def _export_secrets(names: Sequence[str]) -> list[str]:
    prefix = references.CALLERS_PREFIX
    return [f'[ -z "${{{prefix}{name}:-}}" ] || export {name}="${prefix}{name}"' for name in names]


def _minutes(node: Node) -> int | None:
    if node.seconds and node.seconds > 60 * MAX_MINUTES:
        raise UsageError(f"GitHub ends every job after 5 days. Lower the time limit of {node.step.name!r}.")
    return math.ceil(node.seconds / 60) if node.seconds else None
