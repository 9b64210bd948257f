"""The GitLab jobs of one workflow."""

from __future__ import annotations

import math
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field

from ci_lib.model.errors import Exit
from ci_lib.model.pipeline import Pipeline, Runner, Step
from ci_lib.model.plan import Job, Plan
from ci_lib.platforms.gitlab import placement
from ci_lib.platforms.gitlab.names import Names
from ci_lib.platforms.gitlab.placement import ImageTags
from ci_lib.platforms.gitlab.templates import BASE, BUILD, DIND, FIRST_STAGE, LAST_STAGE, RESULTS, TEST
from ci_lib.platforms.gitlab.writing import Inline

MAX_NEEDS = 50
JOB_SECONDS = 3600
HEADROOM_SECONDS = 1800  # to pull a CANN image, install, stop and upload

_PREVIOUS = "ci-previous"
_REPORT = "ci-report"


@dataclass(frozen=True)
class Setting:
    """What all workflows of one file share."""

    pipeline: Pipeline
    tags: ImageTags
    file_flag: tuple[str, ...]  # how commands name the pipeline
    names: Names = field(default_factory=Names)
    stage_names: Names = field(default_factory=Names)


@dataclass(frozen=True)
class _Need:
    job: str
    instances: int = 1
    artifacts: bool = False
    optional: bool = False  # Its rules may leave it out of a pipeline that the needing job is in.


