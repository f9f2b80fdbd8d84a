"""A model that can be cut into a pipeline's stages, and its losses."""

import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

WIDTH, CLASSES, LAYERS = 8, 5, 4


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


class Model(nn.Module):
    """A stage is a copy from which the other stages' modules are deleted, as in torchtitan."""

    checkpoints = False

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(11, WIDTH)
        self.layers = nn.ModuleDict({str(index): Block() for index in range(LAYERS)})
        self.out = nn.Linear(WIDTH, CLASSES)

    def forward(self, x):
        x = x if self.embed is None else self.embed(x)
        for layer in self.layers.values():
            x = checkpoint(layer, x, use_reentrant=False) if self.checkpoints else layer(x)
        return x if self.out is None else self.out(x)

    def by_hand(self, ids, edit=lambda up, index: up):
        """The logits, and each layer's `up` and output."""
        x, ups, outputs = self.embed(ids), [], []
        for index, layer in enumerate(self.layers.values()):
            ups.append(edit(layer.up(x), index))
            outputs.append(x := x + layer.down(ups[-1].tanh()))
        return self.out(x), ups, outputs


def token_loss(logits, target):
    return F.cross_entropy(logits.flatten(0, 1), target.flatten())


def mean_square(tensors):
    return sum(tensor.square().mean() for tensor in tensors) / len(tensors)
