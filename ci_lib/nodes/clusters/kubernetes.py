"""The nodes of a submitted job as the pods of an indexed Job, through kubectl."""

from __future__ import annotations

import contextlib
import json
import re
import secrets
import subprocess
import time
from collections.abc import Generator, Mapping, Sequence
from typing import Any

from ci_lib.host import provenance
from ci_lib.model.errors import CiLibError, InfrastructureError, UsageError
from ci_lib.model.events import Note
from ci_lib.model.pipeline import Cluster
from ci_lib.model.suite import Suite
from ci_lib.pipeline import axes

Object = dict[str, Any]

_CONTAINER, _INDEX = "ci-lib", "batch.kubernetes.io/job-completion-index"
_KEPT_SECONDS = 600  # of a finished Job, should its submitter not have deleted it
_HOPELESS = ("ImagePullBackOff", "InvalidImageName", "CreateContainerConfigError", "ErrImageNeverPull")
_REFUSALS = re.compile(
    r"is invalid|BadRequest|Forbidden|NotFound|error validating|strict decoding|unknown (short)?hand|unknown flag"
)


def start(
    cluster: Cluster,
    suite: Suite,
    values: Mapping[str, str],
    program: Sequence[str],
    stack: contextlib.ExitStack,
) -> Generator[Note, None, tuple[list[list[str]], str]]:
    """Returns the commands that attach to the pods, and node 0's address. Closing `stack` deletes the Job."""
    stem = re.sub(r"[^a-z0-9]+", "-", f"ci-lib-{suite.name}".lower())[:40].rstrip("-")
    name, kubectl = f"{stem}-{secrets.token_hex(4)}", ["kubectl", *cluster.kubectl]
    document = json.dumps(manifest(name, cluster, suite.nodes, values, program))
    stack.callback(_delete, kubectl, name)  # first, since we may be stopped before we hear that it was made
    _call(kubectl, "create", "--filename=-", stdin=document)
    yield Note(f"made the Job {name}")
    deadline, last = time.monotonic() + cluster.wait, ""
    while True:
        pods = json.loads(_call(kubectl, "get", "pods", f"--selector=job-name={name}", "--output=json"))[
            "items"
        ]
        if not (why := why_not_ready(pods, suite.nodes)):
            break
        if time.monotonic() > deadline:
            raise InfrastructureError(
                f"{cluster.name!r} gave no nodes within {cluster.wait:g} s ({why}). Raise the cluster's `wait`."
            )
        if why != last:
            yield Note(last := why)
        time.sleep(1)
    pods.sort(key=_index)
    attach = [*kubectl, "attach", "--stdin", "--quiet", f"--container={_CONTAINER}"]
    return [[*attach, pod["metadata"]["name"]] for pod in pods], pods[0]["status"]["podIP"]


def manifest(
    name: str, cluster: Cluster, nodes: int, values: Mapping[str, str], program: Sequence[str]
) -> Object:
    """It holds no secret. Each pod's program waits for its input, and ends when that is closed."""
    pod, labels = _filled(cluster.pod, values), _filled(cluster.labels, values)
    first, *sidecars = pod["containers"]
    image = first.get("image") or values.get("image", "{image}")
    if "{image}" in image:
        raise UsageError(
            f"this job has no image. Name a cell, or give the pod of {cluster.name!r} an `image`."
        )
    host = {"name": provenance.HOST_VARIABLE, "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}}
    container = {
        **first,
        "name": _CONTAINER,
        "image": image,
        "command": [word.replace("$", "$$") for word in program],  # Kubernetes would expand $(NAME)
        "args": [],
        "stdin": True,
        "stdinOnce": True,
        "tty": False,
        "env": [host, *first.get("env", ())],
    }
    mounts, volumes = first.get("volumeMounts", []), pod.get("volumes", [])
    if not any(
        isinstance(mount, dict) and mount.get("mountPath") == "/dev/shm" for mount in mounts
    ):  # it has 64 MB
        container["volumeMounts"] = [*mounts, {"name": "ci-lib-shm", "mountPath": "/dev/shm"}]
        volumes = [*volumes, {"name": "ci-lib-shm", "emptyDir": {"medium": "Memory"}}]
    apart = {"labelSelector": {"matchLabels": {"job-name": name}}, "topologyKey": "kubernetes.io/hostname"}
    affinity = {
        "podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [apart]},
        **pod.get("affinity", {}),
    }
    pod = {
        **pod,
        "containers": [container, *sidecars],
        "volumes": volumes,
        "affinity": affinity,
        "restartPolicy": "Never",
    }
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {"name": name, "labels": {"app.kubernetes.io/managed-by": "ci-lib", **labels}},
        "spec": {
            "completionMode": "Indexed",
            "completions": nodes,
            "parallelism": nodes,
            "backoffLimit": 0,
            "ttlSecondsAfterFinished": _KEPT_SECONDS,
            "template": {"metadata": {"labels": labels}, "spec": pod},
        },
    }


