"""Which node this process is, by its flags or by what Slurm or Kubernetes has set."""

from __future__ import annotations

import contextlib
import os
import re
import socket
import subprocess
import zlib
from collections.abc import Mapping
from dataclasses import dataclass

from ci_lib.host import provenance
from ci_lib.model.errors import UsageError
from ci_lib.model.nodes import MAX_NODES

TOKEN_VARIABLE = "CI_LIB_NODE_TOKEN"
PORTS = range(29000, 29400)  # clear of the blocks that gangs lease, and of torchrun's
_SLURM, _INDEXED_JOB = "Slurm", "an indexed Job"


@dataclass(frozen=True)
class NodeHints:
    """What the flags, or one cluster's variables, say about this node. Any part may be missing."""

    count: int | None = None
    index: int | None = None
    address: str | None = None  # of node 0
    port: int | None = None
    source: str = ""


@dataclass(frozen=True)
class NodeIdentity:
    count: int
    index: int
    address: str
    port: int

    @property
    def target(self) -> str:
        return f"port {self.port} of {self.address}"


def hints_from(env: Mapping[str, str]) -> NodeHints:
    def number(*names: str) -> int | None:
        return next((int(env[name]) for name in names if env.get(name, "").isdecimal()), None)

    address, port = env.get("MASTER_ADDR") or None, number("MASTER_PORT")
    if (index := number("LWS_WORKER_INDEX")) is not None:
        return NodeHints(
            number("LWS_GROUP_SIZE"),
            index,
            address or env.get("LWS_LEADER_ADDRESS"),
            port,
            "a LeaderWorkerSet",
        )
    if (index := number("JOB_COMPLETION_INDEX")) is not None:
        return NodeHints(
            number("NNODES", "PET_NNODES"),
            index,
            address or env.get("PET_MASTER_ADDR"),
            port,
            _INDEXED_JOB,
        )
    # A batch script has the job's variables too, but runs on one node. Several tasks on a node are not ours.
    count = number("SLURM_STEP_NUM_NODES")
    if count and number("SLURM_STEP_NUM_TASKS") in (count, None):
        return NodeHints(count, number("SLURM_NODEID", "SLURM_PROCID"), address, port, _SLURM)
    return NodeHints(address=address, port=port)


def identify(flags: NodeHints, env: Mapping[str, str]) -> NodeIdentity | None:
    """Return None if this is the only node."""
    known = hints_from(env)
    count = flags.count or known.count
    index = known.index if flags.index is None else flags.index
    if count is None and (known.source or flags != NodeHints()):
        raise UsageError("the number of nodes is not known. Give --nnodes, or set NNODES in an indexed Job.")
    if count in (None, 1) and not flags.index:
        return None
    assert count
    if count > MAX_NODES:
        raise UsageError(f"{known.source} has {count} nodes, and the limit is {MAX_NODES}.")
    if index is None or index >= count:
        raise UsageError(
            f"give each of the {count} nodes its own --node-rank, from 0 to {count - 1}. "
            "The same command runs once on each."
        )
    address = flags.address or known.address or _first_address(known, env)
    if not address:
        raise UsageError("give --master-addr: the name or the address at which the other nodes reach node 0.")
    job = [env.get(name) for name in ("SLURM_JOB_ID", "SLURM_STEP_ID")]
    port = flags.port or known.port or PORTS[zlib.crc32(repr(job).encode()) % len(PORTS)]
    return NodeIdentity(count, index, address.strip("[]"), port)


def take_token() -> str:
    """Remove the token from the environment, so that no process inherits it, and return it."""
    return os.environ.pop(TOKEN_VARIABLE, "").strip()


def host_name() -> str:
    names = (os.environ.get(name) for name in ("SLURMD_NODENAME", provenance.HOST_VARIABLE))
    return next(filter(None, names), os.uname().nodename)


def slurm_address(name: str) -> str:
    """Return a node's NodeAddr, which is its name unless Slurm shows another."""
    with contextlib.suppress(OSError, subprocess.SubprocessError):  # a cluster may keep its nodes private
        if found := re.search(r"\bNodeAddr=(\S+)", _scontrol_show("node", name)):
            return found[1]
    return name


def _first_address(known: NodeHints, env: Mapping[str, str]) -> str:
    if known.source == _SLURM:
        try:
            names = _scontrol_show("hostnames", env.get("SLURM_STEP_NODELIST", "")).split()
        except (OSError, subprocess.SubprocessError):
            raise UsageError(
                "`scontrol show hostnames` does not work here, so node 0 is not known. "
                "Set MASTER_ADDR to the first node of the job, or give --master-addr."
            ) from None
        return slurm_address(names[0]) if names else ""
    if known.source == _INDEXED_JOB:
        # With a `subdomain`, its pods are JOB-INDEX.SUBDOMAIN.NAMESPACE and so on.
        found = re.fullmatch(rf"([^.]+)-{known.index}(\..+)", socket.getfqdn())
        return f"{found[1]}-0{found[2]}" if found else ""
    return ""


def _scontrol_show(*words: str) -> str:
    return subprocess.run(
        ["scontrol", "show", *words], capture_output=True, text=True, timeout=30, check=True
    ).stdout
