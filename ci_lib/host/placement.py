"""Whether a planned job runs on this machine, on which backend, and where."""

from __future__ import annotations

import functools
import os
import re
import shlex
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

from ci_lib.containers import engine
from ci_lib.devices import families, gates, probe
from ci_lib.devices.ascend.family import FAMILY as ASCEND
from ci_lib.execution import Executor, local
from ci_lib.execution.cancellation import Cancellation
from ci_lib.host import diagnosis, executor_choice
from ci_lib.host.job import Request
from ci_lib.model.errors import Exit, InfrastructureError, UsageError
from ci_lib.model.events import Event, Fault, Note
from ci_lib.model.hardware.devices import Machine
from ci_lib.model.hardware.emulation import EMULATED
from ci_lib.model.job_spec import JobSpec
from ci_lib.model.pipeline import Pipeline, Step
from ci_lib.model.plan import PlannedJob
from ci_lib.model.suite import CLAIMED_AXES, Shard, Suite

# pytest's options that leave tests out. A short one may end a cluster, as in `-xk`.
_FILTER = re.compile(r"-[hlqsvx]*[km]|--(deselect|ignore|lf|last-failed|sw|stepwise|co$|collect-only)")
_GLOO = families.CPU.backend
_NO_EMULATOR = (
    "running over gloo, since the tests' Python has no torch_npu. For emulated chips, pip must find a CPU build of "
    "torch: set PIP_EXTRA_INDEX_URL to PyTorch's CPU index. docs/emulator.md says what to install."
)
_NO_CONTAINERS = "ci-lib starts no container on several nodes. Run the command in one on each host's network"


@dataclass(frozen=True)
class Invocation:
    """What the caller asks of every job of one command."""

    options: dict[str, object] = field(default_factory=dict)  # in place of the suite's own
    pytest_args: tuple[str, ...] = ()  # these two are added to the suite's own
    preload: tuple[str, ...] = ()
    python: str | None = None
    here: bool = False  # start no container
    shard: Shard | None = None
    only: tuple[str, ...] = ()
    file_flag: tuple[str, ...] = ()  # names the pipeline, if that is not the default one
    repeated_flags: tuple[str, ...] = ()  # for the command that reproduces a test
    inputs: tuple[str, ...] = ()  # besides the suite's own
    nodes: int = 0  # that run this command, if it says so or is one of several
    is_workflow: bool = False
    lead: Callable[[Executor, JobSpec, Cancellation], Iterator[Event]] | None = None  # on node 0 of several
    run_here: local.RunHere | None = None  # under `--watch`, in place of a new supervisor
    cluster_executor: Callable[[Pipeline, PlannedJob, str | None], Executor] = field(kw_only=True)

    def applied_to(self, suite: Suite) -> Suite:
        added = {
            "pytest_args": (*suite.pytest_args, *self.pytest_args),
            "preload": (*suite.preload, *self.preload),
            "inputs": (*suite.inputs, *self.inputs),
        }
        return replace(suite, **added, **self.options)  # type: ignore[arg-type]


def needs_fallback(suite: Suite) -> bool:
    """Say whether a suite that names no cell finds no device here. A broken probe raises."""
    if EMULATED in suite.fallback:  # other devices will not do
        return not ASCEND.devices()
    return bool(suite.fallback) and suite.backend != _GLOO and not families.choose(suite.backend).devices()


def check_emulation(chip: str | None, backend: str | None, nodes: int) -> None:
    """Raise if the flags ask for emulated chips, and for what those cannot be."""
    if chip and nodes > 1:
        raise UsageError(
            f"emulated chips are on one node, and this run has {nodes}. Drop --emulate or the nodes."
        )
    if chip and ASCEND not in families.serving(backend):
        raise UsageError(f"emulated chips run hccl, and --backend names {backend}. Drop one of the two.")


