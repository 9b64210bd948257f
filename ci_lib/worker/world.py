"""The `world` fixture's value. Every marked test imports this, so the kit is imported only on use."""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

if TYPE_CHECKING:
    from ci_lib.kit.groups import Groups
    from ci_lib.kit.rank_exchange import RankExchange

_attempts: collections.Counter[str] = collections.Counter()  # by test


class World:
    """This is one rank's view of its test's ranks. It is made for each test, once the default group stands."""

    def __init__(self, rank: int, size: int, device: torch.device, backend: str, workdir: Path) -> None:
        self.rank = rank
        self.size = size
        self.device = device
        self.backend = backend
        self.workdir = workdir
        self._shared_store = dist.distributed_c10d._get_default_store()
        self._store: Any = None

    def __repr__(self) -> str:
        return f"<rank {self.rank} of {self.size}, {self.backend} on {self.device}>"

    def group(self, ranks: Iterable[int], *, new: bool = False, p2p: bool = False) -> Any:
        """Return torch's process group of these ranks. Every rank must ask, member or not, in the same order.

        The same ranks give the same group, unless `new`. `p2p` warms it up for sends and receives.
        """
        __tracebackhide__ = True
        return self._groups.group(ranks, new, p2p)

    def mesh(self, **sizes: int) -> Any:
        """Return a DeviceMesh, as in mesh(dp=-1, tp=2). Neighbours share the last name; -1 takes what is left."""
        __tracebackhide__ = True
        return self._groups.mesh(sizes)

    def assert_same(self, tensor: torch.Tensor, *, group: Any = None) -> None:
        """Fail, naming the odd one out, unless all ranks of the group hold this tensor bit for bit."""
        __tracebackhide__ = True
        from ci_lib.kit.assert_same import assert_same

        if group is None:
            assert_same(self._notes, tensor, range(self.size))
        elif dist.get_rank(group) >= 0:
            assert_same(self._notes, tensor, dist.get_process_group_ranks(group))

    @functools.cached_property
    def ports(self) -> tuple[int, ...]:
        """Return eight ports for the test's own servers, the same on every rank."""
        from ci_lib.kit.ports import spare_ports

        return spare_ports(self._store)

    @functools.cached_property
    def _notes(self) -> RankExchange:
        from ci_lib.kit.rank_exchange import RankExchange

        store = self._store
        return RankExchange(store, self.rank, self.size, lambda rank: bool(store.add(f"ended/{rank}", 0)))

    @functools.cached_property
    def _groups(self) -> Groups:
        from ci_lib.kit.groups import Groups

        return Groups(self._notes, self.device)

    def _open(self, test: str) -> None:
        """One store may serve many tests, and a plugin may run one of them twice."""
        if self._store is None:
            _attempts[test] += 1
            self._store = dist.PrefixStore(f"ci-lib/{test}/{_attempts[test]}", self._shared_store)

    def _close(self) -> None:
        # For ranks that wait for a call which this one never made. It waits for no reply.
        with contextlib.suppress(RuntimeError):  # the store has gone with rank 0
            self._store.set(f"ended/{self.rank}", "1")
        if "_groups" in vars(self):
            self._groups.destroy()
