"""A training step with terms, against a model that returns its intermediates.

Run it alone, with the names of some cases or of none. Each case gives label -> ratios.
"""

import copy
import sys

import torch
import torch.nn.functional as F
from timing import interleave, peak_bytes, ratios, spread
from torch import nn
from torch.testing import assert_close

import accessmix as am

TAPPED = (1, 3)


class Encoder(nn.Module):
    def __init__(self, block):
        super().__init__()
        self.blocks = nn.ModuleList(copy.deepcopy(block) for _ in range(6))
        self.classifier = nn.Linear(256, 10)

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return self.classifier(x)


class ReturnsIntermediates(nn.Module):
    def __init__(self, net, head):
        super().__init__()
        self.net, self.head = net, head

    def forward(self, x, target):
        losses = []
        for index, block in enumerate(self.net.blocks):
            x = block(x)
            if index in TAPPED:
                losses.append(token_loss(self.head(x), target))
        return self.net.classifier(x), 0.3 * sum(losses) / len(losses)


class Block(nn.Module):
    """Neither its attention weights nor its activations are the output of a module."""

    def __init__(self):
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(256) for _ in range(2))
        self.qkv, self.mix = nn.Linear(256, 768), nn.Linear(256, 256)
        self.up, self.down = nn.Linear(256, 1024), nn.Linear(1024, 256)

    def forward(self, x, with_intermediates=False):
        batch, length, _ = x.shape
        q, k, v = self.qkv(self.norms[0](x)).view(batch, length, 3, 4, 64).permute(2, 0, 3, 1, 4)
        x = x + self.mix(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        hidden = F.gelu(self.up(self.norms[1](x)))
        x = x + self.down(hidden)
        if with_intermediates:
            return x, hidden, (q @ k.transpose(-1, -2) / 8).softmax(-1)
        return x


class ReturnsFunctionResults(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, x, target):
        losses = []
        for index, block in enumerate(self.net.blocks):
            if index in TAPPED:
                x, hidden, weights = block(x, with_intermediates=True)
                losses.append(0.3 * mean_square(hidden) + 30 * mean_square(weights))
            else:
                x = block(x)
        return self.net.classifier(x), sum(losses) / len(losses)


def token_loss(logits, target):
    return F.cross_entropy(logits.flatten(0, 1), target.flatten())


def mean_square(tensor):
    return tensor.square().mean()


def steps(ours, by_hand, compiled):
    if compiled:
        by_hand.compile(fullgraph=True)
        ours.compile(fullgraph=True)
    x, y = torch.randn(8, 64, 256), torch.randint(10, (8, 64))

    def step(model):
        out, aux = model(x, aux_inputs={"y": y}) if model is ours else model(x, y)
        loss = token_loss(out, y) + (aux.total if model is ours else aux)
        return torch.autograd.grad(loss, list(model.parameters()))

    runs = {"plain": lambda: step(by_hand), "ours": lambda: step(ours)}
    assert_close(runs["ours"](), runs["plain"]())
    seconds = interleave(runs, rounds=60 if compiled else 40)
    memory = peak_bytes(runs["ours"]) / peak_bytes(runs["plain"])
    return {"time": ratios(seconds["ours"], seconds["plain"]), "memory": [memory]}


def aux_losses(compiled=False):
    net = Encoder(nn.TransformerEncoderLayer(256, 4, 1024, dropout=0, batch_first=True))
    head = nn.Linear(256, 10)
    by_hand = ReturnsIntermediates(*copy.deepcopy((net, head)))
    term = am.Term([f"blocks.{i}" for i in TAPPED], token_loss, 0.3, head=head, inputs="y")
    return steps(am.WithAuxLosses(net, {"deep": term}), by_hand, compiled)


def aux_losses_inductor():
    return aux_losses(compiled=True)


def function_terms_inductor():
    net = Encoder(Block())
    terms = {
        "small": am.Term([f"blocks.{i}@gelu" for i in TAPPED], mean_square, 0.3),
        "flat": am.Term([f"blocks.{i}@attention/weights" for i in TAPPED], mean_square, 30),
    }
    by_hand = ReturnsFunctionResults(copy.deepcopy(net))
    return steps(am.WithAuxLosses(net, terms), by_hand, compiled=True)


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(0)
    for case in sys.argv[1:] or ("aux_losses", "aux_losses_inductor", "function_terms_inductor"):
        for label, values in globals()[case]().items():
            print("{}, {}: {:.3f} ({:.3f} to {:.3f})".format(case, label, *spread(values)))