def request_for_tests(paths: tuple[str, ...], image: str | None, invocation: Invocation) -> Request:
    """Return the request for tests that have no pipeline."""
    suite = invocation.applied_to(Suite("test", paths, nodes=invocation.nodes or 1))
    if image and suite.nodes > 1:
        raise UsageError(f"{_NO_CONTAINERS}, without --image.")
    check_emulation(suite.emulate, suite.backend, suite.nodes)
    place = (*(("--image", image) if image else ()), *(("--emulate", suite.emulate) if suite.emulate else ()))
    rerun = ("ci-lib", "test", "{path}", *place, *invocation.repeated_flags)
    executor = executor_choice.for_tests(suite, image, invocation.python, invocation.run_here)
    searched = paths or ("(testpaths)",)  # with none, a report would take it to have searched everywhere
    return _across_nodes(Request(suite, executor, rerun, shard=invocation.shard, paths=searched), invocation)


def request_for(pipeline: Pipeline, job: PlannedJob, invocation: Invocation) -> Request:
    if emulated := _on_emulated_chips(job, invocation):
        return _emulated_request(pipeline, emulated, invocation)
    written, suite = job.hosted.suite, invocation.applied_to(job.hosted.suite)
    suite = replace(suite, secret_names=pipeline.secret_names)
    is_submitted = bool(job.cluster) and not invocation.nodes
    if job.cell or (is_submitted and "backend" not in invocation.options):
        is_fallback = False
    elif "backend" in invocation.options:  # gloo stands in for a suite that has any fallback
        is_fallback = bool(written.fallback) and suite.backend == _GLOO and written.backend != _GLOO
    else:
        is_fallback = _GLOO in written.fallback and needs_fallback(written)
    backend = _GLOO if is_fallback else suite.backend
    rerun = (*_command(job, invocation), "--only", "{test}")
    if is_submitted:
        from ci_lib.pipeline import in_default_cell

        job = in_default_cell(pipeline, job)
        executor = invocation.cluster_executor(pipeline, job, invocation.python)
    elif suite.nodes > 1 and job.image and not invocation.here:
        raise UsageError(f"{_NO_CONTAINERS} in the cell's image, and add --here.")
    else:
        job = replace(job, hosted=replace(job.hosted, default=None)) if suite.nodes > 1 else job
        job, executor = executor_choice.for_job(
            pipeline, job, backend, invocation.python, invocation.here, invocation.file_flag
        )
    if job.hosted.artifacts:
        from ci_lib.host import artifacts

        executor = functools.partial(artifacts.run_and_keep, job.hosted.artifacts, False, executor)
    if is_fallback and EMULATED in written.fallback and "backend" not in invocation.options:
        executor = functools.partial(_with_warning, _NO_EMULATOR, executor)
    if job.cell and not is_submitted:
        executor = functools.partial(_run_with_advice, job, invocation, executor)
    request = Request(
        replace(suite, backend=written.backend) if is_fallback else suite,
        executor,
        (*rerun, *invocation.repeated_flags),
        job.cell,
        invocation.shard,
        invocation.only,
        is_fallback=is_fallback,
        is_filtered=_is_filtered(suite, invocation),
    )
    return _across_nodes(request, invocation)


def _command(job: PlannedJob, invocation: Invocation) -> tuple[str, ...]:
    cell = ("--matrix", job.matrix, "--cell", job.cell_id) if job.cell else ()
    return ("ci-lib", "run", job.suite, *invocation.file_flag, *cell)


def _with_warning(text: str, executor: Executor, spec: JobSpec, stop: Cancellation) -> Iterator[Event]:
    yield Note(text, warning=True)
    yield from executor(spec, stop)


def _is_filtered(suite: Suite, invocation: Invocation) -> bool:
    added = "" if "PYTEST_ADDOPTS" in suite.env else os.environ.get("PYTEST_ADDOPTS", "")
    return any(map(_FILTER.match, (*invocation.pytest_args, *added.split())))


