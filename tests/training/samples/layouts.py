"""Correct ways to train one model on several ranks. Each takes a mesh, a seed, and whether to use bfloat16."""

import contextlib
import functools

import torch
import torch.distributed as dist
from model import Model, adam, average, batches, cross_entropy, train
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from ci_lib import kit

PLAN = {
    **{f"attention.{name}": ColwiseParallel() for name in ("query", "key", "value")},
    "attention.out": RowwiseParallel(),
    "up": ColwiseParallel(),
    "down": RowwiseParallel(),
}


def share(mesh, seed):
    return batches(mesh.get_local_rank(), mesh.size(), seed)


def ddp(mesh, seed, short):
    model = DistributedDataParallel(Model(seed, tied=seed % 3 == 1), process_group=mesh.get_group())
    train(
        model,
        share(mesh, seed),
        autocast=short,
        before_step=lambda: nn.utils.clip_grad_norm_(model.parameters(), 0.5),
    )


def ddp_in_one_type(mesh, seed, short):
    model = Model(seed).to(torch.bfloat16 if short else torch.float32)
    train(DistributedDataParallel(model, process_group=mesh.get_group()), share(mesh, seed))


def accumulation(mesh, seed, short):
    """Two rows at a time, through checkpointed blocks, with the gradients made inside a closure."""
    inner = Model(seed)
    inner.blocks = nn.Sequential(*map(checkpoint_wrapper, inner.blocks))
    model = DistributedDataParallel(inner, process_group=mesh.get_group())
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    for words, targets in share(mesh, seed):
        parts = list(zip(words.split(2), targets.split(2)))

        def closure(parts=parts):
            optimizer.zero_grad()
            for number, part in enumerate(parts, 1):
                with contextlib.nullcontext() if number == len(parts) else model.no_sync():
                    with torch.autocast("cpu", torch.bfloat16, enabled=short):
                        logits = model(part[0])
                    (cross_entropy(logits, part[1]) / len(parts)).backward()

        optimizer.step(closure)


def fsdp(mesh, seed, short):
    model, policy = Model(seed), MixedPrecisionPolicy(torch.bfloat16 if short else None)
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh, mp_policy=policy)
    train(model, share(mesh, seed))


def flat_fsdp(mesh, seed, short):
    options = {"device_id": torch.device("cpu"), "use_orig_params": seed % 4 < 2}
    train(
        FullyShardedDataParallel(Model(seed), mesh.get_group(), **options), share(mesh, seed), autocast=short
    )


def zero(mesh, seed, short):
    model = DistributedDataParallel(Model(seed), process_group=mesh.get_group())
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, mesh.get_group(), lr=3e-3)
    train(model, share(mesh, seed), optimizer, short)


def tensor_parallel(mesh, seed, short):
    model = Model(seed)
    for block in model.blocks:
        parallelize_module(block, mesh, PLAN)
    train(model, batches(seed=seed), autocast=short)


def master_weights(mesh, seed, short):
    """Each rank steps a float32 copy of some parameters, with a scaled loss, and sends them to the others."""
    model, group = Model(seed).to(torch.bfloat16 if short else torch.float32), mesh.get_group()
    own = list(model.parameters())[mesh.get_local_rank() :: mesh.size()]
    masters = [parameter.detach().to(torch.float32, copy=True).requires_grad_() for parameter in own]
    optimizer, scaler = adam(masters), torch.amp.GradScaler("cpu", 256.0)
    for words, targets in share(mesh, seed):
        model.zero_grad()
        scaler.scale(cross_entropy(model(words), targets)).backward()
        average(model.parameters(), group)
        for master, parameter in zip(masters, own):
            master.grad = parameter.grad.float()
        scaler.step(optimizer)
        scaler.update()
        for master, parameter in zip(masters, own):
            parameter.data.copy_(master)
        for number, parameter in enumerate(model.parameters()):
            dist.broadcast(parameter.data, dist.get_global_rank(group, number % mesh.size()), group)


