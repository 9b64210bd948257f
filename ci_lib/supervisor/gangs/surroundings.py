"""What every process of a gang starts with: its variables, its folders and pytest's arguments."""

from __future__ import annotations

import os
from collections.abc import Sequence

from ci_lib.model.ipc import gang_files as names
from ci_lib.model.ipc.protocol import Session, Task
from ci_lib.supervisor import environment
from ci_lib.supervisor.gangs.gang import Gang
from ci_lib.supervisor.job import Job

# TMPDIR covers Inductor's cache and pytest's `tmp_path`, unless the caller has moved them.
_CACHES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")


def base_task(
    gang: Gang, rank: int | None = None, size: int = 1, keeper: bool = False, is_launched: bool = True
) -> Task:
    """Return a rank's surroundings, to which the caller adds what it is to do.

    If `is_launched`, it gets torchrun's variables.
    """
    job, ports, layout = gang.job, gang.lease.ports, gang.layout
    ids = [device.id for device in gang.lease.devices]
    env = {
        **job.family.gang_env(ids, ports.base, gang.device_logs.folder),
        **cache_env(job, gang.scratch),
        names.GANG_VARIABLE: gang.scratch,
        names.PORTS_VARIABLE: str(ports.base),
    }
    if gang.tmpdir:
        env["TMPDIR"] = gang.tmpdir
    if ids and (mask := job.family.mask_variable):
        env[names.LEASE_VARIABLE] = f"{mask}={env[mask]}"
    if gang.lease.layout and not keeper:
        env[names.FIRST_NODE_VARIABLE] = f"{layout.addresses[0]}:{layout.bases[0]}"
    if job.collection.coverage:
        env["COVERAGE_FILE"] = f"{job.coverage_parts}/{os.path.basename(gang.scratch)}-{rank}"
    templated = {}
    if not keeper:
        env.update(environment.for_rank(rank if is_launched else None, size, layout))
        templates = {**job.suite.env, **gang.env}
        templated = environment.from_templates(templates, rank or 0, size, layout, gang.workdir, gang.env)
        if "PYTHONPATH" in gang.env:
            templated = environment.with_our_path(templated, job.spec.root)
    return Task(
        gang.log_of(rank),
        job.spec.root,
        job.cwd,
        env,
        templated,
        job.required,
        why_cold="" if keeper else job.why_cold,
        keeper=keeper,
        rank=rank,
        local_rank=gang.own_ranks(size).index(rank) if rank else 0,
        workdir=gang.workdir,
        store_address=layout.addresses[0],
        backend=job.suite.backend or job.family.backend,
        device_type=job.family.device_type,
        backend_modules=job.family.plugins,
        installed_devices=len(job.machine.devices),
        open_retry_delays=gang.lease.pauses,
    )


def cache_env(job: Job, scratch: str) -> dict[str, str]:
    caches = (*_CACHES, *job.family.cache_variables)
    return {name: names.cache_folder(scratch, name) for name in caches if name not in job.suite.env}


def pytest_session(job: Job, files: Sequence[str] = ()) -> Session:
    """Return a session that has all the suite's arguments, and collects these files of them, or else all."""
    spec = job.spec
    paths = (os.path.join(spec.root, path) for path in job.suite.tests) if job.suite.cwd else job.suite.tests
    excluded = (os.path.join(spec.root, path) for path in job.suite.excluded if "::" not in path)
    ignored = (
        f"--ignore={path}"
        for path in (f"{spec.root}/ci-results", *excluded, *job.ignored)
        if path not in files
    )
    args = (*paths, *ignored, *job.suite.pytest_args, *job.collection.pinned_args)
    path = job.collection.effects.path if files else ()
    return Session(args, spec.seed, tuple(files) or spec.files, path, job.ignored)
