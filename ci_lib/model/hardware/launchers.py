"""Recognising ranks that torchrun, mpirun or srun has started."""

from __future__ import annotations

import zlib
from collections.abc import Mapping
from dataclasses import dataclass

from ci_lib.model.errors import UsageError

# Rank, world size, local rank, and what equals the world size if all ranks are on one host.
# torchrun comes first: it is often started by one of the others.
_VARIABLES = (
    ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    (
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_SIZE",
        "OMPI_COMM_WORLD_LOCAL_RANK",
        "OMPI_COMM_WORLD_LOCAL_SIZE",
    ),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE"),
)
_JOB_NAMES = ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "SLURM_JOB_ID", "SLURM_STEP_ID")


@dataclass(frozen=True)
class OutsideLauncher:
    rank: int
    size: int
    local_rank: int
    address: str
    port: int


def find_launcher(env: Mapping[str, str]) -> OutsideLauncher | None:
    """A world of one is no launcher's: an interactive `srun` shell looks like that."""
    for rank, size, local_rank, local_size in _VARIABLES:
        if env.get(rank, "").isdecimal() and env.get(size, "").isdecimal() and int(env[size]) > 1:
            address = env.get("MASTER_ADDR") or ("127.0.0.1" if env.get(local_size) == env[size] else "")
            if not address:
                raise UsageError("these ranks span hosts: export MASTER_ADDR, the address of rank 0's host.")
            # Every rank comes to the same port, and two jobs on one host seldom do.
            port = 29000 + zlib.crc32(repr([env.get(name) for name in _JOB_NAMES]).encode()) % 400
            port = int(env["MASTER_PORT"]) if env.get("MASTER_PORT", "").isdecimal() else port
            return OutsideLauncher(
                int(env[rank]), int(env[size]), int(env.get(local_rank, env[rank])), address, port
            )
    return None
