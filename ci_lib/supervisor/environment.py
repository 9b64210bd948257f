"""The variables that a job's processes get."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path

from ci_lib.devices.families import FAMILIES
from ci_lib.devices.family import Family
from ci_lib.linux import boot
from ci_lib.model import references
from ci_lib.model.hardware import emulation
from ci_lib.model.hardware.devices import Machine
from ci_lib.model.ipc.gang_files import (
    ACCESSES_LOG,
    ACCESSES_VARIABLE,
    CELL_VARIABLE,
    FIRST_NODE_VARIABLE,
    INPUTS_VARIABLE,
    LEASE_VARIABLE,
    ORIGINS_LOG,
    ORIGINS_VARIABLE,
    SEED_VARIABLE,
)
from ci_lib.model.job_spec import JobSpec
from ci_lib.model.nodes import LOOPBACK, Layout, ranks_of
from ci_lib.model.secrets import Secrets
from ci_lib.model.suite import CLAIMED_AXES, Suite
from ci_lib.ports.blocks import PortBlock
from ci_lib.warm import hash_seeds

_PLACEHOLDER = re.compile(r"\{(rank|world_size|master_addr|master_port|endpoints?|port[0-7]|workdir)\}")
_MAX_THREADS = 8


def usable_cores() -> int:
    """Count the cores within the container's quota, which is often far below what it can see."""
    cores = len(os.sched_getaffinity(0))
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        try:
            quota, period = map(int, " ".join(Path("/sys/fs/cgroup", f).read_text() for f in files).split())
        except (OSError, ValueError):
            continue
        if quota > 0:
            return min(cores, math.ceil(quota / period))
    return cores


def stated(spec: JobSpec) -> dict[str, str]:
    """Return what the pipeline sets alike for every process. The values may hold references."""
    axes = spec.cell.axes if spec.cell else {}
    own_axes = {name: value for name, value in axes.items() if name not in CLAIMED_AXES}
    return {**{k: v for k, v in spec.suite.env.items() if not _PLACEHOLDER.search(v)}, **own_axes}


def literal(spec: JobSpec) -> dict[str, str]:
    return {name: value for name, value in stated(spec).items() if not references.names_in([value])}


def resolved(env: Mapping[str, str]) -> dict[str, str]:
    return {name: references.resolve(value, os.environ) for name, value in env.items()}


def secrets(suite: Suite) -> Secrets:
    return Secrets(suite.secret_names, os.environ)


def withheld(spec: JobSpec, family: Family) -> list[str]:
    """Return the variables that describe the caller's own ranks, unless the suite sets them on purpose."""
    return [name for name in family.world_variables if name not in stated(spec)]


def for_job(spec: JobSpec, inherited: Mapping[str, str]) -> dict[str, str]:
    defaults = {"PYTHONHASHSEED": hash_seeds.as_text(spec.seed), "MASTER_ADDR": LOOPBACK}
    for family in FAMILIES:  # all of them, since a test may use the CPU's backend beside its device's
        defaults.update(
            dict.fromkeys(family.interface_variables, spec.nodes.interface if spec.nodes else "lo")
        )
    # These describe whoever started us: no agent hosts a store for our ranks, and no test is running yet.
    outer = (
        "TORCHELASTIC_USE_AGENT_STORE",
        "PYTEST_CURRENT_TEST",
        FIRST_NODE_VARIABLE,
        LEASE_VARIABLE,
        INPUTS_VARIABLE,
        ACCESSES_VARIABLE,
        *(name for family in FAMILIES for name in withheld(spec, family)),
    )
    env = {**defaults, **{name: value for name, value in inherited.items() if name not in outer}}
    env.update({"PYTHONUNBUFFERED": "1", SEED_VARIABLE: str(spec.seed), hash_seeds.CHOSEN: "1"})
    if not env["PYTHONHASHSEED"].isdecimal() or hash_seeds.is_ours(env["PYTHONHASHSEED"]):
        env["PYTHONHASHSEED"] = defaults["PYTHONHASHSEED"]
    if spec.logs_origins:
        env[ORIGINS_VARIABLE] = f"{spec.root}\n{spec.results}/{ORIGINS_LOG}"
    if spec.watch:
        env[ACCESSES_VARIABLE] = f"{spec.results}/{ACCESSES_LOG}"
    if spec.suite.threads:
        env["OMP_NUM_THREADS"] = env["MKL_NUM_THREADS"] = str(spec.suite.threads)
    if spec.suite.private_network:
        changes = {name: value for family in FAMILIES for name, value in family.loopback_env.items()}
        env = {name: value for name, value in {**env, **changes}.items() if value is not None}
    return with_our_path(env, spec.root)


