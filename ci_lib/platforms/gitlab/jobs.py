"""The GitLab jobs of one workflow."""

from __future__ import annotations

import math
import shlex
from collections.abc import Sequence

from ci_lib.model.errors import Exit, UsageError
from ci_lib.model.pipeline import GitLab, Step
from ci_lib.model.slugs import digest, slug
from ci_lib.platforms.conditions import Condition
from ci_lib.platforms.gitlab.names import Names
from ci_lib.platforms.gitlab.rules import rules
from ci_lib.platforms.gitlab.templates import BASE, BUILD, DIND, FETCH_PASSES, FIRST_STAGE, LAST_STAGE, TEST
from ci_lib.platforms.graph import Graph, Kind, Node
from ci_lib.platforms.scripts import CARRIED, CARRIED_PASSES, PREVIOUS, REPORT, RESULTS
from ci_lib.platforms.writing import Inline, merged

MAX_NEEDS, MAX_CACHES, MAX_KEY_FILES = 50, 4, 2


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
        self._previous_script = [f"mkdir -p {REPORT} && mv {REPORT} {PREVIOUS}"]
        self.report_job = ""
        self._previous = self._add_previous() if graph.report_lines else ""
        for node in graph.nodes:
            self._name_of[node] = self._add_image(node) if node.kind is Kind.IMAGE else self._add_job(node)
        if graph.report_lines:
            self._add_report()

    def fetch_passes(self, report_jobs: Sequence[str]) -> None:
        """A merge request cannot read the cache of a protected branch, but it can read its artifacts."""
        if self._graph.records_passes and report_jobs:
            self._previous_script += [FETCH_PASSES, shlex.join(["fetch_passes", *report_jobs])]

    def _add_previous(self) -> str:
        """One job reads the cache for all: shards that saw different durations would split differently."""
        job = {
            "extends": self._common,
            "stage": FIRST_STAGE,
            "needs": (),
            **self._anywhere(),
            "allow_failure": True,
            "cache": self._carried(policy="pull"),
            "script": self._previous_script,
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
            "script": None if node.own_lines else list(node.lines),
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
            own["script"] = [*node.own_lines, *node.lines]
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
            "cache": self._carried(policy="push", when="always"),
            "script": list(self._graph.report_lines),
            "artifacts": Inline(when="always", paths=(REPORT,)),
            # Unlike `needs`, this has no limit.
            "dependencies": [self._previous, *map(self._name_of.__getitem__, self._graph.suites)],
        }
        self.report_job = self._add(job, "report")

    def _waits(self, node: Node) -> dict[str, object]:
        """Past GitLab's limit on `needs`, a job waits for all earlier stages instead."""
        needs = [
            (self._name_of[need], bool(need.artifacts) or node.takes_results_of(need), _is_optional(need))
            for need in node.needs
        ]
        needs += [(self._previous, True, False)] * node.reads_carried_files
        if sum(need.shards for need in node.needs) + node.reads_carried_files > MAX_NEEDS:
            return {"dependencies": tuple(name for name, has_files, _ in needs if has_files)}
        entries = [
            Inline(job=name, artifacts=None if has_files else False, optional=is_optional or None)
            for name, has_files, is_optional in needs
        ]
        return {"needs": entries or ()}

    def _caches(self, node: Node) -> list[object]:
        step = node.step
        if len(step.cache) > MAX_CACHES or any(len(one.key_files) > MAX_KEY_FILES for one in step.cache):
            raise UsageError(
                f"GitLab takes {MAX_CACHES} caches for a job, each with {MAX_KEY_FILES} `key_files`, and the step "
                f"{step.name!r} has more. Name the folder that holds the files."
            )
        caches: list[object] = []
        for one in step.cache:
            prefix = f"{slug(one.paths[0], 40)}-{digest(repr(one.paths))}" + "-$CI_LIB_CELL" * bool(
                step.matrix
            )
            key = Inline(files=one.key_files, prefix=prefix) if one.key_files else prefix
            caches.append(Inline(key=key, paths=one.paths))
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
        own = Inline(key=f"ci-lib-{self._name}-$CI_COMMIT_REF_SLUG", paths=CARRIED, **settings)
        passes = Inline(key="ci-lib.passes-$CI_COMMIT_REF_SLUG", paths=(CARRIED_PASSES,), **settings)
        return [own, passes] if self._graph.records_passes else own


def _is_optional(node: Node) -> bool:
    """Say whether the job has rules of its own. They may leave it out of a pipeline that a needing job is in."""
    return bool(node.condition) or (node.kind is not Kind.IMAGE and node.step.when != "success")


def _minutes(seconds: float | None) -> str | None:
    return f"{math.ceil(seconds / 60)}m" if seconds else None
