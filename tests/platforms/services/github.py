"""GitHub Actions.

A fork's pull request gets empty variables and secrets, and a job with empty credentials does not start. A run reads the
caches of its own ref and of the default branch, and writes only to its own. The API lists the artifacts of every run.
"""

import fnmatch
import io
import json
import os
import re
import zipfile

from ruamel.yaml import YAML

from ci_lib.cli import main
from tests.platforms.services.base import FORK_ID, PROJECT_ID, Service, files_at, in_job, put_files

_TOKEN = re.compile(r"'(?:[^']|'')*'|&&|\|\||!=|!|[A-Za-z_][\w.*-]*\(?")
_OPERATORS = {"&&": " and ", "||": " or ", "!": " not ", "!=": "!="}


class GitHub(Service):
    def generate(self, released=None):
        if not released:
            with in_job(self.checkout, {}):
                assert main(["github"]) == 0
        paths = [released] if released else sorted(self.checkout.glob(".github/workflows/*"))
        self.workflows = [YAML(typ="safe").load(path) for path in paths]
        self._tokens = {}

    def is_last(self, name):
        return name == "result"

    def is_green(self, run):
        return run.results["result"] == "success"

    def workflow_of(self, run):
        [workflow] = (workflow for workflow in self.workflows if _event(run) in workflow["on"])
        return workflow

    def play(self, run, is_chosen):
        for name, job in self.workflow_of(run)["jobs"].items():
            rows = job.get("strategy", {}).get("matrix", {}).get("include", [{}])
            for index, row in enumerate(rows):
                instance = f"{name} {index}" if row else name
                if is_chosen(instance):
                    run.results[instance] = self._run_job(run, job, self.context(run, row))

    def context(self, run, row):
        request = {
            "number": 1,
            "labels": {"*": {"name": list(run.labels)}},
            "head": {"repo": {"id": FORK_ID if run.is_fork else PROJECT_ID}},
            "base": {"repo": {"id": PROJECT_ID}},
        }
        github = {
            "run_id": run.id,
            "run_attempt": run.attempt,
            "event_name": _event(run),
            "event": {"pull_request": request} if run.event == "merge_request" else {},
            "secret_source": "None" if run.is_fork else "Actions",
            "token": f"token{next(self.ids)}",
        }
        given = {} if run.is_fork else {"vars": self.variables, "secrets": self.secrets}
        return {"github": github, "matrix": row, "steps": {}, **given}

    def step_variables(self, run, step, context, temp):
        temp.mkdir(exist_ok=True)
        (temp / "event.json").write_text(json.dumps(context["github"]["event"]))
        (temp / "output").write_text("")
        refs = {"merge_request": "1/merge", "merge_group": "gh-readonly-queue/main/pr-1-abc"}
        given = {**self.workflow_of(run).get("env", {}), **step.get("env", {})}
        return {
            **self.machine_variables(),
            "GITHUB_ACTIONS": "true",
            "GITHUB_API_URL": self.url,
            "GITHUB_REPOSITORY": "lab/project",
            "GITHUB_REPOSITORY_ID": str(PROJECT_ID),
            "GITHUB_RUN_ID": str(run.id),
            "GITHUB_RUN_ATTEMPT": str(run.attempt),
            "GITHUB_EVENT_NAME": _event(run),
            "GITHUB_EVENT_PATH": str(temp / "event.json"),
            "GITHUB_OUTPUT": str(temp / "output"),
            "GITHUB_REF_TYPE": "branch",
            "GITHUB_REF_NAME": refs.get(run.event, run.branch),
            "GITHUB_BASE_REF": "main" if run.event == "merge_request" else "",
            "RUNNER_TEMP": str(temp),
            **{name: _filled(value, context) for name, value in given.items()},
        }

    def _run_job(self, run, job, context):
        jobs = self.workflow_of(run)["jobs"]
        needs = [need for need in job.get("needs", ()) if not jobs[need].get("continue-on-error")]
        results = [result for name, result in run.results.items() if name.partition(" ")[0] in needs]
        context["needs"] = {"*": {"result": results}}
        if not _holds(job.get("if"), context, "failure" in results):
            return "skipped"
        if not all(
            _filled(value, context) for value in job.get("container", {}).get("credentials", {}).values()
        ):
            return "failure"
        if job.get("permissions", {}).get("actions") == "read":
            self._tokens[f"Bearer {context['github']['token']}"] = run
        workspace, has_failed = self.new_workspace(), False
        for step in job["steps"]:
            if _holds(step.get("if"), context, has_failed):
                has_failed |= bool(self._run_step(run, step, context, workspace))
        return "failure" if has_failed else "success"

    def _run_step(self, run, step, context, workspace):
        if "uses" in step:
            inputs = {name: _filled(value, context) for name, value in step.get("with", {}).items()}
            return self._run_action(run, step["uses"].partition("@")[0], inputs, workspace)
        temp = workspace.with_suffix(".temp")
        code = self.bash(step["run"], workspace, self.step_variables(run, step, context, temp), run)
        outputs = dict(line.split("=", 1) for line in (temp / "output").read_text().splitlines())
        context["steps"][step.get("id")] = {"outputs": outputs}
        return code

    def _run_action(self, run, action, inputs, workspace):
        paths = inputs.get("path", "").splitlines()
        scope = "pull/1" if run.event == "merge_request" else run.branch
        if action == "actions/cache/save" and (files := files_at(workspace, paths)):
            self.cache.setdefault((scope, inputs["path"], inputs["key"]), files)
        elif action == "actions/cache/restore":
            entries = [
                files
                for wanted in ("main", scope)
                for (ref, path, key), files in self.cache.items()
                if (ref, path) == (wanted, inputs["path"]) and key.startswith(inputs["restore-keys"])
            ]
            put_files(workspace, entries[-1] if entries else {})
        elif action == "actions/upload-artifact" and (files := files_at(workspace, paths)):
            root = os.path.commonpath(
                [path if (workspace / path).is_dir() else os.path.dirname(path) for path in paths]
            )
            files = run.artifacts[inputs["name"]] = {
                os.path.relpath(name, root): files[name] for name in files
            }
            self.uploads = [
                upload for upload in self.uploads if (upload.name, upload.run.id) != (inputs["name"], run.id)
            ]
            self.upload(inputs["name"], run, zipped(files))
        elif action == "actions/download-artifact":
            for name in fnmatch.filter(run.artifacts, inputs["pattern"]):
                put_files(workspace / inputs["path"], run.artifacts[name])

    def api(self, _method, path, query, token, _body):
        if token not in self._tokens:
            return 403, b""
        path = path.removeprefix("/repos/lab/project/actions/")
        if path == "artifacts":
            named = [_artifact(upload) for upload in reversed(self.uploads) if upload.name == query["name"]]
            return 200, {"artifacts": named[: int(query["per_page"])]}
        for upload in self.uploads:
            if path == f"artifacts/{upload.id}/zip":
                return 302, upload
            if path == f"runs/{upload.run.id}":
                return 200, {"event": _event(upload.run)}
        return 404, b""


