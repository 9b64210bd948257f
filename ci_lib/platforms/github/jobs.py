"""The GitHub jobs of one workflow. The cells and shards of a step that run alike are one job, with a matrix."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ci_lib.model import references
from ci_lib.model.errors import Exit, UsageError
from ci_lib.model.pipeline import Pipeline
from ci_lib.model.slugs import slug
from ci_lib.platforms import scripts
from ci_lib.platforms.github import steps, text
from ci_lib.platforms.github.steps import Step
from ci_lib.platforms.github.text import Ids, expression
from ci_lib.platforms.graph import Graph, Kind, Node
from ci_lib.platforms.variables import LABELS_VARIABLE
from ci_lib.platforms.writing import Inline, merged

MAX_MATRIX, MAX_MINUTES, MAX_NAME = 256, 5 * 24 * 60, 100
MAX_ARTIFACTS = 1000  # that a download lists
PREPARE, CLOSING = "prepare", "result"

_TOOLS = ".buildctl_cache"  # no image's tag depends on a folder of such a name
_STATUS = {"success": "!cancelled() && !failure()", "failure": "failure()", "always": "!cancelled()"}
_LABELS = "github.event.pull_request.labels.*.name"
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
        self._id_of: dict[Node, str] = {}
        self._number_of = {node: number for number, node in enumerate(graph.nodes)}
        self._sizes = Counter(node.step.name for node in graph.nodes if node.kind is not Kind.IMAGE)
        self._step_numbers = {step: number for number, step in enumerate(self._sizes)}
        changes = dict.fromkeys(node.condition.changes for node in graph.nodes if node.condition.changes)
        self._outputs = {paths: f"changes{number}" for number, paths in enumerate(changes, 1)}
        self._check_artifacts()
        self.entries: dict[str, object] = {PREPARE: self._prepare()} if graph.report_lines else {}
        for nodes in self._groups():
            self._add(nodes)
        self.entries[CLOSING] = self._closing()

    def _check_artifacts(self) -> None:
        count = sum(
            node.shards * ((node.kind is Kind.SUITE) + bool(node.artifacts)) for node in self._graph.nodes
        )
        if count + 2 > MAX_ARTIFACTS:
            raise UsageError(
                f"The workflow {self._graph.workflow.name!r} would upload {count:,} artifacts, and GitHub's download "
                f"finds only {MAX_ARTIFACTS:,}. Use fewer cells or shards, or split the workflow."
            )

    def _groups(self) -> Iterator[list[Node]]:
        alike: dict[object, list[list[Node]]] = {}
        for node in self._graph.nodes:
            step = "" if node.kind is Kind.IMAGE else node.step.name
            key = (node.kind, step, node.tags, node.condition, node.may_fail, node.lines, bool(node.image))
            groups = alike.setdefault(key, [[]])
            if (len(groups[-1]) + 1) * node.shards > MAX_MATRIX:
                groups.append([])
            groups[-1].append(node)
        return (group for groups in alike.values() for group in groups)

    def _add(self, nodes: Sequence[Node]) -> None:
        first, is_image = nodes[0], nodes[0].kind is Kind.IMAGE
        matrix = _Matrix([self._row(node, shard) for node in nodes for shard in range(1, node.shards + 1)])
        needs = [PREPARE] if first.reads_carried_files or first.condition.changes else []
        needs += dict.fromkeys(self._id_of[need] for node in nodes for need in node.needs)
        job = {
            "name": matrix["name"],
            "needs": tuple(needs) or None,
            "if": self._condition(first, bool(needs)),
            **self._place(first.tags or self._default_tags(first), matrix["image"], first.is_built),
            "timeout-minutes": _minutes(first),
            # One image's failure must hold up only its own cells, which then cannot start.
            "continue-on-error": first.may_fail or is_image or None,
            "strategy": matrix.strategy(),
            "steps": self._steps(first, matrix),
        }
        name = self._ids.take("images" if is_image else first.step.name, first.job.axes.get("device", ""))
        self.entries[name] = job if is_image else merged(job, first.step.github)
        self._id_of.update(dict.fromkeys(nodes, name))

    def _row(self, node: Node, shard: int) -> dict[str, str]:
        title = "image" if node.kind is Kind.IMAGE else slug(node.step.name, 40)
        inputs = self._patterns([need for need in node.needs if need.artifacts], "files")
        inputs += self._patterns([need for need in node.needs if node.takes_results_of(need)], "results")
        ending = f" {shard}/{node.shards}" if node.shards > 1 else ""
        return {
            "name": f"{title} {node.job.cell_id}".strip()[: MAX_NAME - len(ending)] + ending,
            "cell": node.job.cell_id,
            "shard": str(shard),
            "key": f"{self._key(node)}-{shard}",
            "image": f"{self._registry()}/{node.image}" if node.is_built else text.value(node.image),
            "inputs": f"{{{','.join(inputs)}}}" if len(inputs) > 1 else "".join(inputs) or "none",
            "script": "\n".join(map(text.command, node.own_lines)),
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
            terms.append(f"({' || '.join(f'vars.{name}' for name in condition.switches)})")
        if condition.label:
            terms.append(
                f"(github.event_name != 'pull_request' || contains({_LABELS}, {text.string(condition.label)}))"
            )
        if condition.changes:
            terms.append(f"needs.{PREPARE}.outputs.{self._outputs[condition.changes]} != 'false'")
        return expression(" && ".join(terms)) if terms else None

    def _steps(self, node: Node, matrix: _Matrix) -> list[Step]:
        found = [steps.CHECKOUT]
        if matrix["inputs"] != "none":
            found += steps.download(matrix["inputs"])
        found += [steps.download_carried()] * node.reads_carried_files
        if node.kind is Kind.IMAGE:
            return [*found, *self._get_buildctl(), self._script(node, matrix)]
        found += [*(steps.cache(one, matrix["cell"]) for one in node.step.cache), self._script(node, matrix)]
        is_suite = node.kind is Kind.SUITE
        if node.artifacts:
            found += steps.upload(f"{matrix['key']}-files", node.artifacts, "always()" if is_suite else None)
        return found + (
            steps.upload(f"{matrix['key']}-results", [scripts.RESULTS], "always()") if is_suite else []
        )

    def _script(self, node: Node, matrix: _Matrix) -> Step:
        lines, env = steps.install(self._github.install) if node.kind is not Kind.COMMANDS else ([], {})
        lines, own = [steps.TRUST_CHECKOUT, *lines], list(map(text.command, node.lines))
        if node.kind is Kind.IMAGE:
            env["CI_LIB_REGISTRY"] = self._registry()
            env |= {
                f"CI_REGISTRY_{name}": one
                for name, one in zip(("USER", "PASSWORD"), _LOGIN.values())
                if self._github.login
            }
            env |= steps.secrets(["BUILDKIT_HOST"])
            lines += [
                *_taken_over(["BUILDKIT_HOST"]),
                f'export CI_REGISTRY="${{CI_LIB_REGISTRY%%/*}}" PATH="$PATH:$PWD/{_TOOLS}"',
            ]
            lines.append(scripts.LOG_IN.rstrip())
        elif node.kind is Kind.SUITE:
            hosted = node.job.hosted
            env |= steps.secrets([*hosted.pass_env, *references.names_in(hosted.suite.values_of_env)])
            env |= {"CI_LIB_REGISTRY": self._registry()} if node.job.cluster and node.awaited_image else {}
            env |= {"CI_LIB_CELL": matrix["cell"]} if node.step.matrix else {}
            env |= (
                {"CI_NODE_INDEX": matrix["shard"], "CI_NODE_TOTAL": str(node.shards)}
                if node.shards > 1
                else {}
            )
            lines += [
                *_taken_over(hosted.pass_env),
                scripts.USE_CANN.rstrip(),
                scripts.DEADLINE.rstrip(),
                steps.NO_COMMANDS,
            ]
            if self._graph.may_run_nothing(node):
                own[-1] = f'({own[-1]}) || {{ code=$?; [ "$code" = {Exit.NOTHING_RAN:d} ] || exit "$code"; }}'
        if node.own_lines:
            env["CI_LIB_SCRIPT"] = matrix["script"]
            lines.append('eval "$CI_LIB_SCRIPT"')
        return steps.run("Run", [*lines, *own], env)

    def _get_buildctl(self) -> list[Step]:
        image, copy = self._github.buildctl_image, f'-c "mkdir -p {_TOOLS} && cp /usr/bin/buildctl {_TOOLS}/"'
        return [{"uses": f"docker://{text.value(image)}", "with": {"entrypoint": "sh", "args": copy}}] * bool(
            image
        )

    def _prepare(self) -> dict[str, object]:
        outputs = {name: expression(f"steps.changes.outputs.{name}") for name in self._outputs.values()}
        finding = steps.find_changes(self._outputs) if outputs else []
        return {
            **self._anywhere(),
            "continue-on-error": True,
            "outputs": outputs,
            "steps": [*finding, *steps.restore_carried(self._name, self._graph.records_passes)],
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
        lines, env = steps.install(self._github.install)
        switches = dict.fromkeys(name for node in self._graph.suites for name in node.condition.switches)
        env |= {name: expression(f"vars.{name}") for name in switches}
        env[LABELS_VARIABLE] = expression(f"join({_LABELS}, ',')")
        return [
            steps.CHECKOUT,
            *steps.download("ci-lib-*-results"),
            steps.download_carried(),
            steps.run("Report", [*lines, *map(text.command, self._graph.report_lines)], env),
            steps.upload_as_it_is("report", scripts.REPORT, steps.UNLESS_CANCELLED),
            *steps.save_carried(self._name, self._graph.records_passes),
        ]

    def _anywhere(self) -> dict[str, object]:
        return {**self._place(self._github.tags, text.value(self._github.image)), "timeout-minutes": 30}

    def _default_tags(self, node: Node) -> tuple[str, ...]:
        return ("self-hosted",) if node.job.runner or node.job.cluster else ()

    def _place(self, tags: Sequence[str], image: str, is_built: bool = False) -> dict[str, object]:
        container = {"image": image, "credentials": _LOGIN if is_built and self._github.login else None}
        return {
            "runs-on": tuple(map(text.value, tags)) or "ubuntu-latest",
            "container": container if image else None,
        }

    def _registry(self) -> str:
        named = text.value(self._pipeline.registry) or "$CI_LIB_REGISTRY"
        return re.sub(r"\$\{?(\w+)\}?", lambda found: expression(f"vars.{found[1]}"), named)


def _taken_over(names: Sequence[str]) -> list[str]:
    prefix = references.CALLERS_PREFIX
    return [f'[ -z "${{{prefix}{name}:-}}" ] || export {name}="${prefix}{name}"' for name in names]


def _minutes(node: Node) -> int | None:
    if node.seconds and node.seconds > 60 * MAX_MINUTES:
        raise UsageError(f"GitHub ends every job after 5 days. Lower the time limit of {node.step.name!r}.")
    return math.ceil(node.seconds / 60) if node.seconds else None
