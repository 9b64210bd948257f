"""Finds the model behind an optimizer, and the name of each tensor that it steps.

A name is the one that the model would give with no wrapper around any of its modules.
"""

from __future__ import annotations

import gc
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ci_lib.training.marks import Mark, mark_of
from ci_lib.training.probes import layouts
from ci_lib.training.probes.layouts import Region


@dataclass
class Part:
    """A named parameter, as far as one tensor on this rank holds it."""

    names: list[str]
    tensor: Any
    modules: list[Any] = field(default_factory=list)  # that use it
    mark: Mark = field(default_factory=Mark)
    region: Region | None = None  # if the tensor does not know its own place
    cut: slice | None = None  # if only this stretch of a flat tensor is meant

    def view(self, tensor: Any) -> tuple[Any, Region]:
        """Return the part's elements in `tensor`, which is its own or its gradient, and where they belong."""
        values = layouts.local(tensor)
        values = values if self.cut is None else values.reshape(-1)[self.cut]
        return values, self.region or layouts.region_of(tensor, self.mark)


class Model:
    """A module that is no other's child."""

    def __init__(self, root: Any) -> None:
        self.root = root
        self.module_names: dict[int, str] = {}  # by id. Wrappers have none.
        self.parts: list[Part] = []
        self.paths: dict[int, str] = {}  # of all its modules
        modules = list(self._walk(root, ""))
        for flat in {id(flat): flat for module, _ in modules for flat in _flat_parameters(module)}.values():
            self.parts += self._parts_of_flat(flat)
        unflattened = {id(part.tensor) for part in self.parts}
        plain: dict[int, Part] = {}
        for module, path in modules:
            for name, tensor in module._parameters.items():
                if tensor is not None and id(tensor) not in unflattened and not _is_flat(tensor):
                    part = plain.setdefault(id(tensor), Part([], tensor, mark=mark_of(tensor)))
                    part.names.append(part.mark.name or _join(path, name))
                    part.modules.append(module)
        self.parts += plain.values()
        self.tensors = {id(part.tensor) for part in self.parts}

    def _walk(self, module: Any, path: str) -> Iterator[tuple[Any, str]]:
        if id(module) in self.paths:
            return
        self.paths[id(module)] = path
        yield module, path
        children = {name: child for name, child in module._modules.items() if child is not None}
        is_wrapper = len(children) == 1 and all(name == "module" or name[0] == "_" for name in children)
        if not is_wrapper:
            self.module_names[id(module)] = path
        for name, child in children.items():
            yield from self._walk(child, path if is_wrapper else _join(path, name))

    def _parts_of_flat(self, flat: Any) -> Iterator[Part]:
        """The first FSDP keeps many parameters in one vector, and each rank has a stretch of that."""
        for number, (info, shape, shard) in enumerate(
            zip(flat._param_infos, flat._shapes, flat._shard_param_infos)
        ):
            tied = (other for other in flat._shared_param_infos if other.prim_module is info.module)
            users = [info, *(other for other in tied if other.prim_param_name == info.param_name)]
            names = [_join(self.paths[id(user.module)], user.param_name) for user in users]
            start, count, offset = (
                (shard.intra_param_start_idx, shard.numel_in_shard, shard.offset_in_shard)
                if shard.in_shard
                else (0, 0, 0)
            )
            region = layouts.whole(tuple(shape))._replace(flat=(start, start + count))
            part = Part(names, flat, [user.module for user in users], region=region)
            if flat._params is None:
                yield replace(part, cut=slice(offset, offset + count))
            else:
                yield replace(part, tensor=flat._params[number])


def _is_flat(tensor: Any) -> bool:
    return hasattr(tensor, "_shard_param_infos")


def _flat_parameters(module: Any) -> list[Any]:
    return list(filter(_is_flat, [getattr(vars(module).get("_handle"), "flat_param", None)]))


def _join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def find_models(seen: Iterable[Any]) -> list[Model]:
    """Return every model of this process, the largest first.

    A module does not know its parent, and a test may call only the children. The collector knows all modules
    but those of a warm parent, which are among `seen` if they have run.
    """
    alive = (found for found in gc.get_objects() if issubclass(type(found), torch.nn.Module))
    modules = {id(module): module for module in (*seen, *alive) if "_modules" in vars(module)}
    children = {id(child) for module in modules.values() for child in module._modules.values()}
    models = [Model(module) for key, module in modules.items() if key not in children]
    return sorted((model for model in models if model.parts), key=lambda model: -len(model.parts))


