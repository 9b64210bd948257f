"""Finds out what machine a job is on, and whether its suite can run there."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from pathlib import Path

from ci_lib.devices import families, gates, probe
from ci_lib.model.errors import InfrastructureError, UsageError
from ci_lib.model.events import Described, Event, Note
from ci_lib.model.gates import Gate
from ci_lib.model.hardware import emulation
from ci_lib.model.job_spec import JobSpec
from ci_lib.supervisor import environment
from ci_lib.supervisor.job import Job
from ci_lib.warm.history import ImportHistory


def describe(spec: JobSpec, scratch: str, emit: Callable[[Event], None]) -> Job:
    claimed = spec.cell.axes.get("device") if spec.cell else None
    family = families.choose(spec.suite.backend, claimed)
    machine = probe.describe(family)
    if machine.devices or not machine.uses_devices:
        name = machine.devices[0].name if machine.devices else ""
        hosts = tuple(node.host for node in spec.nodes.all) if spec.nodes else ()
        emit(
            Described(
                machine.backend, name, len(machine.devices), machine.versions, spec.stands_in_for, hosts
            )
        )
    for name in environment.withheld(spec, family):
        if name in os.environ:
            emit(
                Note(f"tests do not get {name}, which describes other ranks. To pass it on, set it in `env`.")
            )
    why_cold = "the suite asks for it, with --cold or `cold`" if spec.suite.cold else ""
    return Job(spec, family, machine, Path(scratch), emit, ImportHistory(spec), why_cold)


def check(job: Job) -> None:
    """Raise if the machine is not what the job was promised, or lacks what the suite needs."""
    suite, machine = job.suite, job.machine
    if not suite.emulate and (chip := os.environ.get(emulation.VARIABLE)):
        raise UsageError(
            f"the tests' environment sets {emulation.VARIABLE}, so its chips are emulated. "
            f"Add --emulate {chip}, or remove the variable."
        )
    if why := gates.unfitness(suite, job.spec.cell, machine):
        has_no_chip = "torch_npu" in job.family.plugins and not machine.devices and not job.spec.cell
        advice = " --emulate A2 runs on emulated chips." if has_no_chip else ""
        raise InfrastructureError(f"{why}. `ci-lib doctor` describes this machine.{advice}")
    if suite.launch == "torchrun" and suite.world_size < suite.nodes:
        raise UsageError(
            f"each of the {suite.nodes} nodes needs a rank. Raise --ranks, which counts them all."
        )
    needed = () if suite.commands else ("torch", "pytest", *job.family.plugins)
    if missing := [package for package in needed if package not in machine.versions]:
        raise UsageError(
            f"{sys.executable} has no {' and no '.join(missing)}. "
            "Install what is missing there, or name another interpreter with --python."
        )


def refusal(job: Job) -> str | None:
    """Say why the suite's gates keep it from being even collected here, if they do."""
    suite = job.suite
    needed = (suite.requires, Gate(devices=suite.world_size if suite.launch == "torchrun" else 0))
    reasons = (gates.refusal(gate.on_each_of(suite.nodes), job.machine) for gate in needed)
    return next(filter(None, reasons), None)
