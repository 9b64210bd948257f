"""Makes a submitted job's Job through kubectl, waits for its pods, and sees to it that they do not outlive us.

A helper process deletes the Job when this one ends, however it does. Should both be killed, the Job's deadline ends
it: that is only a few minutes ahead, and is moved on while this process lives.
"""

from __future__ import annotations

import contextlib
import functools
import json
import random
import re
import secrets
import subprocess
import threading
import time
from collections.abc import Generator, Iterator, Mapping, Sequence

from ci_lib.linux.liveness import answer_seconds
from ci_lib.model.errors import CiLibError, InfrastructureError, UsageError
from ci_lib.model.events import Note
from ci_lib.model.pipeline import Cluster
from ci_lib.model.suite import Suite
from ci_lib.nodes.clusters import manifest, pods
from ci_lib.nodes.clusters.manifest import Object
from ci_lib.nodes.clusters.streams import Attachment
from ci_lib.nodes.link import in_background

_CALL_SECONDS = 60
# These are multiples of the answer timeout, which is 30 s by default.
_LEASE, _PULLING, _PLACING = 10, 10, (4, 8)
_REFUSALS = re.compile(
    r"is invalid|BadRequest|Forbidden|NotFound|error validating|strict decoding|unknown (short)?hand|unknown flag"
)
_PERMISSIONS = "create, get, patch and delete jobs, get and list pods, list events, and create pods/attach"


class _NoAnswer(InfrastructureError):
    """kubectl has failed for a reason that may pass."""


def start(
    cluster: Cluster,
    suite: Suite,
    values: Mapping[str, str],
    program: Sequence[str],
    stack: contextlib.ExitStack,
) -> Generator[Note, None, Attachment]:
    """Return once all pods are running. Closing `stack` deletes the Job."""
    stem = re.sub(r"[^a-z0-9]+", "-", f"ci-lib-{suite.name}".lower())[:40].rstrip("-")
    deadline, attempt = time.monotonic() + cluster.wait, stack.enter_context(contextlib.ExitStack())
    while True:
        job = _Job(cluster, f"{stem}-{secrets.token_hex(4)}", suite.nodes)
        attempt.enter_context(job.created(values, program))
        yield Note(f"made the Job {job.name}")
        if running := (yield from _wait_for_pods(job, cluster, deadline)):
            return job.attachment(running)
        attempt.close()
        yield Note("only some pods have got a node. Giving those back, since another Job may wait for them")


def _wait_for_pods(job: _Job, cluster: Cluster, deadline: float) -> Generator[Note, None, list[Object]]:
    """Return the pods once all are running, or none if the Job should be made again."""
    unit, said, pause = answer_seconds(), "", 0.2
    patience = pods.Patience(_PULLING * unit, random.uniform(*_PLACING) * unit)  # so that rivals differ
    while True:
        try:
            found, progress = job.inspect()
        except _NoAnswer as error:
            why = str(error)
        else:
            if not (why := progress.why_waiting):
                return found
            if patience.should_start_again(progress, time.monotonic()):
                return []
        if time.monotonic() > deadline:
            raise InfrastructureError(
                f"{cluster.name!r} gave no nodes within {cluster.wait:g} s ({why}). Raise the cluster's `wait`."
            )
        if why != said:
            yield Note(said := why)
        time.sleep(pause := min(pause * 1.3, unit / 3))


