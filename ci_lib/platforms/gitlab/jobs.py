"""The GitLab jobs of one workflow."""

from __future__ import annotations

import math

from ci_lib.model.errors import Exit, UsageError
from ci_lib.model.pipeline import GitLab, Step
from ci_lib.model.slugs import digest, slug
from ci_lib.platforms import scripts
from ci_lib.platforms.conditions import Condition
from ci_lib.platforms.gitlab.names import Names
from ci_lib.platforms.gitlab.rules import rules
from ci_lib.platforms.gitlab.templates import BASE, BUILD, DIND, FIRST_STAGE, LAST_STAGE, TEST
from ci_lib.platforms.graph import USE_CANN, Graph, Kind, Node
from ci_lib.platforms.scripts import CARRIED, CARRIED_PASSES, PIP_CACHE, PREVIOUS, REPORT, RESULTS
from ci_lib.platforms.writing import Inline, merged

MAX_NEEDS, MAX_CACHES, MAX_KEY_FILES = 50, 4, 2
# A Maintainer's merge request gets the caches of the protected branches, unless its keys differ from theirs.
# Both variables are empty in any other pipeline.
_OF_THIS_REQUEST, _OF_ANY_REQUEST = "${CI_MERGE_REQUEST_IID}", "${CI_MERGE_REQUEST_PROJECT_ID}"


