"""What the processes of a batch's gang are to be. Each node of a job works that out from its own suite."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ci_lib.model.ipc.protocol import Task
from ci_lib.model.scheduling.batches import Case, Style
from ci_lib.supervisor.gangs.gang import Gang


def prepare(gang: Gang, first: Case, pending: Sequence[Case]) -> None:
    gang.env = dict(first.env)
    if not gang.workers:  # the first session has one, which its imports may have used
        gang.new_workdir(pending[0].id if first.style.is_marked else first.file or first.id)
    if first.ignore_collectives:
        gang.ignore_collectives()
    if not gang.job.why_children_start_cold and not first.why_cold and first.style is not Style.COMMAND:
        gang.allow_warm_children({first.file, *(case.file for case in pending)})


def tasks(
    gang: Gang, first: Case, pending: Sequence[Case], is_whole: bool, has_collected: bool, owns_cache: bool
) -> list[Task]:
    """`is_whole`: its sessions collect all the files. `has_collected`: its keeper has, so it needs no session."""
    job, found = gang.job, []
    files = tuple(dict.fromkeys(case.file for case in pending))
    session = replace(gang.session(() if is_whole or len(files) > 1 else files), owns_cache=owns_cache)
    xdist_workers = job.collection.xdist_workers if first.style is Style.TORCHRUN else ()
    for rank in [None] if first.style is Style.FILE else gang.own_ranks(first.processes):
        task = replace(gang.task(rank, first.processes, is_launched=not xdist_workers), debug=job.spec.debug)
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
            )
        )
    return found
