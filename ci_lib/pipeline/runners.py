"""Which of a pipeline's runners or clusters a job takes."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from ci_lib.devices import families, names
from ci_lib.devices.gates import cell_refusal
from ci_lib.model.gates import Gate
from ci_lib.model.pipeline import Cluster, Runner
from ci_lib.model.plan import PlannedJob
from ci_lib.model.suite import Suite


def for_device(device: str, runners: Sequence[Runner]) -> list[Runner]:
    """Return the sizes of the entry with that name, or else of the first entry that may be that device."""
    entries = [runner.device for runner in runners]
    entry = (
        device if device in entries else next((name for name in entries if names.overlap(name, device)), None)
    )
    return [runner for runner in runners if runner.device == entry]


def smallest(suite: Suite, sizes: Sequence[Runner]) -> Runner | None:
    """Return the smallest runner with all the devices that the pipeline asks for, or else the largest."""
    of_tests = (
        max(override.devices or 0, override.requires.devices)
        for override in suite.overrides
        if override.disabled is None
    )
    ranks = suite.ranks or (suite.world_size if suite.tests else 0)
    wanted = max(ranks, suite.requires.devices, *of_tests) if _takes_devices(suite) else 0
    in_order = sorted(sizes, key=lambda runner: runner.count or math.inf)
    return next(
        (runner for runner in in_order if (runner.count or math.inf) >= wanted),
        in_order[-1] if sizes else None,
    )


def refusal(suite: Suite, axes: Mapping[str, str], runner: Runner | None) -> str:
    count = runner.count if runner else None
    implied = Gate(devices=suite.ranks or 0, backend=(suite.backend,) if suite.backend else ())
    gates = (suite.requires, implied) if _takes_devices(suite) else (suite.requires,)
    return next(filter(None, (cell_refusal(gate, axes, count) for gate in gates)), "")


def needs_devices(job: PlannedJob) -> bool:
    suite, device = job.hosted.suite, job.axes.get("device")
    if job.emulated:
        return False
    if device:
        return device != names.CPU
    if suite.fallback and not job.cell:
        return False
    backends = (suite.backend,) if suite.backend else suite.requires.backend
    is_for_device = bool(backends) and all(map(families.needs_devices, backends))
    return is_for_device or any(name != names.CPU for name in suite.requires.device)


def is_lacking(job: PlannedJob) -> bool:
    """Say whether only the lack of a runner, or of a larger one, keeps the job from running."""
    return (
        not job.runs
        and not job.emulated
        and (needs_devices(job) or job.hosted.suite.nodes > 1)
        and not refusal(job.hosted.suite, job.axes, None)
    )


def for_any_device(suite: Suite, axes: Mapping[str, str], runners: Sequence[Runner]) -> Runner | None:
    """Return the runner for a job whose cell names no device. The first device that the suite's gates allow decides."""
    for device in dict.fromkeys(runner.device for runner in runners if runner.device != names.CPU):
        runner = smallest(suite, for_device(device, runners))
        if not refusal(suite, {**axes, "device": device}, runner):
            return runner
    return None


def cluster_for(suite: Suite, axes: Mapping[str, str], clusters: Sequence[Cluster]) -> Cluster | None:
    """Return the first cluster that has the cell's device, or one that the suite's gates allow."""

    def fits(device: str) -> bool:
        return (
            names.overlap(device, axes["device"])
            if "device" in axes
            else not refusal(suite, {"device": device}, None)
        )

    return next((cluster for cluster in clusters if not cluster.device or fits(cluster.device)), None)


def _takes_devices(suite: Suite) -> bool:
    """A suite on the CPU's backend runs beside any device."""
    return not suite.backend or families.needs_devices(suite.backend)
