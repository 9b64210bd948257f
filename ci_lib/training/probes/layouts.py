"""Where the elements that a rank holds lie in the whole tensor."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import torch

from ci_lib.training.marks import Mark
from ci_lib.training.rules.records import Incomparable

Runs = tuple[tuple[int, int], ...]  # indices, as the start and the end of each stretch


class Region(NamedTuple):
    shape: tuple[int, ...]  # of the whole
    runs: tuple[Runs, ...]  # along each dimension
    flat: tuple[int, int] | None = None  # if it is only this stretch of those elements, row by row
    term: tuple[int, ...] = ()  # which one, if the whole is a sum over ranks
    terms: int = 1
    scale: float = 1.0

    @property
    def local_shape(self) -> tuple[int, ...]:
        return tuple(sum(end - start for start, end in runs) for runs in self.runs)

    @property
    def elements(self) -> int:
        return self.flat[1] - self.flat[0] if self.flat else math.prod(self.local_shape)


def whole(shape: tuple[int, ...]) -> Region:
    return Region(shape, tuple(((0, size),) for size in shape))


def is_distributed(tensor: Any) -> bool:
    return type(tensor) is not torch.Tensor and hasattr(tensor, "_local_tensor")


def local(tensor: Any) -> Any:
    """Return the elements that this rank has. It starts no collective."""
    return tensor._local_tensor if is_distributed(tensor) else tensor


def region_of(tensor: Any, mark: Mark) -> Region:
    shape = tuple(tensor.shape)
    region = whole(shape)
    if is_distributed(tensor):
        mesh = tensor.device_mesh
        if (coordinate := mesh.get_coordinate()) is None:
            return region._replace(flat=(0, 0))
        region = _placed(shape, tuple(tensor.placements), tuple(mesh.mesh.shape), tuple(coordinate))
        if region.elements != local(tensor).numel():
            raise Incomparable(
                f"ci-lib cannot place a shard {tuple(local(tensor).shape)} of {tensor.placements}"
            )
    return marked(region, mark)


@functools.lru_cache(maxsize=4096)
def marked(region: Region, mark: Mark) -> Region:
    """Return the region within the parameter that the user has split by hand."""
    if mark.dim is None or mark.parts == 1:
        return region
    dim, shape, runs = mark.dim, list(region.shape), list(region.runs)
    block = shape[dim] // mark.blocks
    own = indices(runs[dim])
    runs[dim] = _runs((own // block * mark.parts + mark.index) * block + own % block)
    shape[dim] *= mark.parts
    return region._replace(shape=tuple(shape), runs=tuple(runs))


@functools.lru_cache(maxsize=4096)
def _placed(
    shape: tuple[int, ...], placements: tuple[Any, ...], sizes: tuple[int, ...], coordinate: tuple[int, ...]
) -> Region:
    region = whole(shape)
    splits: dict[int, list[tuple[int, int, int]]] = {}  # by dimension: the parts, this rank's, and the blocks
    for placement, size, index in zip(placements, sizes, coordinate):
        if placement.is_partial():
            operation = str(placement.reduce_op).rpartition(".")[2].lower()
            if operation not in ("sum", "avg"):
                raise Incomparable(f"ci-lib cannot add up the parts of a tensor that is {placement!r}")
            scale = region.scale / size if operation == "avg" else region.scale
            region = region._replace(term=(*region.term, index), terms=region.terms * size, scale=scale)
        elif not placement.is_replicate():
            blocks = int(getattr(placement, "split_factor", 1))
            splits.setdefault(placement.dim % len(shape), []).append((size, index, blocks))
    runs = (
        _split(size, splits[dim]) if dim in splits else region.runs[dim] for dim, size in enumerate(shape)
    )
    return region._replace(runs=tuple(runs))


def _split(size: int, splits: list[tuple[int, int, int]]) -> Runs:
    own = torch.arange(size, device="cpu")
    # FSDP over tensor parallelism comes first in the mesh, and shards what the later dimensions have left.
    if len(splits) > 1 and splits[0][2] == math.prod(parts for parts, _, _ in splits[1:]):
        splits = [*splits[1:], (*splits[0][:2], 1)]
    for parts, index, blocks in splits:
        own = torch.cat([_chunk(_chunk(own, blocks, block), parts, index) for block in range(blocks)])
    return _runs(own)


def _chunk(own: Any, parts: int, index: int) -> Any:
    length = -(-len(own) // parts)
    return own[index * length : (index + 1) * length]


def _runs(own: Any) -> Runs:
    if not len(own):
        return ()
    breaks = (own[1:] != own[:-1] + 1).nonzero().flatten()
    starts, lasts = [int(own[0]), *own[breaks + 1].tolist()], [*own[breaks].tolist(), int(own[-1])]
    return tuple((start, last + 1) for start, last in zip(starts, lasts))


def indices(runs: Runs) -> Any:
    return torch.cat([torch.arange(start, end, device="cpu") for start, end in runs or ((0, 0),)])
