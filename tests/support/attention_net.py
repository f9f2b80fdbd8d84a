"""A small model with sites between its modules, and a reference for it written by hand."""

import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import accessmix as am
from support.helpers import WIDTH, Net

# A numbered result, an argument, and a tensor inside fused attention.
FUNCTION_SITES = ("blocks.0@add.1", "blocks.1@attention:input.query", "blocks.1@attention/weights")


class AttentionBlock(nn.Module, am.AccessMixin):
    def __init__(self, reentrant):
        super().__init__()
        self.query, self.down = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.reentrant = reentrant

    def attend(self, x):
        return x + F.scaled_dot_product_attention(self.query(x), x, x)

    def forward(self, x):
        x = self.register_accessible_tensor("hidden", x + 0.5)
        if self.reentrant is None:
            x = self.attend(x)
        else:
            x = checkpoint(self.attend, x, use_reentrant=self.reentrant)
        return x + self.down(x).tanh()


def attention_net(depth, around, inside):
    """`around` and `inside` are `use_reentrant` for checkpoints there, or None for none."""
    net = Net(0, reentrant=around)
    net.blocks.extend(AttentionBlock(inside) for _ in range(depth))
    return net


def attention_by_hand(net, x, edits=None):
    sites = {}

    def at(site, tensor):
        sites[site] = (edits[site](tensor) if edits and site in edits else tensor).clone()
        sites[site].retain_grad()
        return sites[site]

    x = net.embed(x)
    for index, block in enumerate(net.blocks):
        path = f"blocks.{index}"
        x = at(f"{path}/hidden", x + 0.5)
        query = at(f"{path}@attention:input.query", block.query(x))
        weights = at(f"{path}@attention/weights", (query @ x.mT / WIDTH**0.5).softmax(-1))
        x = at(f"{path}@add.1", x + weights @ x)
        x = x + block.down(x).tanh()
    return net.head(x), sites
