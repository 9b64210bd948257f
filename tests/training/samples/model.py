"""A small transformer, and one stream of batches whatever the number of ranks."""

import torch
import torch.distributed as dist
from torch import nn

WORDS, WIDTH, HEADS, ROWS, STEPS = 30, 16, 4, 8, 4


class Attention(nn.Module):
    """The gradient of the key's bias is zero, but for rounding."""

    def __init__(self):
        super().__init__()
        self.query, self.key, self.value, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, x):
        parts = (layer(x).unflatten(-1, (-1, WIDTH // HEADS)) for layer in (self.query, self.key, self.value))
        query, key, value = (part.transpose(1, 2) for part in parts)
        weights = (query @ key.transpose(2, 3) / 2).softmax(-1)
        return self.out((weights @ value).transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.norm, self.attention = nn.LayerNorm(WIDTH), Attention()
        self.up, self.activation, self.down = nn.Linear(WIDTH, 32), activation(), nn.Linear(32, WIDTH)

    def forward(self, x):
        x = x + self.attention(self.norm(x))
        return x + self.down(self.activation(self.up(x)))


class Model(nn.Module):
    def __init__(self, seed=0, tied=False):
        super().__init__()
        torch.manual_seed(seed)
        self.embed = nn.Embedding(WORDS, WIDTH)
        self.blocks = nn.Sequential(*(Block(nn.ReLU if seed % 2 else nn.GELU) for _ in range(2)))
        self.head = nn.Linear(WIDTH, WORDS)
        self.gain = nn.Parameter(torch.ones(1))
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, words):
        return self.head(self.blocks(self.embed(words))) * self.gain


def batches(rank=0, size=1, seed=0, steps=STEPS):
    """This rank's rows of each global batch."""
    for step in range(steps):
        words = torch.randint(WORDS, (ROWS, 17), generator=torch.Generator().manual_seed(100 * seed + step))
        words = words.chunk(size)[rank]
        yield words[:, :-1], words[:, 1:].clone()


def cross_entropy(logits, targets):
    return nn.functional.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())


def adam(parameters):
    return torch.optim.AdamW(parameters, 3e-3, foreach=False)


def train(model, data, optimizer=None, autocast=False, before_step=None):
    optimizer = optimizer or adam(model.parameters())
    for words, targets in data:
        optimizer.zero_grad()
        with torch.autocast(words.device.type, torch.bfloat16, enabled=autocast):
            logits = model(words)
        cross_entropy(logits, targets).backward()
        if before_step:
            before_step()
        optimizer.step()


def average(parameters, group=None):
    for parameter in (parameter for parameter in parameters if parameter.grad is not None):
        dist.all_reduce(parameter.grad, group=group)
        parameter.grad /= dist.get_world_size(group)
