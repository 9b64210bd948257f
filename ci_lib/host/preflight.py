"""Which jobs this machine can serve, asked before an image is built or a runner is started."""

from __future__ import annotations

from functools import cache

from ci_lib.containers import engine
from ci_lib.devices import families, gates, names
from ci_lib.host import diagnosis
from ci_lib.host.executors import local
from ci_lib.model.errors import InfrastructureError
from ci_lib.model.gates import Gate
from ci_lib.model.hardware.devices import Machine
from ci_lib.model.plan import Job
from ci_lib.model.suite import Suite


def refusal(job: Job, suite: Suite, python: str | None, in_image: bool) -> str:
    """Why it cannot, or nothing. A broken probe is no excuse: the job is tried, and says what is wrong."""
    if job.cell is None and suite.fallback:
        return ""
    device = job.axes.get("device")
    try:
        machine = _machine(suite.backend or (device and names.backend_of(device)) or None)
        if in_image:  # which brings the versions
            claims = gates.false_claims({"device": device} if device else {}, machine)
        else:
            versions = {**_versions(local.choose_python(python)), **machine.versions}
            claims = gates.false_claims(job.axes, Machine(machine.backend, machine.devices, versions))
    except InfrastructureError:
        return ""
    wanted = Gate(devices=max(suite.ranks or 0, suite.requires.devices) if job.cell else 0)
    if claims:
        return claims[0]
    if machine.backend != "gloo" and not machine.devices:
        return f"backend {machine.backend} needs devices, and there are none here"
    return gates.refusal(wanted, machine) or (_no_docker() if in_image else "")


@cache
def _machine(backend: str | None) -> Machine:
    family = families.choose(backend)
    return Machine(family.backend, family.devices(), family.versions())


_versions = cache(diagnosis.python_versions)


@cache
def _no_docker() -> str:
    answers, why = engine.status()
    return "" if answers else f"it runs in an image: {why}"
