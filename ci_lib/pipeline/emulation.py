"""A job as it runs on emulated chips: its cell, and the packages that take the place of its image."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ci_lib.devices import families, names
from ci_lib.devices.ascend import pairings
from ci_lib.devices.ascend.family import FAMILY as ASCEND
from ci_lib.devices.gates import cell_refusal
from ci_lib.emulator.installed import OLDEST
from ci_lib.model.errors import UsageError
from ci_lib.model.gates import Gate
from ci_lib.model.hardware import emulation
from ci_lib.model.hardware.emulation import CHIPS, TORCH
from ci_lib.model.pipeline import Runner
from ci_lib.model.plan import PlannedJob
from ci_lib.model.suite import Cell, Suite
from ci_lib.pipeline import axes, runners

_DEVICES = 8
# The emulator's compiler, and what some wheels of torch_npu import and do not declare.
_BESIDE_TORCH = ("ziglang", "numpy", "pytest", "pyyaml", "protobuf", "packaging", "expecttest")
_REQUIREMENT = re.compile(r"(torch|torch[-_]npu)\s*(?:==\s*(\d[\w.]*\w)(?:\+cpu)?)?", re.IGNORECASE)


def why_not_ascend(suite: Suite, device: str = "") -> str:
    """Return what keeps a job from Ascend chips of any kind, or nothing."""
    if ASCEND not in families.serving(suite.backend):
        return f"its backend is {suite.backend}"
    return f"its device is {device}" if device and not ASCEND.owns(device) else ""


def chip_for(suite: Suite, device: str = "") -> str:
    """Return the first chip that may be the device, and that the suite's gates allow, if they allow any."""
    fitting = [chip for chip in CHIPS if not device or names.overlap(chip, device)]
    allowed = (chip for chip in fitting if not cell_refusal(suite.requires, {"device": chip}))
    return next(allowed, fitting[0] if fitting else "")


def emulated(job: PlannedJob, chip: str = "") -> PlannedJob:
    """Return the job on that chip, or else on the one that its cell names. Other devices' jobs stay as they are."""
    suite, device = job.hosted.suite, job.axes.get("device", "")
    if suite.emulate or why_not_ascend(suite, device):
        return job
    own = chip if chip and (not device or names.overlap(chip, device)) else chip_for(suite, device)
    suite = replace(suite, emulate=own or CHIPS[0])
    cell = job.cell and _cell(job.cell, own or device)
    if not own:
        reason = f"needs {device}, and only {' and '.join(CHIPS)} are emulated"
    elif chip and own != chip:
        reason = f"needs {own}, and --emulate names {chip}"
    elif cell_refusal(Gate(versions=dict.fromkeys(("torch", "torch_npu"), f">={OLDEST}")), job.axes):
        reason = f"needs an older torch than {OLDEST}, which is the oldest that runs on emulated chips"
    elif suite.nodes > 1:
        reason = f"needs {suite.nodes} nodes, and emulated chips are on one"
    elif job.hosted.ranks_axis and job.matrix and not suite.ranks:  # its axis has no such number
        reason = job.reason
    else:
        reason = runners.refusal(suite, cell.axes if cell else {"device": own}, Runner(own, count=_DEVICES))
    return PlannedJob(replace(job.hosted, suite=suite, default=None), cell, job.matrix, reason=reason)


def check(jobs: Sequence[PlannedJob]) -> None:
    """Raise if `--emulate` has put none of these jobs on emulated chips."""
    if jobs and not any(job.emulated and job.runs for job in jobs):
        job = next((job for job in jobs if job.emulated), jobs[0])
        why = why_not_ascend(job.hosted.suite, job.axes.get("device", "")) or f"it {job.reason}"
        raise UsageError(f"The suite {job.suite!r} cannot run under --emulate: {why}.")


def _cell(real: Cell, device: str) -> Cell:
    """No CANN runs, so the cell claims none, and cells that differ only in that become one."""
    kept = {axis: str(value) for axis, value in real.axes.items() if axis != "cann"}
    point = axes.completed({**kept, "device": device})
    usual = axes.cell_id(real.axes)
    ending = real.id.removeprefix(usual) if usual else ""  # which keeps it apart from another cell
    return Cell(emulation.cell_id(axes.cell_id(point) + ending), point)


def packages(job: PlannedJob) -> tuple[str, ...]:
    """Return the suite's `fallback_packages` with a torch and a torch_npu that fit: the cell's, or else its own."""
    if not job.hosted.fallback_packages:
        return ()
    versions, others = {}, []
    for package in job.hosted.fallback_packages:
        if not (found := _REQUIREMENT.fullmatch(package)):
            others.append(package)
        elif found[2]:
            versions[found[1].lower().replace("-", "_")] = found[2]
    versions = {axis: job.axes[axis] for axis in ("torch", "torch_npu") if axis in job.axes} or versions
    torch = versions.get("torch") or re.split(r"\.post|rc", versions.get("torch_npu", TORCH))[0]
    torch = torch.partition("+")[0]
    torch_npu = f"torch-npu=={versions.get('torch_npu', f'{torch}.*')}"
    return tuple(dict.fromkeys((*_cpu_build(torch), torch_npu, *_BESIDE_TORCH, *others)))


def _cpu_build(torch: str) -> Iterator[str]:
    """torch_npu refuses a CUDA build. On Arm, the older builds without +cpu are not."""
    if pairings.cpu_build_on_arm(torch) != torch:
        yield f"torch=={torch}+cpu"
    else:
        yield f'torch=={torch}+cpu; platform_machine == "x86_64"'
        yield f'torch=={torch}; platform_machine != "x86_64"'