def _on_emulated_chips(job: PlannedJob, invocation: Invocation) -> PlannedJob | None:
    """Return the job on emulated chips, if the plan, a flag or the suite's fallback puts it there."""
    from ci_lib.pipeline import emulation

    suite, chip = job.hosted.suite, str(invocation.options.get("emulate", ""))
    backend = invocation.applied_to(suite).backend
    if not (job.emulated or chip or (not job.cell and _falls_to_emulator(suite, backend, invocation.python))):
        return None
    found = emulation.emulated(job, chip)
    check_emulation(found.emulated, backend, suite.nodes)
    if chip:
        emulation.check([found])
    return found


def _falls_to_emulator(suite: Suite, backend: str | None, python: str | None) -> bool:
    if EMULATED not in suite.fallback or ASCEND not in families.serving(backend) or not needs_fallback(suite):
        return False
    return _GLOO not in suite.fallback or "torch_npu" in _python_versions(local.choose_python(python))


def _emulated_request(pipeline: Pipeline, job: PlannedJob, invocation: Invocation) -> Request:
    from ci_lib.host import artifacts, emulation

    suite = replace(invocation.applied_to(job.hosted.suite), secret_names=pipeline.secret_names)
    flags = invocation.repeated_flags
    if _gets_own_environment(job, invocation):
        python, executor = emulation.in_own_environment(pipeline, job)
        if invocation.python:
            at = flags.index("--python")
            flags = (*flags[:at], *flags[at + 2 :])
        flags = flags if job.cell else ("--python", python, *flags)
    else:
        _, executor = executor_choice.for_job(
            pipeline, job, suite.backend, invocation.python, invocation.here, invocation.file_flag
        )
    if job.hosted.artifacts:
        executor = functools.partial(artifacts.run_and_keep, job.hosted.artifacts, False, executor)
    rerun = (*_command(job, invocation), "--only", "{test}", "--emulate", job.emulated, *flags)
    is_filtered = _is_filtered(suite, invocation)
    return Request(
        suite, executor, rerun, job.cell, invocation.shard, invocation.only, is_filtered=is_filtered
    )


def _gets_own_environment(job: PlannedJob, invocation: Invocation) -> bool:
    """As with an image, ci-lib installs what a cell or a workflow asks for, unless the caller has said where to run."""
    from ci_lib.host import emulation

    is_named = invocation.here or (invocation.python and not executor_choice.is_ours(invocation.python))
    if is_named or not (job.cell or invocation.is_workflow):
        return False
    return emulation.needs_own_environment(job, local.choose_python(invocation.python))


def _across_nodes(request: Request, invocation: Invocation) -> Request:
    """One gang runs at a time, in the project's own folder, which the nodes may share."""
    suite, executor = request.suite, request.executor
    if suite.nodes == 1:
        return request
    if suite.private_network:
        raise UsageError(
            "ranks on several nodes need the real network. Remove the suite's `private_network`."
        )
    if invocation.lead:
        executor = functools.partial(invocation.lead, executor)
    executor = functools.partial(_checked_for_nodes, suite.records_passes, executor)
    suite = replace(suite, jobs=1, affected=False, audit_affected=False)
    return replace(request, suite=suite, executor=executor)


def _checked_for_nodes(
    wanted_selection: bool, executor: Executor, spec: JobSpec, stop: Cancellation
) -> Iterator[Event]:
    if spec.debug or spec.explain:
        raise UsageError("--debug-rank, --pdb and --explain work on one node. Add --nnodes 1.")
    if wanted_selection:
        yield Note("every test runs, since `affected` does not see what other nodes use", warning=True)
    yield from executor(spec, stop)


def request_for_commands(pipeline: Pipeline, step: Step, job: PlannedJob, invocation: Invocation) -> Request:
    from ci_lib.containers import container_setup, images
    from ci_lib.host import artifacts, shell_steps

    executor: Executor = functools.partial(shell_steps.run_commands, step)
    if job.image and not invocation.here:
        contained = container_setup.ContainerJob(job.image, job.hosted, images.registry_of(pipeline))
        executor = functools.partial(shell_steps.run_in_image, step, contained)
    if step.artifacts:
        executor = functools.partial(artifacts.run_and_keep, step.artifacts, bool(job.cell), executor)
    suite = replace(job.hosted.suite, secret_names=pipeline.secret_names)
    return Request(suite, executor, cell=job.cell, is_step=True)


