"""What the processes of a unit's gang are to be. Each node of a job works that out from its own suite."""

from __future__ import annotations

from dataclasses import replace

from ci_lib.devices.families import CPU
from ci_lib.model.batches import Style
from ci_lib.model.ipc.protocol import Script, Task
from ci_lib.supervisor.gangs.gang import Gang
from ci_lib.supervisor.gangs.surroundings import base_task, pytest_session
from ci_lib.supervisor.rules.units import Unit
from ci_lib.warm import fork_rules


def prepare(gang: Gang, unit: Unit) -> None:
    first = unit.first
    gang.env = dict(first.env)
    if not gang.workers:  # the first session has one, which its imports may have used
        gang.new_workdir(unit.cases[0].id if first.style.is_marked else first.file or first.id)
    if first.ignore_collectives:
        gang.ignore_collectives()
    if first.ignore_races:
        gang.ignore_races()
    if not gang.job.why_children_start_cold and not first.why_cold and first.style is not Style.COMMAND:
        gang.allow_warm_children({first.file, *(case.file for case in unit.cases)})


def tasks(gang: Gang, unit: Unit, has_collected: bool, owns_cache: bool) -> list[Task]:
    """`has_collected` says that the gang's keeper has, so that its processes need no session of their own."""
    if unit.is_script:
        return [_script_task(gang, unit)]
    job, first, found = gang.job, unit.first, []
    files = tuple(dict.fromkeys(case.file for case in unit.cases))
    session = pytest_session(job, () if unit.collects_all_files or len(files) > 1 else files)
    session = replace(session, owns_cache=owns_cache)
    xdist_workers = job.collection.xdist_workers if first.style is Style.TORCHRUN else ()
    for rank in [None] if first.style is Style.FILE else gang.own_ranks(first.processes):
        task = replace(
            base_task(gang, rank, first.processes, is_launched=not xdist_workers), debug=job.spec.debug
        )
        if unit.observer and unit.observer.recording.on_cpu:
            task = replace(task, backend=CPU.backend, device_type=CPU.device_type)
        if first.style is Style.COMMAND:
            found.append(replace(task, command=first.id))
            continue
        if xdist_workers and rank is not None:
            task = replace(task, suite_env={**task.suite_env, **xdist_workers[rank].env})
            session = replace(session, worker_input=xdist_workers[rank].input)
        found.append(
            replace(
                task,
                session=None if has_collected else session,
                why_cold=task.why_cold or first.why_cold,
                world_size=first.processes if first.style.is_marked else 0,
                warm_parent=first.style is Style.FILE and gang.has_warm_children,
                standbys=fork_rules.standbys(first, job.collection) if _may_pass_on(gang) else 0,
            )
        )
    return found


def _may_pass_on(gang: Gang) -> bool:
    """A warm parent that has imported a backend belongs to its gang's lease, and to its folder of device logs."""
    return gang.has_warm_children and not gang.lease.devices and not gang.job.spec.nodes


def _script_task(gang: Gang, unit: Unit) -> Task:
    job, task = gang.job, base_task(gang)
    return replace(
        task,
        script=Script(unit.first.file, job.suite.pytest_args, job.spec.seed),
        why_cold=task.why_cold or unit.first.why_cold,
        warm_parent=gang.has_warm_children,
        debug=job.spec.debug,
    )