class WorkflowJobs:
    """Makes `entries`, by name, and the `stages` between the shared first and last."""

    def __init__(
        self, graph: Graph, gitlab: GitLab, name: str, trigger: str, names: Names, stages: Names
    ) -> None:
        self.entries: dict[str, object] = {}
        self.stages: list[str] = []
        self._graph, self._gitlab, self._name, self._trigger = graph, gitlab, name, trigger
        self._names, self._stage_names = names, stages
        self._stage_of: dict[str, tuple[str, int]] = {}
        self._stages: dict[tuple[str, int], str] = {}
        self._templates: dict[object, str] = {}
        self._name_of: dict[Node, str] = {}
        # A push must not cancel the nightly of its branch.
        interruptible = {"schedule", "manual"}.isdisjoint(graph.workflow.when)
        self._common = self._add(
            {"rules": rules(trigger, Condition()), "interruptible": interruptible}, hidden=True
        )
        self._previous = self._add_previous() if graph.prepare_lines else ""
        for node in graph.nodes:
            self._name_of[node] = self._add_image(node) if node.kind is Kind.IMAGE else self._add_job(node)
        if graph.report_lines:
            self._add_report()

    def _add_previous(self) -> str:
        job = {
            "extends": (BASE, self._common),
            "stage": FIRST_STAGE,
            "needs": (),
            **self._anywhere(),
            "allow_failure": True,
            "cache": self._carried(policy="pull"),
            "script": list(self._graph.prepare_lines),
            "artifacts": Inline(paths=(PREVIOUS,)),
        }
        return self._add(job, "previous")

    def _add_image(self, node: Node) -> str:
        shared = {
            "extends": (BUILD if node.has_builder else DIND, self._common),
            "rules": rules(self._trigger, node.condition) if node.condition else None,
            "tags": node.tags or None,
            "timeout": _minutes(node.seconds),
        }
        entry = {
            "extends": self._template(shared, "image", node),
            "allow_failure": node.may_fail or None,
            "script": list(node.own_lines),
        }
        return self._add(entry, "image", node.job.cell_id)

    def _add_job(self, node: Node) -> str:
        step, is_suite = node.step, node.kind is Kind.SUITE
        tolerated = Inline(exit_codes=int(Exit.NOTHING_RAN)) if self._graph.may_run_nothing(node) else None
        shared = {
            "extends": (TEST, self._common) if is_suite else self._common,
            "stage": self._stage(step),
            "rules": rules(self._trigger, node.condition, step.when) if _is_optional(node) else None,
            "tags": node.tags or None,
            "timeout": _minutes(node.seconds),
            "parallel": node.shards if node.shards > 1 else None,
            "allow_failure": node.may_fail or tolerated,
            "cache": self._caches(node) or None,
            "script": None if node.own_lines else _script(node),
            "artifacts": Inline(paths=(RESULTS, *node.artifacts) if is_suite else node.artifacts)
            if node.artifacts
            else None,
        }
        image = f"$CI_LIB_REGISTRY/{node.image}" if node.is_built else node.image
        own = {
            **self._waits(node),
            "image": Inline(name=image, entrypoint=("",))
            if node.job.image or node.job.cluster
            else image or None,
            "variables": Inline(CI_LIB_CELL=node.job.cell_id) if step.matrix else None,
        }
        if node.own_lines:
            own["script"] = [*node.own_lines, *_script(node)]
        if not step.matrix:
            return self._add(merged({**shared, **own}, step.gitlab), step.name)
        passed = {key: value for key, value in step.gitlab.items() if key in own}
        template = self._template(merged(shared, step.gitlab), step.name, node)
        return self._add(merged({"extends": template, **own}, passed), step.name, node.job.cell_id)

    def _add_report(self) -> None:
        job = {
            "extends": (BASE, self._common),
            "stage": LAST_STAGE,
            "rules": rules(self._trigger, Condition(), "always"),
            **self._anywhere(),
            "cache": self._carried(when="always"),
            "script": list(self._graph.report_lines),
            "artifacts": Inline(when="always", paths=(REPORT,)),
            # Unlike `needs`, this has no limit.
            "dependencies": [self._name_of[node] for node in self._graph.suites],
        }
        self._add(job, "report")

    def _waits(self, node: Node) -> dict[str, object]:
        """Past GitLab's limit on `needs`, a job waits for all earlier stages instead."""
        needs = [
            (self._name_of[need], bool(need.artifacts) or node.takes_results_of(need), _is_optional(need))
            for need in node.needs
        ]
        if node.reads_carried_files:
            needs.append((self._previous, True, False))
        if sum(need.shards for need in node.needs) + node.reads_carried_files > MAX_NEEDS:
            return {"dependencies": tuple(name for name, has_files, _ in needs if has_files)}
        entries = [
            Inline(job=name, artifacts=None if has_files else False, optional=is_optional or None)
            for name, has_files, is_optional in needs
        ]
        return {"needs": entries or ()}

    def _caches(self, node: Node) -> list[object]:
        step = node.step
        if len(step.cache) > MAX_CACHES or any(len(cache.key_files) > MAX_KEY_FILES for cache in step.cache):
            raise UsageError(
                f"GitLab takes {MAX_CACHES} caches for a job, each with {MAX_KEY_FILES} `key_files`, and the step "
                f"{step.name!r} has more. Name the folder that holds the files."
            )
        caches: list[object] = []
        cell = "-$CI_LIB_CELL" if step.matrix else ""
        for cache in step.cache:
            prefix = f"{_OF_ANY_REQUEST}{slug(cache.paths[0], 40)}-{digest(repr(cache.paths))}{cell}"
            key = Inline(files=cache.key_files, prefix=prefix) if cache.key_files else prefix
            caches.append(Inline(key=key, paths=cache.paths))
        if node.pip_cache and len(caches) < MAX_CACHES:
            caches.append(Inline(key=_OF_ANY_REQUEST + node.pip_cache, paths=(PIP_CACHE,)))
        return caches

    def _stage(self, step: Step) -> str:
        """A step gets a later stage than all that it needs, so that the stages alone keep the order."""
        known = (self._stage_of[name] for name in step.needs if name in self._stage_of)
        peers = [depth for stage, depth in known if stage == step.stage]
        key = self._stage_of[step.name] = (step.stage, max(peers, default=0) + 1)
        if key not in self._stages:
            parts = (self._name, step.stage or "test", str(key[1]) if peers else "")
            self._stages[key] = self._stage_names.take(*parts)
            self.stages.append(self._stages[key])
        return self._stages[key]

    def _template(self, entry: object, name: str, node: Node) -> str:
        key = name, repr(entry)
        if key not in self._templates:
            self._templates[key] = self._add(
                entry, name, node.job.runner.device if node.job.runner else "", hidden=True
            )
        return self._templates[key]

    def _add(self, entry: object, *parts: str, hidden: bool = False) -> str:
        name = self._names.take(self._name, *parts, hidden=hidden)
        self.entries[name] = entry
        return name

    def _anywhere(self) -> dict[str, object]:
        return {"image": self._gitlab.image, "tags": self._gitlab.tags or None}

    def _carried(self, **settings: str) -> object:
        paths: dict[str, tuple[str, ...]] = {f"ci-lib-{self._name}": CARRIED}
        if self._graph.records_passes:
            paths["ci-lib.passes"] = (CARRIED_PASSES,)
        return [
            Inline(key=f"{_OF_THIS_REQUEST}{key}-$CI_COMMIT_REF_SLUG", paths=files, **settings)
            for key, files in paths.items()
        ]


def _script(node: Node) -> list[str]:
    if node.kind is Kind.SUITE:
        return [*node.lines[:-1], f"({node.lines[-1]}) || keep_attempt"]
    return [scripts.USE_CANN, *node.lines] if USE_CANN in node.lines else list(node.lines)


def _is_optional(node: Node) -> bool:
    """Say whether the job has rules of its own. They may leave it out of a pipeline that a needing job is in."""
    return bool(node.condition) or (node.kind is not Kind.IMAGE and node.step.when != "success")


def _minutes(seconds: float | None) -> str | None:
    return f"{math.ceil(seconds / 60)}m" if seconds else None
