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
            "an indexed Job",
        )
    # A batch script has the job's variables too, but runs on one node. Several tasks on a node are not ours.
    count = number("SLURM_STEP_NUM_NODES")
    if count and number("SLURM_STEP_NUM_TASKS") in (count, None):
        return NodeHints(count, number("SLURM_NODEID", "SLURM_PROCID"), address, port, "Slurm")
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
    address = flags.address or known.address or _first_node(known, env)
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


def first_of(node_list: str) -> str:
    """Slurm writes `a[01-03,7],b2` for a01, a02, a03, a7 and b2."""
    return re.sub(r"\[(\d+)[^]]*\]", r"\1", node_list).partition(",")[0]


def _first_node(known: NodeHints, env: Mapping[str, str]) -> str:
    if known.source == "Slurm":
        name = first_of(env.get("SLURM_STEP_NODELIST", ""))
        with contextlib.suppress(OSError, subprocess.SubprocessError):  # a node's name need not be a host's
            shown = subprocess.run(
                ["scontrol", "show", "node", name], capture_output=True, text=True, timeout=30, check=True
            )
            return next(iter(re.findall(r"\bNodeAddr=(\S+)", shown.stdout)), name)
        return name
    if (
        known.source == "an indexed Job"
    ):  # with a `subdomain`, its pods are JOB-INDEX.SUBDOMAIN.NAMESPACE and so on
        found = re.fullmatch(rf"([^.]+)-{known.index}(\..+)", socket.getfqdn())
        return f"{found[1]}-0{found[2]}" if found else ""
    return ""