def with_our_path(env: Mapping[str, str], root: str) -> dict[str, str]:
    paths = (os.path.join(root, entry) for entry in env.get("PYTHONPATH", "").split(os.pathsep) if entry)
    return boot.environment({**env, "PYTHONPATH": os.pathsep.join(paths)})


def for_machine(spec: JobSpec, env: Mapping[str, str], machine: Machine) -> dict[str, str]:
    """Return what is added to `for_job`'s once the devices are known."""
    devices = len(machine.devices)
    unnamed_cell = f"{machine.backend}-{machine.devices[0].name if devices else 'cpu'}"
    if spec.suite.emulate:
        unnamed_cell = emulation.cell_id(spec.suite.emulate)
    # Without devices the scheduler starts as many ranks as there are cores.
    threads = max(1, min(usable_cores() // devices, _MAX_THREADS)) if devices else 1
    installed = (
        family for family in FAMILIES if any(plugin in machine.versions for plugin in family.plugins)
    )
    return {
        **{name: env.get(name, value) for family in installed for name, value in family.plugin_env.items()},
        "OMP_NUM_THREADS": env.get("OMP_NUM_THREADS", str(threads)),
        CELL_VARIABLE: spec.cell.id if spec.cell else unnamed_cell,
    }


def for_rank(rank: int | None, size: int, layout: Layout) -> dict[str, str]:
    """Return what torchrun sets.

    A test that starts its own ranks gets only a port, unless the caller has named one.
    """
    if rank is None:
        return {} if "MASTER_PORT" in os.environ else {"MASTER_PORT": str(PortBlock(layout.bases[0]).master)}
    node = layout.node_of(rank, size)
    neighbours = ranks_of(node, size, layout.count)
    return {
        "MASTER_ADDR": layout.addresses[0],
        "MASTER_PORT": str(PortBlock(layout.bases[0]).master),
        **dict.fromkeys(("RANK", "ROLE_RANK"), str(rank)),
        **dict.fromkeys(("WORLD_SIZE", "ROLE_WORLD_SIZE"), str(size)),
        "LOCAL_RANK": str(neighbours.index(rank)),
        "LOCAL_WORLD_SIZE": str(len(neighbours)),
        "GROUP_RANK": str(node),
        "GROUP_WORLD_SIZE": str(layout.count),
        **dict.fromkeys(("TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_MAX_RESTARTS"), "0"),
        "ROLE_NAME": "default",
        "TORCHELASTIC_RUN_ID": f"ci-lib-{layout.bases[0]}",
    }


def from_templates(
    env: Mapping[str, str], rank: int, size: int, layout: Layout, workdir: str, own: Collection[str] = ()
) -> dict[str, str]:
    """`own` are the variables that only this gang has."""
    endpoints = [
        f"{layout.addresses[node]}:{port}"
        for node, base in enumerate(layout.bases)
        for port in PortBlock(base).endpoints[: len(ranks_of(node, size, layout.count))]
    ]
    values = {
        "rank": rank,
        "world_size": size,
        "master_addr": layout.addresses[0],
        "master_port": PortBlock(layout.bases[0]).master,
        "endpoint": endpoints[rank] if rank < len(endpoints) else "",
        "endpoints": ",".join(endpoints),
        "workdir": workdir,
        **{f"port{index}": port for index, port in enumerate(PortBlock(layout.bases[0]).spare)},
    }
    templates = {name: value for name, value in env.items() if _PLACEHOLDER.search(value) or name in own}
    return resolved(
        {name: _PLACEHOLDER.sub(lambda m: str(values[m[1]]), text) for name, text in templates.items()}
    )


def late_variables(suite: Suite, is_ranked: bool) -> tuple[str, ...]:
    """Name the variables that differ from rank to rank, or from gang to gang."""
    layout = Layout((0,))
    keeps_address = suite.nodes == 1 and os.environ.get("MASTER_ADDR", LOOPBACK) == LOOPBACK
    launcher = for_rank(0 if is_ranked else None, 1, layout)
    changed = (name for name in launcher if name != "MASTER_ADDR" or not keeps_address)
    return (*changed, *from_templates(suite.env, 0, 1, layout, ""))