def why_not_ready(pods: Sequence[Object], nodes: int) -> str:
    """Empty if all are running. Raises if one never will."""
    reasons = []
    for pod in sorted(pods, key=_index):
        status, name = pod.get("status", {}), f"node {_index(pod)} (pod {pod['metadata']['name']})"
        states = [
            one.get("state", {}) for one in status.get("containerStatuses", ()) if one["name"] == _CONTAINER
        ]
        stuck = [details for state in states for kind, details in state.items() if kind != "running"]
        stuck += (
            one for one in status.get("conditions", ()) if one["status"] == "False" and one.get("message")
        )
        why = next(
            (": ".join(filter(None, (one.get("reason"), one.get("message")))) for one in (*stuck, status)), ""
        )
        has_ended = status.get("phase") in ("Failed", "Succeeded") or any(
            "terminated" in state for state in states
        )
        if has_ended or why.startswith(_HOPELESS):
            raise InfrastructureError(f"{name} did not start: {why or 'it has ended'}")
        if not (status.get("podIP") and any("running" in state for state in states)):
            reasons.append(f"{name} is waiting: {why or 'it has not started yet'}")
    return f"{len(pods)} of {nodes} pods have been made" if len(pods) < nodes else next(iter(reasons), "")


def _index(pod: Object) -> int:
    return int(pod["metadata"].get("annotations", {}).get(_INDEX, 0))


def _filled(value: Any, values: Mapping[str, str]) -> Any:
    if isinstance(value, dict):
        return {key: _filled(item, values) for key, item in value.items()}
    if isinstance(value, list):
        return [_filled(item, values) for item in value]
    return axes.fill(value, values) if isinstance(value, str) else value


def _delete(kubectl: Sequence[str], name: str) -> None:
    with contextlib.suppress(CiLibError):  # its pods end by themselves, when their input does
        _call(kubectl, "delete", "job", name, "--ignore-not-found", "--wait=false", "--cascade=background")


def _call(kubectl: Sequence[str], *words: str, stdin: str = "") -> str:
    try:
        done = subprocess.run(
            [*kubectl, *words],
            input=stdin,
            capture_output=True,
            text=True,
            timeout=60,
            start_new_session=True,
        )
    except subprocess.TimeoutExpired:
        raise InfrastructureError(f"`kubectl {words[0]}` gave no answer for 60 s") from None
    if done.returncode:
        said = done.stderr.strip().rpartition("\n")[2] if "memcache" in done.stderr else done.stderr.strip()
        if _REFUSALS.search(said):
            raise UsageError(
                f"Kubernetes refused the Job. Check the cluster's `pod` and `kubectl`.\n{said[:2000]}"
            )
        raise InfrastructureError(f"`kubectl {words[0]}` failed: {said[:2000]}")
    return done.stdout