def lacks_devices(job: PlannedJob) -> bool:
    """Say whether the job's cell names a device of a kind that this machine has none of."""
    owners = [family for family in families.owners(job.axes.get("device")) if family.uses_devices]
    try:
        return bool(owners) and not any(family.devices() for family in owners)
    except InfrastructureError:
        return False


def _run_with_advice(
    job: PlannedJob, invocation: Invocation, executor: Executor, spec: JobSpec, stop: Cancellation
) -> Iterator[Event]:
    """Add advice to a fault for want of devices. A report's "To reproduce" is often tried on a workstation first."""
    advice = functools.cache(lambda: _advice_without_devices(job, invocation) if lacks_devices(job) else "")
    try:
        for event in executor(spec, stop):
            if isinstance(event, Fault) and event.exit_code == Exit.INFRASTRUCTURE:
                event = replace(event, message=event.message + advice())
            yield event
    except InfrastructureError as error:
        raise InfrastructureError(f"{error}{advice()}") from None


def _advice_without_devices(job: PlannedJob, invocation: Invocation) -> str:
    from ci_lib.pipeline import emulation

    suite, lines = job.hosted.suite, ["", "With no such device, you can still:"]
    own = [f"{axis}={shlex.quote(value)}" for axis, value in job.axes.items() if axis not in CLAIMED_AXES]
    words = ["ci-lib", "run", job.suite, *invocation.file_flag, "--backend", families.CPU.backend]
    if job.hosted.ranks_axis:
        words += ["--ranks", str(suite.ranks)]
    flags = [word for test in invocation.only for word in ("--only", test)]
    flags += (word for word in invocation.repeated_flags if word != "--here")
    words += flags
    gates = "" if suite.fallback or not suite.requires.device else " (first give the suite `fallback: gloo`)"
    if job.matrix and (twin := emulation.emulated(job)).emulated and twin.runs:
        command = [*_command(job, invocation), "--emulate", twin.emulated, *flags]
        lines.append(f"  - try it on emulated chips, with the cell's torch: {shlex.join(command)}")
    lines.append(f"  - try it on the CPU, with your own torch{gates}: {' '.join([*own, shlex.join(words)])}")
    if job.image and job.matrix:
        cell = ["--matrix", job.matrix, "--cell", job.cell_id]
        shell = ["ci-lib", "shell", job.suite, *invocation.file_flag, *cell]
        lines.append(f"  - look at the cell's versions and files, in its image: {shlex.join(shell)}")
    return "\n".join([*lines, "  - read every rank's traceback and log in the failed job's results."])


def refusal(job: PlannedJob, invocation: Invocation) -> str:
    """Return why this machine should not even try a workflow's job, or nothing.

    A broken probe is no reason: the job is tried, and says what is wrong.
    """
    suite, in_image = invocation.applied_to(job.hosted.suite), bool(job.image) and not invocation.here
    if not suite.tests and not suite.commands:  # a step's commands, which take no device
        return _why_no_docker() if in_image else ""
    if job.emulated:
        from ci_lib.host import emulation

        return (
            emulation.why_no_environment(job) if job.cell and _gets_own_environment(job, invocation) else ""
        )
    if (job.cell is None and suite.fallback) or (job.cluster and not invocation.nodes):
        return ""
    try:
        python = None if in_image else local.choose_python(invocation.python)
        machine = _machine(suite.backend, job.axes.get("device"), python)
    except InfrastructureError:
        return ""
    return gates.unfitness(suite, job.cell, machine, in_image) or (_why_no_docker() if in_image else "")


@functools.cache
def _machine(backend: str | None, device: str | None, python: str | None) -> Machine:
    return probe.describe(families.choose(backend, device), _python_versions(python) if python else {})


_python_versions = functools.cache(diagnosis.python_versions)


@functools.cache
def _why_no_docker() -> str:
    answers, why = engine.status()
    return "" if answers else f"it runs in an image: {why}"
