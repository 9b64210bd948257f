"""Reads how far a Job's pods have come, and decides how long to wait for them. It calls nothing."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

from ci_lib.model.errors import InfrastructureError, UsageError
from ci_lib.nodes.clusters.manifest import CONTAINER, Object

_INDEX = "batch.kubernetes.io/job-completion-index"
_HOPELESS = ("InvalidImageName", "CreateContainerConfigError", "ErrImageNeverPull")
_PULL_FAILURES = ("ErrImagePull", "ImagePullBackOff")  # the kubelet tries again


@dataclass(frozen=True)
class Progress:
    why_waiting: str  # empty if all pods are running
    pull_failure: str = ""
    is_partly_placed: bool = False  # some pods hold nodes, and others have none


class Patience:
    """Times the two states that may pass by themselves, or may last for ever."""

    def __init__(self, pull_seconds: float, placing_seconds: float) -> None:
        self._pull_seconds, self._placing_seconds = pull_seconds, placing_seconds
        self._pulling_since: float | None = None
        self._placing_since: float | None = None

    def should_start_again(self, progress: Progress, now: float) -> bool:
        """Return whether to give the nodes back: two Jobs that each hold half would wait for each other."""
        self._pulling_since = _since(self._pulling_since, bool(progress.pull_failure), now)
        self._placing_since = _since(self._placing_since, progress.is_partly_placed, now)
        if self._pulling_since is not None and now - self._pulling_since > self._pull_seconds:
            raise InfrastructureError(progress.pull_failure)
        return self._placing_since is not None and now - self._placing_since > self._placing_seconds


def progress_of(pods: Sequence[Object], nodes: int, why_missing: str = "") -> Progress:
    """Raise if a pod will never run."""
    reasons, pull_failure = [], ""
    if len(pods) < nodes:
        reasons.append(
            f"{len(pods)} of {nodes} pods have been made" + (f": {why_missing}" if why_missing else "")
        )
    for pod in sorted(pods, key=index_of):
        status, name = pod.get("status", {}), f"node {index_of(pod)} (pod {pod['metadata']['name']})"
        containers = status.get("containerStatuses", ())
        state: Object = next(
            (found.get("state", {}) for found in containers if found["name"] == CONTAINER), {}
        )
        why = _explanation(status, state)
        has_ended = status.get("phase") in ("Failed", "Succeeded") or "terminated" in state
        if has_ended or why.startswith(_HOPELESS):
            raise InfrastructureError(f"{name} did not start: {why or 'it has ended'}")
        if why.startswith(_PULL_FAILURES):
            pull_failure = f"{name} did not start: {why}"
        if not (status.get("podIP") and "running" in state):
            reasons.append(f"{name} is waiting: {why or 'it has not started yet'}")
    placed = sum(bool(pod["spec"].get("nodeName")) for pod in pods)
    return Progress(reasons[0] if reasons else "", pull_failure, 0 < placed < nodes)


def why_missing(job: Object | None, events: Sequence[Object], nodes: int) -> str:
    """Return why a Job lacks pods, given its FailedCreate events. Raise if it always will."""
    if job is None:
        raise InfrastructureError("the Job was deleted before its pods had started")
    for condition in job.get("status", {}).get("conditions", ()):
        if (condition["type"], condition["status"]) == ("Failed", "True"):
            raise InfrastructureError(f"the Job failed before its pods had started: {_reason_of(condition)}")
    if job["spec"].get("suspend"):
        return "the Job is in a queue"
    if not events:
        return ""
    message = str(max(events, key=lambda event: event.get("lastTimestamp") or "")["message"])
    refusal = re.search(r" is (?:forbidden|invalid): (.*)", message, re.DOTALL)
    if refusal and not _may_pass(refusal[1], nodes):
        raise UsageError(
            f"Kubernetes refuses the Job's pods. Check the cluster's `pod`.\n{refusal[1][:2000]}"
        )
    return refusal[1] if refusal else message


def index_of(pod: Object) -> int:
    return int(pod["metadata"].get("annotations", {}).get(_INDEX, 0))


def _may_pass(refusal: str, nodes: int) -> bool:
    """A quota comes free when other jobs end, unless all of it is too small for this one."""
    if found := re.match(r"exceeded quota: .*requested: (\S+), used: \S+, limited: (\S+)", refusal):
        requested, limits = (dict(re.findall(r"([^,=]+)=(\d+)(?=,|$)", text)) for text in found.groups())
        return all(
            int(requested[name]) * nodes <= int(limits[name]) for name in requested.keys() & limits.keys()
        )
    return refusal.startswith("status unknown for quota")


def _explanation(status: Object, state: Object) -> str:
    unmet = (
        found for found in status.get("conditions", ()) if found["status"] == "False" and found.get("message")
    )
    stuck = (details for kind, details in state.items() if kind != "running")
    return _reason_of([*stuck, *unmet, status][0])


def _reason_of(details: Object) -> str:
    return ": ".join(filter(None, (details.get("reason"), details.get("message"))))


def _since(began: float | None, holds: bool, now: float) -> float | None:
    if not holds:
        return None
    return now if began is None else began
