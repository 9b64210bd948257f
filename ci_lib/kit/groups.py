"""The process groups and meshes of one test."""

from __future__ import annotations

import contextlib
import itertools
import math
import operator
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist

from ci_lib.kit.rank_exchange import RankExchange


def members_of(ranks: Iterable[int], world_size: int) -> tuple[int, ...]:
    try:
        members = sorted(map(operator.index, ranks))
    except TypeError:
        raise TypeError(f"A group takes a list of ranks, as in group([0, 1]), not {ranks!r}.") from None
    if not members or len(set(members)) < len(members) or not 0 <= members[0] <= members[-1] < world_size:
        raise ValueError(
            f"A group takes one or more different ranks from 0 to {world_size - 1}, not {members}."
        )
    return tuple(members)


def shape_of(sizes: Mapping[str, int], world_size: int) -> dict[str, int]:
    given = [size for size in sizes.values() if size != -1]
    if sizes and len(given) >= len(sizes) - 1 and all(type(size) is int and size > 0 for size in given):
        shape = {name: world_size // math.prod(given) if size == -1 else size for name, size in sizes.items()}
        if math.prod(shape.values()) == world_size:
            return shape
    raise ValueError(
        f"mesh({_keywords(sizes)}) does not fit {world_size} ranks. "
        f"Name sizes whose product is {world_size}; one may be -1, for what is left."
    )


class Groups:
    def __init__(self, notes: RankExchange, device: torch.device) -> None:
        self._notes, self._device = notes, device
        self._shared: dict[tuple[int, ...], Any] = {}
        self._meshes: dict[str, Any] = {}
        self._made: list[Any] = []
        self._warm: list[Any] = []

    def group(self, ranks: Iterable[int], new: bool, p2p: bool) -> Any:
        __tracebackhide__ = True
        members = members_of(ranks, self._notes.size)
        is_member = self._notes.rank in members
        call = f"group({list(members)}{', new=True' if new else ''}{', p2p=True' if p2p else ''})"
        if new or members not in self._shared:
            self._notes.exchange(call)
            group = dist.new_group(list(members))
            self._made.append(group)
            # A rank that went on, and ended, would cut off one that is still connecting.
            self._notes.exchange(call)
            if not new:
                self._shared[members] = group
        else:
            group = self._shared[members]
            if is_member:  # another member may be asking for some other group
                self._notes.exchange(call, among=members)
        if p2p and is_member and group not in self._warm:
            self._warm_up(group, members)
        return group

    def mesh(self, sizes: Mapping[str, int]) -> Any:
        __tracebackhide__ = True
        shape = shape_of(sizes, self._notes.size)
        call = f"mesh({_keywords(shape)})"
        self._notes.exchange(call)
        if call not in self._meshes:
            before = _living()
            grid = torch.arange(self._notes.size, device="cpu").reshape(*shape.values())
            self._meshes[call] = _mesh_class()(self._device.type, grid, mesh_dim_names=tuple(shape))
            self._made += [group for group in _living() if group not in before]
            self._notes.exchange(call)  # as for a new group
        return self._meshes[call]

    def destroy(self) -> None:
        for group in reversed(self._made):
            if group in _living():  # the test may have seen to it, and an outsider has only a placeholder
                dist.destroy_process_group(group)
        if self._meshes:
            _forget_meshes()
        # Gloo keeps its threads and sockets for as long as anything refers to the group.
        self._shared, self._meshes, self._made, self._warm = {}, {}, [], []

    def _warm_up(self, group: Any, members: tuple[int, ...]) -> None:
        """HCCL and NCCL connect on first use, and block until the other side does too.

        Batched transfers use the group's connection and single ones a pair's, so both are made here.
        """
        token = torch.zeros(1, device="cpu").to(self._device)
        dist.all_reduce(token, group=group)
        for sender, receiver in itertools.permutations(members, 2):
            if self._notes.rank == sender:
                dist.send(token, receiver, group=group)
            elif self._notes.rank == receiver:
                dist.recv(token, sender, group=group)
        token.cpu()  # waits for the device
        self._warm.append(group)


def _keywords(sizes: Mapping[str, int]) -> str:
    return ", ".join(f"{name}={size!r}" for name, size in sizes.items())


def _living() -> list[Any]:
    return list(dist.distributed_c10d._world.pg_map)


def _mesh_class() -> Any:
    try:
        from torch.distributed.device_mesh import DeviceMesh
    except ImportError:  # torch 2.1
        from torch.distributed._tensor import DeviceMesh
    return DeviceMesh


def _forget_meshes() -> None:
    """DTensor's cache would hand a later test on these ranks an equal mesh, whose groups are gone."""
    if api := sys.modules.get("torch.distributed.tensor._api"):
        with contextlib.suppress(AttributeError):  # both are private, and only newer releases have the second
            api.DTensor._op_dispatcher.sharding_propagator.propagate_op_sharding.cache_clear()
            torch._C._clear_DTensor_sharding_propagator_cache()