@dataclass
class Naming:
    """What one optimizer steps."""

    tensors: list[Any]
    parts: list[list[Part]]  # for each of the tensors
    models: list[Model]
    known: list[Part]  # all of those models' parameters


def name_tensors(tensors: Sequence[Any], models: Sequence[Model]) -> Naming:
    """An optimizer may step a parameter itself, memory that it shares with one, or a master copy of one."""
    ids = set(map(id, tensors))
    candidates = [(model, part) for model in models for part in model.parts]
    own: dict[int, list[tuple[Model, Part]]] = {}
    for model, part in candidates:
        if id(part.tensor) in ids and own.get(id(part.tensor), [(model,)])[0][0] is model:
            own.setdefault(id(part.tensor), []).append((model, part))
    others = [pair for pair in candidates if id(pair[1].tensor) not in ids and pair[1].cut is None]
    copies = [pair for pair in others if pair[1].tensor.requires_grad]
    for tensor in (tensor for tensor in tensors if id(tensor) not in own):
        own[id(tensor)] = _sharing_memory(tensor, others) or _take_original(tensor, copies)
    used = list({id(model): model for tensor in tensors for model, _ in own[id(tensor)]}.values())
    suffixes = _suffixes(used)

    def named(model: Model, part: Part) -> Part:
        return replace(part, names=[name + suffixes[id(model)] for name in dict.fromkeys(part.names)])

    parts = [[named(*pair) for pair in own[id(tensor)]] for tensor in tensors]
    for number, (tensor, found) in enumerate(zip(tensors, parts), 1):
        if not found:
            found.append(Part([mark_of(tensor).name or f"tensor {number}"], tensor, mark=mark_of(tensor)))
    return Naming(list(tensors), parts, used, [named(model, part) for model in used for part in model.parts])


def _suffixes(models: Sequence[Model]) -> dict[int, str]:
    """One optimizer may serve several models that use the same names."""
    suffixes = {}
    taken: set[str] = set()
    for number, model in enumerate(models, 1):
        names = {name for part in model.parts for name in part.names}
        suffixes[id(model)] = f" (model {number})" if names & taken else ""
        taken |= names
    return suffixes


def _address(tensor: Any) -> tuple[int, int] | None:
    """Return where its elements start and end, counted in elements, if they lie in a row."""
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.layout is not torch.strided:
        return None
    if not tensor.is_contiguous() or tensor.is_meta:
        return None
    start = tensor.data_ptr() // tensor.element_size()
    return start, start + tensor.numel()


def _sharing_memory(tensor: Any, others: Sequence[tuple[Model, Part]]) -> list[tuple[Model, Part]]:
    found: dict[int, tuple[Model, Part]] = {}
    ours = _address(tensor)
    for model, part in others if ours else ():
        is_alike = (part.tensor.dtype, part.tensor.device) == (tensor.dtype, tensor.device)
        theirs = _address(part.tensor) if is_alike else None
        if ours and theirs and (start := max(ours[0], theirs[0])) < (end := min(ours[1], theirs[1])):
            region = part.view(part.tensor)[1]
            first = start - theirs[0] + (region.flat or (0,))[0]
            region = region._replace(flat=(first, first + end - start))
            shared = replace(part, tensor=tensor, region=region, cut=slice(start - ours[0], end - ours[0]))
            found.setdefault(id(part.tensor), (model, shared))
    return list(found.values())


def _take_original(tensor: Any, copies: list[tuple[Model, Part]]) -> list[tuple[Model, Part]]:
    """Parameters that start out equal, such as two norms' weights, are told apart by their gradients."""
    equal = [at for at, (_, part) in enumerate(copies) if _is_copy(tensor, part.tensor)]
    if not equal:
        return []
    closest = (
        max(equal, key=lambda at: _cosine(tensor.grad, copies[at][1].tensor.grad)) if equal[1:] else equal[0]
    )
    model, part = copies.pop(closest)
    return [(model, replace(part, tensor=tensor, region=part.view(part.tensor)[1]))]


def _is_copy(master: Any, original: Any) -> bool:
    if isinstance(original, torch.nn.UninitializedParameter):
        return False
    master, original = layouts.local(master), layouts.local(original)
    if master.shape != original.shape or original.is_meta or original.layout is not torch.strided:
        return False
    return bool(torch.equal(master.to(original.device, original.dtype), original))


def _cosine(one: Any, other: Any) -> float:
    """A master's gradient may have been unscaled or clipped."""
    if one is None or other is None:
        return 0.0
    one, other = (layouts.local(gradient).cpu().double().flatten() for gradient in (one, other))
    return float((one @ other / one.norm() / other.norm()).nan_to_num(0.0))
