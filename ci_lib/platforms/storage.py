"""Files that outlast a run: GitHub's artifacts, and GitLab's generic packages.

Any job may upload a file under any name. But the service records which run did so, and only that record is believed.
"""

from __future__ import annotations

import contextlib
import hashlib
import http.client
import io
import itertools
import json
import ssl
import time
import urllib.error
import urllib.parse
import urllib.request
import zipfile
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from ci_lib.platforms.variables import BRANCH_EVENTS, GITHUB, Api, CiJob, api_of, ci_job

RETRY_DELAYS = (2, 10)  # in seconds
_TIMEOUT_SECONDS, _PAGE_SIZE = 120, 100
_PACKAGE, _ATTEMPTS = "ci-lib", "failed-attempts"
_SPARE_COPIES, _MOST_ATTEMPTS = 3, 500


class Unavailable(Exception):
    """The service did not do what was asked. The message has no token in it."""


@dataclass(frozen=True)
class Copy:
    """A zip archive that a job has uploaded. It never changes."""

    id: int
    path: str  # within the project's API
    run: int  # that uploaded it
    sha256: str = ""


class Storage(Protocol):
    def copies(self, name: str) -> list[Copy]:
        """Return the copies of this name that runs on the job's branch have uploaded, the newest first."""

    def download(self, copy: Copy) -> dict[str, bytes]:
        """Return a copy's files by their names. A copy that a merge request has forged has none."""

    def publish(self, name: str, files: Sequence[Path], includes: Collection[int]) -> None:
        """Upload a new copy, which holds all that the copies with the ids `includes` hold."""


def storage_for(environ: Mapping[str, str]) -> Storage:
    job = ci_job(environ)
    return (GitHubArtifacts if job.platform == GITHUB else GitLabPackages)(job, api_of(environ))


class GitHubArtifacts:
    def __init__(self, job: CiJob, api: Api) -> None:
        self._job, self._project_id = job, api.project_id
        self._client = _Client(api, {"Authorization": f"Bearer {api.token}"})

    def copies(self, name: str) -> list[Copy]:
        with self._client.json("actions/artifacts", name=name, per_page=_PAGE_SIZE) as answer:
            found = [
                Copy(artifact["id"], f"actions/artifacts/{artifact['id']}/zip", run["id"])
                for artifact in answer["artifacts"]
                if not artifact["expired"] and (run := artifact["workflow_run"])
                if (str(run["head_repository_id"]), run["head_branch"])
                == (self._project_id, self._job.branch)
            ]
        return sorted(found, key=lambda copy: -copy.id)

    def download(self, copy: Copy) -> dict[str, bytes]:
        # A pull request may be opened from any branch, and then its runs have that branch's name too.
        with self._client.json(f"actions/runs/{copy.run}") as run:
            is_genuine = run["event"] in BRANCH_EVENTS
        return _unzipped(self._client.request("GET", copy.path)) if is_genuine else {}

    def publish(self, name: str, files: Sequence[Path], includes: Collection[int]) -> None:
        """Only an action can upload, so this gives the name to a later step. GitHub removes old artifacts itself."""
        with open(self._job.output_file, "a", encoding="utf-8") as outputs:
            print(f"{files[0].stem}={name}", file=outputs)


