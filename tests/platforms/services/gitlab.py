"""GitLab's free tier.

A job gets the artifacts of only the last attempt of each job that it needs. A Maintainer starts every pipeline, so
all of them use the protected caches. A job's token opens the package registry, and not other pipelines' artifacts.
"""

import hashlib
import re
import shlex
import zlib
from pathlib import Path

from ruamel.yaml import YAML

from ci_lib.cli import main
from tests.platforms.services.base import FORK_ID, PROJECT_ID, Service, files_at, in_job, put_files


def read_jobs(path):
    """Return a file as GitLab reads it: as YAML 1.1, with `extends` resolved and the templates gone."""
    document = YAML(typ="safe").load("%YAML 1.1\n---\n" + Path(path).read_text("utf-8"))
    return {name: _extended(document, entry) for name, entry in document.items() if name[0] != "."}


def _extended(document, entry):
    if "extends" not in entry:
        return entry
    bases = [entry["extends"]] if isinstance(entry["extends"], str) else entry["extends"]
    merged = {}
    for layer in (*(_extended(document, document[base]) for base in bases), entry):
        for key, value in layer.items():
            is_table = isinstance(value, dict) and isinstance(merged.get(key), dict)
            merged[key] = {**merged[key], **value} if is_table else value
    return merged


class GitLab(Service):
    may_delete = True
    forks_run_here = True  # a member has started their pipelines

    def generate(self, released=None):
        if not released:
            with in_job(self.checkout, {}):
                assert main(["gitlab"]) == 0
        entries = read_jobs(released or self.checkout / ".gitlab-ci.yml")
        jobs = [(name, job) for name, job in entries.items() if "script" in job]
        self.jobs = dict(sorted(jobs, key=lambda entry: entries["stages"].index(entry[1]["stage"])))
        self._tokens = {}

    def is_last(self, name):
        return name.endswith("/report")

    def is_green(self, run):
        return "failure" not in run.results.values()

    def play(self, run, is_chosen):
        variables = self._variables(run)
        for name, job in self.jobs.items():
            [rule] = job["rules"]
            for index in range(1, job.get("parallel", 1) + 1) if _holds(rule["if"], variables) else ():
                instance = f"{name} {index}" if "parallel" in job else name
                if is_chosen(instance):
                    shard = {"CI_NODE_INDEX": str(index), "CI_NODE_TOTAL": str(job.get("parallel", 1))}
                    self._run_job(run, instance, job, {**job.get("variables", {}), **variables, **shard})

    def _run_job(self, run, name, job, variables):
        workspace, job_id = self.new_workspace(), str(next(self.ids))
        self._tokens[f"token{job_id}"] = run
        env = {**self.machine_variables(), **variables, "CI_JOB_ID": job_id, "CI_JOB_TOKEN": f"token{job_id}"}
        caches = [job["cache"]] if isinstance(job.get("cache"), dict) else job.get("cache", [])
        keys = [
            re.sub(r"\$\{?(\w+)\}?", lambda found: env.get(found[1], ""), cache["key"]) for cache in caches
        ]
        for cache, key in zip(caches, keys):
            if cache.get("policy") != "push":
                put_files(workspace, self.cache.get(key, {}))
        needed = job.get("dependencies") or [need["job"] for need in job.get("needs", ())]
        for other, files in run.artifacts.items():
            if other.partition(" ")[0] in needed:
                put_files(workspace, files)
        script = "\n".join([*job.get("before_script", ()), *job["script"]])
        code = self.bash(f"(eval {shlex.quote(script)}) < /dev/null", workspace, env, run)
        for cache, key in zip(caches, keys):
            if cache.get("policy") != "pull" and (not code or cache.get("when") == "always"):
                self.cache[key] = files_at(workspace, cache["paths"])
        run.artifacts[name] = files_at(workspace, job.get("artifacts", {}).get("paths", ()))
        is_allowed = job.get("allow_failure") in (True, {"exit_codes": code})
        run.results[name] = "failure" if code and not is_allowed else "success"

    def _variables(self, run):
        is_ours = not run.is_fork or self.forks_run_here
        variables = {
            **(self.variables if is_ours else {}),
            "GITLAB_CI": "true",
            "CI_API_V4_URL": self.url,
            "CI_PROJECT_ID": str(PROJECT_ID if is_ours else FORK_ID),
            "CI_PIPELINE_ID": str(run.id),
            "CI_DEFAULT_BRANCH": "main",
            "CI_COMMIT_REF_SLUG": run.branch,
        }
        if run.event != "merge_request":
            return {**variables, "CI_PIPELINE_SOURCE": run.event, "CI_COMMIT_BRANCH": run.branch}
        return {
            **variables,
            "CI_PIPELINE_SOURCE": "merge_request_event",
            "CI_MERGE_REQUEST_IID": "1",
            "CI_MERGE_REQUEST_PROJECT_ID": str(PROJECT_ID),
            "CI_MERGE_REQUEST_TARGET_BRANCH_NAME": "main",
        }

    def api(self, method, path, query, token, body):
        if token not in self._tokens:
            return 401, b""
        size, number = int(query.get("per_page", 20)), int(query.get("page", 1))
        page = slice((number - 1) * size, number * size)
        path = path.removeprefix(f"/projects/{PROJECT_ID}/")
        if address := re.fullmatch(r"packages/generic/ci-lib/((?:\.?[\w+-]+\.?)+)/([\w.+-]+)", path):
            if method == "PUT":
                self.upload(address[1], self._tokens[token], body, address[2])
                return 201, b""
            named = [upload for upload in self.uploads if (upload.name, upload.file_name) == address.groups()]
            return (302, named[-1]) if named else (404, b"")
        if path == "packages":
            versions = {upload.name for upload in self.uploads} & {query["package_version"]}
            return 200, [{"id": _package_id(name), "name": "ci-lib", "version": name} for name in versions][
                page
            ]
        if address := re.fullmatch(r"packages/(\d+)/package_files", path):
            return 200, [
                _file(upload) for upload in self.uploads if _package_id(upload.name) == int(address[1])
            ][page]
        if method == "DELETE" and self.may_delete:
            self.uploads = [
                upload for upload in self.uploads if not path.endswith(f"/package_files/{upload.id}")
            ]
            return 204, b""
        return (403 if method == "DELETE" else 404), b""


def _package_id(version):
    return zlib.crc32(version.encode())


def _file(upload):
    run = upload.run
    source = "merge_request_event" if run.event == "merge_request" else run.event
    return {
        "id": upload.id,
        "file_name": upload.file_name,
        "file_sha256": hashlib.sha256(upload.content).hexdigest(),
        "pipelines": [{"id": run.id, "project_id": PROJECT_ID, "ref": run.branch, "source": source}],
    }


def _holds(rule, variables):
    code = re.sub(r"\$(\w+)", lambda found: repr(variables.get(found[1])), rule)
    return eval(code.replace("&&", "and").replace("||", "or").replace("null", "None"))