class _Job:
    def __init__(self, cluster: Cluster, name: str, nodes: int) -> None:
        self._cluster, self.name, self._nodes = cluster, name, nodes
        self._kubectl, self._lease_seconds = ("kubectl", *cluster.kubectl), _LEASE * answer_seconds()
        self._start_time, self._started = None, time.monotonic()  # by the cluster's clock, and by ours

    @contextlib.contextmanager
    def created(self, values: Mapping[str, str], program: Sequence[str]) -> Iterator[None]:
        document = manifest.job(self.name, self._cluster, self._nodes, values, program, self._lease_seconds)
        has_ended = threading.Event()
        with self._deleted_afterwards():  # first, since we may be stopped before we hear that it was made
            self._call("create", "--filename=-", stdin=json.dumps(document))
            self._renew_lease()
            in_background(functools.partial(self._keep_lease, has_ended))
            try:
                yield
            finally:
                has_ended.set()

    def inspect(self) -> tuple[list[Object], pods.Progress]:
        found, why = self._list("pods", f"--selector=job-name={self.name}"), ""
        if len(found) < self._nodes:
            job = self._call("get", "job", self.name, "--ignore-not-found", "--output=json")
            events = self._list(
                "events", f"--field-selector=involvedObject.name={self.name},reason=FailedCreate"
            )
            why = pods.why_missing(json.loads(job) if job else None, events, self._nodes)
        return sorted(found, key=pods.index_of), pods.progress_of(found, self._nodes, why)

    def attachment(self, running: Sequence[Object]) -> Attachment:
        attach = [*self._kubectl, "attach", "--stdin", "--quiet", f"--container={manifest.CONTAINER}"]
        commands = [[*attach, pod["metadata"]["name"]] for pod in running]
        return Attachment(commands, first_address=running[0]["status"]["podIP"])

    @contextlib.contextmanager
    def _deleted_afterwards(self) -> Iterator[None]:
        delete = ("delete", "job", self.name, "--ignore-not-found", "--wait=false", "--cascade=background")
        helper = subprocess.Popen(
            ["sh", "-c", 'read -r line; exec "$@"', "sh", *self._kubectl, *delete],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        try:
            yield
        finally:
            try:
                helper.communicate(timeout=_CALL_SECONDS)
            except subprocess.TimeoutExpired:
                helper.kill()
                helper.wait()

    def _keep_lease(self, has_ended: threading.Event) -> None:
        while not has_ended.wait(answer_seconds()):
            with contextlib.suppress(CiLibError):  # the lease outlasts several failures
                self._renew_lease()

    def _renew_lease(self) -> None:
        seconds = round(time.monotonic() - self._started) + self._lease_seconds
        patch = json.dumps({"spec": {"activeDeadlineSeconds": seconds}})
        job = json.loads(
            self._call("patch", "job", self.name, "--type=merge", f"--patch={patch}", "--output=json")
        )
        # The deadline counts from the Job's start, which is when a queue such as Kueue lets it go.
        start_time = job["status"].get("startTime")
        if job["spec"].get("suspend") or start_time != self._start_time:
            self._start_time, self._started = start_time, time.monotonic()

    def _list(self, kind: str, selector: str) -> list[Object]:
        return list(json.loads(self._call("get", kind, selector, "--output=json"))["items"])

    def _call(self, *words: str, stdin: str = "") -> str:
        try:
            done = subprocess.run(
                [*self._kubectl, *words],
                input=stdin,
                capture_output=True,
                text=True,
                timeout=_CALL_SECONDS,
                start_new_session=True,
            )
        except subprocess.TimeoutExpired:
            raise _NoAnswer(f"`kubectl {words[0]}` gave no answer for {_CALL_SECONDS} s") from None
        if done.returncode:
            raise _failure(words[0], done.stderr.strip())
        return done.stdout


def _failure(verb: str, complaint: str) -> CiLibError:
    said = (complaint.rpartition("\n")[2] if "memcache" in complaint else complaint)[:2000]
    if "exceeded quota" in said or not _REFUSALS.search(said):
        return _NoAnswer(f"`kubectl {verb}` failed: {said}")
    if re.search(r'User "[^"]*" cannot', said):
        return UsageError(f"the account for Kubernetes must be allowed to {_PERMISSIONS}.\n{said}")
    return UsageError(f"Kubernetes refused the Job. Check the cluster's `pod` and `kubectl`.\n{said}")