def flat_buffer(mesh, seed, short):
    """All parameters lie in one vector, and each rank's optimizer has a stretch of it."""
    model, group = Model(seed), mesh.get_group()
    flat = nn.utils.parameters_to_vector(model.parameters()).detach()
    nn.utils.vector_to_parameters(flat, model.parameters())
    own = nn.Parameter(flat.chunk(mesh.size())[mesh.get_local_rank()])
    optimizer = adam([own])
    for words, targets in share(mesh, seed):
        model.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=short):
            logits = model(words)
        cross_entropy(logits, targets).backward()
        gradients = nn.utils.parameters_to_vector(parameter.grad for parameter in model.parameters())
        dist.all_reduce(gradients, group=group)
        own.grad = gradients.chunk(mesh.size())[mesh.get_local_rank()] / mesh.size()
        optimizer.step()
        for rank, stretch in enumerate(flat.chunk(mesh.size())):
            dist.broadcast(stretch, dist.get_global_rank(group, rank), group)


class Reduce(torch.autograd.Function):
    """Add up over the ranks, in the forward pass or else in the backward pass."""

    @staticmethod
    def forward(context, x, group, is_forward):
        context.group, x = None if is_forward else group, x.clone()
        if is_forward:
            dist.all_reduce(x, group=group)
        return x

    @staticmethod
    def backward(context, gradient):
        if context.group:
            dist.all_reduce(gradient := gradient.clone(), group=context.group)
        return gradient, None, None


class SplitLinear(nn.Module):
    """Tensor parallelism by hand."""

    def __init__(self, whole, dim, group, is_marked=True):
        super().__init__()
        self.dim, self.group = dim, group

        def part(tensor, dim):
            own = nn.Parameter(tensor.detach().chunk(group.size(), dim)[group.rank()].clone())
            if is_marked:
                kit.mark_parameter(own, split=dim, group=group)
            return own

        self.weight, self.bias = part(whole.weight, dim), whole.bias if dim else part(whole.bias, 0)

    def forward(self, x):
        if self.dim:
            return Reduce.apply(nn.functional.linear(x, self.weight), self.group, True) + self.bias
        return nn.functional.linear(Reduce.apply(x, self.group, False), self.weight, self.bias)


def split_by_hand(model, group, **options):
    for block in model.blocks:
        block.up, block.down = (
            SplitLinear(block.up, 0, group, **options),
            SplitLinear(block.down, 1, group, **options),
        )
    return model


def by_hand(mesh, seed, short):
    train(split_by_hand(Model(seed), mesh.get_group()), batches(seed=seed), autocast=short)


def pipeline(mesh, seed, short):
    """Every rank builds the whole model, and runs only its own stage."""
    model, group, rank, size = Model(seed), mesh.get_group(), mesh.get_local_rank(), mesh.size()
    layers = [model.embed, *model.blocks, model.head][4 * rank // size : 4 * (rank + 1) // size]
    optimizer = adam(model.parameters())
    for words, targets in batches(seed=seed):
        optimizer.zero_grad()
        x = received = torch.empty(*words.shape, 16, requires_grad=True) if rank else words
        if rank:
            dist.recv(x.data, group=group, group_src=rank - 1)
        with torch.autocast("cpu", torch.bfloat16, enabled=short):
            for layer in layers:
                x = layer(x)
        if rank == size - 1:
            cross_entropy(x * model.gain, targets).backward()
        else:
            dist.send(x.detach(), group=group, group_dst=rank + 1)
            dist.recv(gradient := torch.empty_like(x), group=group, group_src=rank + 1)
            x.backward(gradient)
        if rank:
            dist.send(received.grad, group=group, group_dst=rank - 1)
        optimizer.step()


@functools.cache
def two_dimensions(size):
    """On two ranks, each pair of the four is a mesh by itself."""
    names = ("other", "dp", "tp")
    return init_device_mesh("cpu", (4 // size, size // 2, 2), mesh_dim_names=names)["dp", "tp"]


def fsdp_over_tensor_parallel(mesh, seed, short):
    for size in (2, 4):  # all ranks make the groups, in their first call
        two_dimensions(size)
    if mesh.size() == 1:
        return train(Model(seed), batches(seed=seed), autocast=short)
    both, model = two_dimensions(mesh.size()), Model(seed)
    for block in model.blocks:
        parallelize_module(block, both["tp"], PLAN)
    return train(fully_shard(model, mesh=both["dp"]), share(both["dp"], seed), autocast=short)


LAYOUTS = [
    ddp,
    ddp_in_one_type,
    accumulation,
    fsdp,
    flat_fsdp,
    zero,
    tensor_parallel,
    master_weights,
    flat_buffer,
    by_hand,
    pipeline,
    fsdp_over_tensor_parallel,
]
