"""The indexed Job whose pods are the nodes of a submitted job."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ci_lib.host import provenance
from ci_lib.model.errors import UsageError
from ci_lib.model.pipeline import Cluster
from ci_lib.pipeline import axes

Object = dict[str, Any]

CONTAINER = "ci-lib"
_KEPT_SECONDS = 600  # of a finished Job, should its submitter not have deleted it
# Volcano reads the size of a gang from the Job, and Ascend's plugin for it from the pods.
_VOLCANO_GANG, _ASCEND_GANG = "scheduling.volcano.sh/group-min-member", "huawei.com/schedule_minAvailable"


def job(
    name: str,
    cluster: Cluster,
    nodes: int,
    values: Mapping[str, str],
    program: Sequence[str],
    lease_seconds: int,
) -> Object:
    """Return a Job that holds no secret. Each pod's program waits for its input, and ends when that is closed."""
    labels, pod = _filled(cluster.labels, values), _pod(name, cluster, values, program)
    gang = {_VOLCANO_GANG: str(nodes)}
    if _asks_for_npus(pod["containers"][0]):
        gang[_ASCEND_GANG] = str(nodes)
    annotations = {**gang, **_filled(cluster.annotations, values)}
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {
            "name": name,
            "labels": {"app.kubernetes.io/managed-by": "ci-lib", **labels},
            "annotations": annotations,
        },
        "spec": {
            "completionMode": "Indexed",
            "completions": nodes,
            "parallelism": nodes,
            "backoffLimit": 0,
            "activeDeadlineSeconds": lease_seconds,
            "ttlSecondsAfterFinished": _KEPT_SECONDS,
            "template": {"metadata": {"labels": labels, "annotations": annotations}, "spec": pod},
        },
    }


def _pod(job_name: str, cluster: Cluster, values: Mapping[str, str], program: Sequence[str]) -> Object:
    pod = _filled(cluster.pod, values)
    first, *sidecars = pod["containers"]
    image = first.get("image") or values.get("image", "{image}")
    if "{image}" in image:
        raise UsageError(
            f"this job has no image. Name a cell, or give the pod of {cluster.name!r} an `image`."
        )
    host = {"name": provenance.HOST_VARIABLE, "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}}
    container = {
        **first,
        "name": CONTAINER,
        "image": image,
        "command": [word.replace("$", "$$") for word in program],  # Kubernetes would expand $(NAME)
        "args": [],
        "stdin": True,
        "stdinOnce": True,
        "tty": False,
        "env": [host, *first.get("env", ())],
    }
    mounts, volumes = first.get("volumeMounts", []), pod.get("volumes", [])
    has_shm = any(isinstance(mount, dict) and mount.get("mountPath") == "/dev/shm" for mount in mounts)
    if not has_shm:  # the default one has 64 MB
        container["volumeMounts"] = [*mounts, {"name": "ci-lib-shm", "mountPath": "/dev/shm"}]
        volumes = [*volumes, {"name": "ci-lib-shm", "emptyDir": {"medium": "Memory"}}]
    apart = {
        "labelSelector": {"matchLabels": {"job-name": job_name}},
        "topologyKey": "kubernetes.io/hostname",
    }
    affinity = {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [apart]}}
    return {
        **pod,
        "containers": [container, *sidecars],
        "volumes": volumes,
        "affinity": {**affinity, **pod.get("affinity", {})},
        "restartPolicy": "Never",
    }


def _asks_for_npus(container: Object) -> bool:
    # The API server has not checked its shape yet, so it is searched as text.
    return "huawei.com/" in str(container.get("resources"))


def _filled(value: Any, values: Mapping[str, str]) -> Any:
    if isinstance(value, dict):
        return {key: _filled(item, values) for key, item in value.items()}
    if isinstance(value, list):
        return [_filled(item, values) for item in value]
    return axes.fill(value, values) if isinstance(value, str) else value
