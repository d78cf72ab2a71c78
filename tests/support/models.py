"""A small model with everything awkward in it: uneven, empty, 0-dim, tied and frozen tensors, and BatchNorm."""

import torch
from torch import nn

from tests.support.device import device

VOCABULARY, WIDTH, HIDDEN = 23, 10, 13


class Block(nn.Module):
    def __init__(self, hidden=HIDDEN):
        super().__init__()
        self.fc = nn.Linear(WIDTH, hidden)
        self.proj = nn.Linear(hidden, WIDTH, bias=False)

    def forward(self, x):
        return x + self.proj(self.fc(x).tanh())


class Net(nn.Module):
    """Maps token ids `[batch]` to logits. A pipeline stage is a `Net` that has had the other stages' layers removed."""

    def __init__(self, seed=0, layers=4, tied=True, hidden=HIDDEN, batch_norm=True):
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            self.embed = nn.Embedding(VOCABULARY, WIDTH)
            self.layers = nn.ModuleDict({str(index): Block(hidden) for index in range(layers)})
            self.norm = nn.BatchNorm1d(WIDTH) if batch_norm else nn.LayerNorm(WIDTH)
            self.gate = nn.Linear(WIDTH, 1, bias=False)  # fewer rows than ranks
            self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
            self.register_buffer("scale", torch.rand(()) + 0.5)
        self.register_buffer("nothing", torch.empty(0, WIDTH))
        self.layers["0"].fc.bias.requires_grad_(False)
        if tied:
            self.head.weight = self.embed.weight
        if self.scale.is_cpu:
            self.to(device())

    def forward(self, x):
        if self.embed is not None:
            x = self.embed(x)
        for layer in self.layers.values():
            x = layer(x)
        if self.head is not None:
            x = self.norm(x)
            x = self.head(x * self.gate(x).sigmoid()) * self.scale
        return x

    def as_stage(self, index, count):
        per_stage = len(self.layers) // count
        for name in list(self.layers):
            if int(name) // per_stage != index:
                del self.layers[name]
        if index != 0:
            self.embed = None
        if index != count - 1:
            self.norm = self.gate = self.head = self.scale = self.nothing = None
        return self


def batch(step, size=8):
    generator = torch.Generator().manual_seed(1000 + step)
    return torch.randint(VOCABULARY, (2, size), generator=generator).to(device()).unbind()


def loss_of(logits, targets):
    return nn.functional.cross_entropy(logits, targets)


def train(model, optimizer, steps):
    """Every rank sees the same batches. Returns the losses."""
    losses = []
    for step in steps:
        tokens, targets = batch(step)
        optimizer.zero_grad()
        loss = loss_of(model(tokens), targets)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses
