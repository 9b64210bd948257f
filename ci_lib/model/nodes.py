"""A job that spans several nodes: which ranks each has, and how nodes and their processes are named."""

from __future__ import annotations

from dataclasses import dataclass

from ci_lib.model.errors import CiLibError, Exit

MAX_NODES = 64
LOOPBACK = "127.0.0.1"
_PIDS_PER_NODE = 1 << 22  # Linux has no more


@dataclass(frozen=True)
class Node:
    index: int
    host: str
    address: str  # numeric

    def __str__(self) -> str:
        return f"node {self.index} ({self.host})"


@dataclass(frozen=True)
class Nodes:
    """The nodes of a job, as one node's supervisor knows them."""

    index: int
    all: tuple[Node, ...]
    interface: str  # through which this node reaches the others
    fds: tuple[int, ...]  # on node 0, a connection to each other node; there, one to node 0


@dataclass(frozen=True)
class Layout:
    """Where the ranks of one gang are. Neighbours share a node, and the first nodes take what is left over."""

    bases: tuple[int, ...]  # of the block of ports that each node has leased
    addresses: tuple[str, ...] = (LOOPBACK,)

    @property
    def count(self) -> int:
        return len(self.bases)

    def node_of(self, rank: int, size: int) -> int:
        return next(node for node in range(self.count) if rank in ranks_of(node, size, self.count))


class NodeError(CiLibError):
    """Another node has failed, and the job ends with it."""

    def __init__(self, message: str, exit_code: int = Exit.INFRASTRUCTURE) -> None:
        super().__init__(message)
        self.exit_code = Exit(exit_code) if exit_code in list(Exit) else Exit.INFRASTRUCTURE


def ranks_of(node: int, size: int, nodes: int) -> range:
    each, extra = divmod(size, nodes)
    return range(node * each + min(node, extra), (node + 1) * each + min(node + 1, extra))


def per_node(count: int, nodes: int) -> int:
    """Return the most that one node has of so many ranks or devices."""
    return -(-count // nodes)


def global_pid(node: int, pid: int) -> int:
    """Return one number for a process of any node. On node 0 it is the pid."""
    return pid and node * _PIDS_PER_NODE + pid


def split_pid(pid: int) -> tuple[int, int]:
    """Return the node, and the pid there."""
    return divmod(pid, _PIDS_PER_NODE)


def pid_text(pid: int) -> str:
    node, own = split_pid(pid)
    return f"pid {own} on node {node}" if node else f"pid {own}"
