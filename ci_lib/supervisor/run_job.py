"""A job from start to end: describe the machine, collect, gate, shard, schedule."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from ci_lib.devices import families, gates, probe
from ci_lib.devices.family import Family
from ci_lib.model.errors import InfrastructureError, UsageError
from ci_lib.model.events import Collected, Described, Event, Listed, Note
from ci_lib.model.gates import Gate
from ci_lib.model.hardware.devices import Machine
from ci_lib.model.ipc.import_log import Import
from ci_lib.model.ipc.protocol import Collection, ImportEffects, Test
from ci_lib.model.nodes import per_node
from ci_lib.model.results import verdicts
from ci_lib.model.scheduling import batches, origins
from ci_lib.model.suite import JobSpec, Suite
from ci_lib.ports.leases import Ports
from ci_lib.supervisor import environment, last_failed, notices, one_off_gangs, patch_check, repeating
from ci_lib.supervisor.announcing import announce, only_notes
from ci_lib.supervisor.context import JobContext
from ci_lib.supervisor.device_pool import DevicePool
from ci_lib.supervisor.discovery import COLLECTION_CASE, Discovery, discover
from ci_lib.supervisor.forking.first_session import FirstSession
from ci_lib.supervisor.forking.keepers import Keepers
from ci_lib.supervisor.forking.root import Root
from ci_lib.supervisor.forking.warm_parents import WarmParents
from ci_lib.supervisor.scheduler import Scheduler
from ci_lib.supervisor.script_run import find_scripts
from ci_lib.warm.learning import Learning

if TYPE_CHECKING:
    from ci_lib.selection.selector import Selector
    from ci_lib.supervisor.nodes.agent import Agent
    from ci_lib.supervisor.nodes.peers import Peers


async def run_job(spec: JobSpec, root: Root, emit: Callable[[Event], None]) -> None:
    if spec.nodes is None:
        await _set_up(spec, root, emit)
    elif spec.nodes.index:
        from ci_lib.supervisor.nodes.agent import Agent

        agent = Agent(spec, spec.nodes, emit)
        await agent.follow(_set_up(spec, root, agent.emit, agent=agent))
    else:
        from ci_lib.supervisor.nodes.peers import Peers

        peers = Peers(spec, spec.nodes, emit)
        await peers.lead(_set_up(spec, root, emit, peers=peers))


async def _set_up(
    spec: JobSpec,
    root: Root,
    emit: Callable[[Event], None],
    peers: Peers | None = None,
    agent: Agent | None = None,
) -> None:
    claimed = spec.cell.axes.get("device") if spec.cell else None
    family = families.choose(spec.suite.backend, claimed)
    machine = probe.describe(family)
    name = machine.devices[0].name if machine.devices else ""
    if machine.devices or not machine.uses_devices:
        hosts = tuple(node.host for node in spec.nodes.all) if spec.nodes else ()
        emit(
            Described(
                machine.backend, name, len(machine.devices), machine.versions, spec.stands_in_for, hosts
            )
        )
    if agent:
        agent.describe(machine)
    if peers:
        await peers.compare_machines(machine)
    _check(spec, family, machine)
    if not agent and (reason := _refusal(spec, machine)):
        emit(Collected((spec.suite.name,)))
        emit(verdicts.skipped(spec.suite.name, reason))
        return

    Path(spec.results, "logs").mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        temporary = Path(root.scratch)
        why_cold = "the suite asks for it, with --cold or `cold`" if spec.suite.cold else ""
        ports = Ports(bool(machine.devices))
        job = JobContext(spec, family, machine, emit, temporary, ports, Learning(spec), why_cold, peers=peers)
        parents = stack.enter_context(contextlib.closing(WarmParents(job, root)))
        patch_check.of_python(job)
        pool = DevicePool(family, machine.devices, spec.suite, emit)
        selector = _selector(job) if spec.suite.records_passes else None
        if selector and selector.leaves_out_job():
            return
        await pool.settle()
        scheduler = Scheduler(job, pool, selector)
        keepers = Keepers(job, parents, stack.enter_context(scheduler.view()))
        if agent:
            await _serve(job, scheduler, keepers, agent)
            return
        stack.callback(lambda: last_failed.update(job.collection.last_failed_file, job.verdicts.values()))
        await _run(job, scheduler, keepers, selector)


def _selector(job: JobContext) -> Selector:
    from ci_lib.selection.selector import Selector  # other jobs should not pay for the import

    return Selector(job.spec, job.machine, str(job.scratch), job.emit)


def _is_forked_from_collection(job: JobContext, batch: batches.Batch) -> bool:
    changed = environment.late_variables(job.suite, batch[0].style is not batches.Style.FILE)
    return origins.may_fork_from_first_session(batch, job.collection, changed, job.clashing)


def _check(spec: JobSpec, family: Family, machine: Machine) -> None:
    if why := gates.unfitness(spec.suite, spec.cell, machine):
        raise InfrastructureError(f"{why}. `ci-lib doctor` describes this machine.")
    if spec.suite.launch == "torchrun" and spec.suite.world_size < spec.suite.nodes:
        raise UsageError(
            f"each of the {spec.suite.nodes} nodes needs a rank. Raise --ranks, which counts them all."
        )
    needed = () if spec.suite.commands else ("torch", "pytest", *family.plugins)
    if missing := [package for package in needed if package not in machine.versions]:
        raise UsageError(
            f"{sys.executable} has no {' and no '.join(missing)}. "
            "Install what is missing there, or name another interpreter with --python."
        )


def _refusal(spec: JobSpec, machine: Machine) -> str | None:
    """Why the suite cannot even be collected here."""
    suite = spec.suite
    needed = (suite.requires, Gate(devices=suite.world_size if suite.launch == "torchrun" else 0))
    return next(filter(None, (gates.refusal(gate.on_each_of(suite.nodes), machine) for gate in needed)), None)


async def _try_fork(job: JobContext, scheduler: Scheduler, keepers: Keepers) -> None:
    if job.machine.devices and not job.why_cold and not job.suite.commands:
        async with scheduler.lease(1, one_off_gangs.TRIAL) as (lease, held):
            await one_off_gangs.try_fork(job, keepers, lease, held)


async def _serve(job: JobContext, scheduler: Scheduler, keepers: Keepers, agent: Agent) -> None:
    await keepers.parents.wait_for_root()
    await _try_fork(job, scheduler, keepers)
    # Files for torchrun are collected by a gang, which node 0 will ask for.
    found = Discovery() if job.suite.launch == "torchrun" else await _find_tests(job, scheduler, keepers)
    job.coverage_parts.mkdir()
    await agent.serve(job, scheduler, keepers, found)
    patch_check.of_workers(job)
    _remember(job)


def _remember(job: JobContext) -> None:
    if not job.why_children_start_cold and not job.suite.commands:
        job.emit(job.learning.to_remember())


async def _run(
    job: JobContext,
    scheduler: Scheduler,
    keepers: Keepers,
    selector: Selector | None,
) -> None:
    suite = job.suite
    await keepers.parents.wait_for_root()
    may_need_no_device = bool(selector) and suite.launch != "torchrun"
    if not may_need_no_device:
        await _try_fork(job, scheduler, keepers)
    found = await _find_tests(job, scheduler, keepers)
    patch_check.of_workers(job)
    if found.output or found.is_listing:
        job.emit(Note(found.output.strip()))
        if found.is_listing:
            job.emit(Listed())
        return
    if job.peers:
        await job.peers.compare_tests(job, found)
    job.coverage_parts.mkdir()
    if selector and found.gangs:
        selector.take_collection(
            found.gangs, job.collection, functools.partial(_is_forked_from_collection, job)
        )
    if selector and job.spec.explain:
        selector.explain(
            batches.group(announce(replace(job, emit=only_notes(job)), found, selector), suite.span_files)
        )
        return
    runnable = every_batch = batches.group(announce(job, found, selector), suite.span_files)
    settled = [*found.uncollected.values(), *job.verdicts.values()]
    if selector and not any(map(selector.must_run, every_batch)):  # or else each is decided in its turn
        for batch in every_batch:
            selector.leave_out(batch)
        runnable = []
    if runnable and may_need_no_device:
        await _try_fork(job, scheduler, keepers)
    notices.before_tests(job, runnable)
    keepers.parents.expected_gangs = len(runnable) * job.spec.repeat
    first_session = FirstSession(job, keepers, found.session) if found.session else None
    if first_session:
        await first_session.prepare_for(runnable * min(job.spec.repeat, 2))
    if job.spec.repeat > 1:
        await repeating.repeat(job, lambda: scheduler.run(runnable, keepers, first_session))
    else:
        await scheduler.run(runnable, keepers, first_session)
    if job.peers:
        job.peers.dismiss()
    await keepers.retire_idle()
    if first_session:
        await first_session.finish()
    if selector:
        selector.finish(every_batch, settled)
    if job.collection.coverage and runnable:
        await one_off_gangs.report_coverage(job, keepers)
    await keepers.retire_idle()
    notices.after_tests(job, runnable, scheduler.seconds_lost_to_order)
    patch_check.of_workers(job)
    _remember(job)


async def _find_tests(job: JobContext, scheduler: Scheduler, keepers: Keepers) -> Discovery:
    suite = job.suite
    if suite.commands:
        return Discovery([Test(command, "") for command in dict.fromkeys(suite.commands)])
    if suite.launch == "script":
        job.collection = Collection(
            effects=ImportEffects(imports=tuple(map(Import, job.learning.for_first_session(suite.tests))))
        )
        return Discovery(find_scripts(job.spec))
    if suite.launch == "torchrun":
        async with scheduler.lease(per_node(suite.world_size, suite.nodes), COLLECTION_CASE) as (lease, _):
            found = await discover(job, keepers, lease, suite.world_size)
    else:
        found = await discover(job, keepers, keepers.view, None)
    if suite.launch and job.collection.xdist_workers:
        raise UsageError("--dist=each and --launch torchrun both start ranks. Remove one of them.")
    if suite.timeout == Suite.timeout and job.collection.timeout > suite.timeout:
        job.spec = replace(job.spec, suite=replace(suite, timeout=job.collection.timeout))
    return found