class GitLabPackages:
    """Unlike artifacts and the cache, packages are open to a job's token on every tier, and have a known origin."""

    def __init__(self, job: CiJob, api: Api) -> None:
        self._job, self._project_id = job, api.project_id
        self._client = _Client(api, {"JOB-TOKEN": api.token})

    def copies(self, name: str) -> list[Copy]:
        return [copy for copy, pipeline, _ in self._files(name) if self._is_of_branch(pipeline)]

    def download(self, copy: Copy) -> dict[str, bytes]:
        content = self._client.request("GET", copy.path)
        # The address leads to the last file of that name, whoever has uploaded it.
        if hashlib.sha256(content).hexdigest() != copy.sha256:
            raise Unavailable(f"{copy.path} is not the file that pipeline {copy.run} uploaded")
        return _unzipped(content)

    def publish(self, name: str, files: Sequence[Path], includes: Collection[int]) -> None:
        self._upload(name, {path.name: path for path in files})
        superseded = [address for copy, _, address in self._files(name) if copy.id in includes]
        self._remove(superseded[_SPARE_COPIES:])

    def keep_attempt(self, files: Mapping[str, Path]) -> None:
        """Upload the files of a failed job, since GitLab passes on only the artifacts of a job's last attempt."""
        self._upload(_ATTEMPTS, files)

    def attempts(self) -> list[dict[str, bytes]]:
        """Return what this pipeline's failed jobs have uploaded, and remove the oldest uploads of others."""
        files = self._files(_ATTEMPTS)
        found = [self.download(copy) for copy, _, _ in files if str(copy.run) == self._job.pipeline_id]
        self._remove([address for _, _, address in files[_MOST_ATTEMPTS:]])
        return found

    def _is_of_branch(self, pipeline: Mapping[str, Any]) -> bool:
        origin = (str(pipeline.get("project_id")), pipeline.get("ref"))
        return origin == (self._project_id, self._job.branch) and pipeline.get("source") in BRANCH_EVENTS

    def _files(self, version: str) -> list[tuple[Copy, dict[str, Any], str]]:
        """Return each file with the pipeline that uploaded it and the address that deletes it, the newest first."""
        found = []
        query = {"package_type": "generic", "package_name": _PACKAGE, "package_version": version}
        with self._client.pages("packages", **query) as packages:
            # The search is a loose one. And two first uploads at the same time may each make a package.
            ids = [
                entry["id"] for entry in packages if (entry["name"], entry["version"]) == (_PACKAGE, version)
            ]
        for listing in (f"packages/{package_id}/package_files" for package_id in ids):
            with self._client.pages(listing) as files:
                for file in files:
                    for pipeline in file.get("pipelines", ())[:1]:
                        path = (
                            f"packages/generic/{_PACKAGE}/{version}/{urllib.parse.quote(file['file_name'])}"
                        )
                        copy = Copy(file["id"], path, pipeline["id"], file["file_sha256"])
                        found.append((copy, pipeline, f"{listing}/{file['id']}"))
        return sorted(found, key=lambda entry: -entry[0].id)

    def _upload(self, version: str, files: Mapping[str, Path]) -> None:
        content = io.BytesIO()
        with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, path in files.items():
                archive.write(path, name)
        address = f"packages/generic/{_PACKAGE}/{version}/job-{self._job.job_id}.zip"
        self._client.request("PUT", address, content.getvalue())

    def _remove(self, addresses: Sequence[str]) -> None:
        with contextlib.suppress(Unavailable):  # only a Maintainer's pipeline may, and a later one will
            for address in addresses:
                self._client.request("DELETE", address)


class _Client:
    def __init__(self, api: Api, credentials: Mapping[str, str]) -> None:
        self._api, self._credentials = api, credentials

    @contextlib.contextmanager
    def json(self, path: str, **query: object) -> Iterator[Any]:
        """Yield the answer. An error in taking it apart is the service's, or that of a proxy in front of it."""
        content = self.request("GET", f"{path}?{urllib.parse.urlencode(query)}".rstrip("?"))
        try:
            yield json.loads(content)
        except (ValueError, LookupError, TypeError, AttributeError):
            raise Unavailable(f"GET {path} gave an answer that ci-lib cannot read") from None

    @contextlib.contextmanager
    def pages(self, path: str, **query: object) -> Iterator[list[Any]]:
        entries: list[Any] = []
        for number in itertools.count(1):
            with self.json(path, **query, per_page=_PAGE_SIZE, page=number) as page:
                entries += page
                if len(page) < _PAGE_SIZE:
                    yield entries
                    return

    def request(self, method: str, path: str, body: bytes | None = None) -> bytes:
        if not self._api.token or not self._api.url.startswith("http"):
            raise Unavailable("the job has no token for the service's API")
        request = urllib.request.Request(f"{self._api.url}/{path}", body, method=method)
        if body:  # urllib would call it a form
            request.add_header("Content-Type", "application/octet-stream")
        for name, value in self._credentials.items():  # a redirect to object storage must not get them
            request.add_unredirected_header(name, value)
        delays = list(RETRY_DELAYS)
        while True:
            try:
                with urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS, context=self._tls()) as answer:
                    return bytes(answer.read())
            except (OSError, http.client.HTTPException) as error:
                is_refusal = isinstance(error, urllib.error.HTTPError) and error.code in (401, 403, 404)
                if is_refusal or not delays:
                    raise Unavailable(f"{method} {path.partition('?')[0]}: {error}") from None
            time.sleep(delays.pop(0))

    def _tls(self) -> ssl.SSLContext | None:
        if not self._api.ca_file:
            return None
        context = ssl.create_default_context()
        context.load_verify_locations(self._api.ca_file)
        return context


def _unzipped(content: bytes) -> dict[str, bytes]:
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            return {name: archive.read(name) for name in archive.namelist()}
    except (zipfile.BadZipFile, zlib.error) as error:
        raise Unavailable(f"a download is damaged: {error}") from None