class WorkflowJobs:
    """Makes `entries`, by name, and the `stages` between the shared first and last."""

    def __init__(self, setting: Setting, plan: Plan, name: str, condition: str, interruptible: bool) -> None:
        self.entries: dict[str, object] = {}
        self.stages: list[str] = []
        self._setting = setting
        self._gitlab = setting.pipeline.gitlab
        self._plan = plan
        self._name = name
        self._condition = condition
        self._common = self._add(
            {"rules": placement.rules(condition), "interruptible": interruptible}, hidden=True
        )
        self._stage_of: dict[str, tuple[str, int]] = {}
        self._stage_names: dict[tuple[str, int], str] = {}
        self._made: dict[str, list[_Need]] = {}  # by step

        placed = [(one.step, [job for job in one.jobs if _is_placed(job)]) for one in plan.steps]
        has_suites = any(step.suite for step, _ in placed)
        self._previous = [self._add_previous()] if has_suites else []
        self._images = self._add_images(placed)
        for step, jobs in placed:
            self._made[step.name] = self._add_suite(step, jobs) if step.suite else [self._add_command(step)]
        if has_suites:
            self._add_report([step for step, _ in placed if step.suite])

    def _add_previous(self) -> _Need:
        """One job reads the cache for all: shards that saw different durations would split differently."""
        job = {
            "extends": self._common,
            "stage": FIRST_STAGE,
            "needs": (),
            **self._anywhere(),
            "allow_failure": True,
            "cache": self._cache(policy="pull"),
            "script": [f"mkdir -p {_REPORT} && mv {_REPORT} {_PREVIOUS}"],
            "artifacts": Inline(paths=(_PREVIOUS,)),
        }
        return _Need(self._add(job, "previous"), artifacts=True)

    def _add_images(self, placed: Sequence[tuple[Step, list[Job]]]) -> dict[str, _Need]:
        """One job for each image, however many cells and suites use it."""
        users: dict[str, list[tuple[Step, Job]]] = {}
        for step, jobs in placed:
            for job in filter(placement.is_built, jobs):
                users.setdefault(self._image_tag(job), []).append((step, job))
        templates: dict[Runner | None, str] = {}
        images = {}
        for tag, its in users.items():
            job = its[0][1]
            if job.runner not in templates:
                templates[job.runner] = self._add_builder(job)
            runners = dict.fromkeys(user.runner for _, user in its)
            build = self._command("build", job.suite, "--matrix", job.matrix, "--cell", job.cell_id)
            entry = {
                "extends": templates[job.runner],
                "rules": placement.rules(self._condition, runners) if len(runners) > 1 else None,
                "allow_failure": all(step.allow_failure for step, _ in its) or None,
                "script": [f"log_in; {build} --arch {placement.arch_of(job)} --push"],
            }
            images[tag] = _Need(self._add(entry, "image", job.cell_id))
        return images

    def _add_builder(self, job: Job) -> str:
        """Without a builder, the runner that will use the image builds it: that one exists, and fits."""
        tags = self._gitlab.builders.get(placement.arch_of(job))
        template = {
            "extends": (DIND if tags is None else BUILD, self._common),
            "rules": self._rules(job.runner),
            "tags": (self._tags(job.runner) if tags is None else tags) or None,
        }
        return self._add(template, "image", job.runner.device if job.runner else "", hidden=True)

    def _add_command(self, step: Step) -> _Need:
        job = {
            "extends": self._common,
            "stage": self._stage(step),
            **_waits(self._needs(step)),
            "image": step.image or self._gitlab.image,
            "tags": step.tags or self._gitlab.tags or None,
            "timeout": _minutes(step.timeout) if step.timeout else None,
            "allow_failure": step.allow_failure or None,
            "script": list(step.run),
            "artifacts": Inline(paths=step.artifacts) if step.artifacts else None,
        }
        return _Need(self._add(job, step.name), artifacts=bool(step.artifacts))

    def _add_suite(self, step: Step, jobs: Sequence[Job]) -> list[_Need]:
        hosted = self._setting.pipeline.suites[step.suite]
        stage = self._stage(step)
        needs = [*self._needs(step), *(self._previous if hosted.shards > 1 else ())]
        seconds = math.ceil(hosted.job_timeout or JOB_SECONDS)
        # A shard may get no test. The report checks that every test ran in one of them.
        tolerated = Inline(exit_codes=int(Exit.NOTHING_RAN)) if hosted.shards > 1 else None
        made = []
        for runner in dict.fromkeys(job.runner for job in jobs):
            its = [job for job in jobs if job.runner == runner]
            is_plain = not step.matrix or all(map(placement.is_plain, its))
            shared = {
                "extends": (TEST, self._common),
                "stage": stage,
                "rules": self._rules(runner, hosted.changes),
                "tags": self._tags(runner) or None,
                "timeout": _minutes(seconds + HEADROOM_SECONDS),
                "parallel": hosted.shards if hosted.shards > 1 else None,
                "allow_failure": step.allow_failure or tolerated,
                "script": self._test_script(step, seconds, is_plain),
                "image": self._gitlab.image if is_plain else None,
            }
            if step.matrix:
                template = self._add(shared, step.name, runner.device if runner else "", hidden=True)
                names = [self._add_cell(step, job, template, needs) for job in its]
            else:
                names = [self._add({**shared, **_waits(needs)}, step.name)]
            optional = shared["rules"] is not None
            made += [_Need(name, hosted.shards, optional=optional) for name in names]
        return made

    def _add_cell(self, step: Step, job: Job, template: str, needs: Sequence[_Need]) -> str:
        image = job.image.ready if job.image else ""
        if placement.is_built(job):
            image = f"$CI_LIB_REGISTRY/{self._image_tag(job)}"
            needs = [self._images[self._image_tag(job)], *needs]
        entry = {
            "extends": template,
            **_waits(needs),
            "image": Inline(name=image, entrypoint=("",)) if image else None,
            "variables": Inline(CI_LIB_CELL=job.cell_id),
        }
        return self._add(entry, step.name, job.cell_id)

    def _test_script(self, step: Step, seconds: int, is_plain: bool) -> list[str]:
        hosted = self._setting.pipeline.suites[step.suite]
        command = self._command("run", step.suite)
        if step.matrix:
            command += f' --matrix {shlex.quote(step.matrix)} --cell "$CI_LIB_CELL"'
        script = [] if is_plain else ["use_cann"]
        if is_plain and hosted.fallback_packages:
            script += ['python3 -m venv "$ci_lib_home/cpu"', '. "$ci_lib_home/cpu/bin/activate"']
            script.append(shlex.join(["pip", "install", "--quiet", *hosted.fallback_packages]))
        if hosted.shards > 1:
            command += ' --shard "$CI_NODE_INDEX/$CI_NODE_TOTAL" ' + _if_present(
                "--durations", "durations.json"
            )
        return [*script, f'{command} --here --deadline "$(deadline {seconds})"']

    def _add_report(self, steps: Sequence[Step]) -> None:
        tests = [need for step in steps for need in self._made[step.name]]
        expect = ("--expect", self._plan.workflow) if self._plan.workflow else ()
        command = self._command("report", RESULTS, *expect, "--out", _REPORT, reads_pipeline=bool(expect))
        # The report must not turn red a pipeline that rightly has no test job.
        tolerated = [Exit.NOTHING_RAN] * all(need.optional for need in tests)
        job = {
            "extends": (BASE, self._common),
            "stage": LAST_STAGE,
            "rules": [{"if": self._condition, "when": "always"}],
            **self._anywhere(),
            "allow_failure": Inline(exit_codes=tuple(map(int, tolerated))) if tolerated else None,
            "cache": self._cache(policy="push", when="always"),
            "script": [f"mkdir -p {RESULTS}", f"{command} {_if_present('--previous', 'report.json')}"],
            "artifacts": Inline(when="always", paths=(_REPORT,)),
            # Unlike `needs`, this has no limit.
            "dependencies": [need.job for need in (*self._previous, *tests)],
        }
        self._add(job, "report")

    def _needs(self, step: Step) -> list[_Need]:
        return [need for name in step.needs for need in self._made[name]]

    def _stage(self, step: Step) -> str:
        """A step gets a later stage than all that it needs, so that the stages alone keep the order."""
        peers = [depth for stage, depth in map(self._stage_of.__getitem__, step.needs) if stage == step.stage]
        key = self._stage_of[step.name] = (step.stage, max(peers, default=0) + 1)
        if key not in self._stage_names:
            parts = (self._name, step.stage or "test", str(key[1]) if peers else "")
            self._stage_names[key] = self._setting.stage_names.take(*parts)
            self.stages.append(self._stage_names[key])
        return self._stage_names[key]

    def _add(self, entry: object, *parts: str, hidden: bool = False) -> str:
        name = self._setting.names.take(self._name, *parts, hidden=hidden)
        self.entries[name] = entry
        return name

    def _rules(self, runner: Runner | None, changes: Sequence[str] = ()) -> object | None:
        """None where the workflow's own rules will do."""
        rules = placement.rules(self._condition, [runner], changes)
        return None if rules == placement.rules(self._condition) else rules

    def _command(self, *words: str, reads_pipeline: bool = True) -> str:
        return shlex.join(["ci_lib", *words, *(self._setting.file_flag if reads_pipeline else ())])

    def _image_tag(self, job: Job) -> str:
        return self._setting.tags[job.cell_id, placement.arch_of(job)]

    def _tags(self, runner: Runner | None) -> tuple[str, ...]:
        return runner.tags if runner else self._gitlab.tags

    def _anywhere(self) -> dict[str, object]:
        return {"image": self._gitlab.image, "tags": self._gitlab.tags or None}

    def _cache(self, **settings: str) -> dict[str, object]:
        paths = (f"{_REPORT}/report.json", f"{_REPORT}/durations.json")
        return Inline(key=f"ci-lib-{self._name}-$CI_COMMIT_REF_SLUG", paths=paths, **settings)


def _is_placed(job: Job) -> bool:
    return job.runs and not placement.obstacle(job)


def _waits(needs: Sequence[_Need]) -> dict[str, object]:
    """Past GitLab's limit on `needs`, a job waits for all earlier stages instead."""
    if sum(need.instances for need in needs) > MAX_NEEDS:
        return {"dependencies": tuple(need.job for need in needs if need.artifacts)}
    entries = [
        Inline(job=need.job, artifacts=None if need.artifacts else False, optional=need.optional or None)
        for need in needs
    ]
    return {"needs": entries or ()}


def _if_present(flag: str, file: str) -> str:
    return f"$(test -f {_PREVIOUS}/{file} && echo {flag} {_PREVIOUS}/{file})"


def _minutes(seconds: float) -> str:
    return f"{math.ceil(seconds / 60)}m"