def zipped(files):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return content.getvalue()


def _artifact(upload):
    run = upload.run
    origin = {
        "id": run.id,
        "head_repository_id": FORK_ID if run.is_fork else PROJECT_ID,
        "head_branch": run.branch,
    }
    return {"id": upload.id, "expired": False, "workflow_run": origin}


def _event(run):
    return "pull_request" if run.event == "merge_request" else run.event


def _holds(condition, context, has_failed):
    """A condition that does not ask for the status holds only after a success."""
    text = (condition or "1").removeprefix("${{").removesuffix("}}")
    asks = re.search(r"(always|cancelled|failure)\(\)", text)
    return (asks or not has_failed) and _value(text, context, has_failed)


def _filled(value, context):
    return re.sub(r"\$\{\{(.*?)\}\}", lambda found: str(_value(found[1], context) or ""), str(value))


def _value(expression, context, has_failed=False):
    def translated(found):
        token = found[0]
        if token[0] == "'":
            return repr(token[1:-1].replace("''", "'"))
        if token in _OPERATORS or token.endswith("("):
            return _OPERATORS.get(token, token)
        value = context
        for name in token.split("."):
            value = (value or {}).get(name)
        return repr(value)

    functions = {
        "always": lambda: True,
        "cancelled": lambda: False,
        "failure": lambda: has_failed,
        "contains": lambda values, wanted: wanted in (values or ()),
        "join": lambda values, separator: separator.join(values or ()),
    }
    return eval(_TOKEN.sub(translated, expression).strip(), functions)
