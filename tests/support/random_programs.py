"""Random small models, with shared tensors, views, work in place, containers and repeated calls."""

import random

import torch
from torch import nn

import accessmix as am

SHAPE = (2, 2, 2)

OPERATIONS = {
    "sin": lambda layer, a, b: a.sin(),
    "double": lambda layer, a, b: 2 * a,
    "add": lambda layer, a, b: a + b,
    "linear": lambda layer, a, b: nn.functional.linear(a + 1, layer.weight, layer.weight[0]),
    "same": lambda layer, a, b: a,
    "transpose": lambda layer, a, b: a.transpose(0, 2),
    "view": lambda layer, a, b: a[:],
    "half": lambda layer, a, b: torch.cat([a, 3 * b])[1:3],
    "mul_": lambda layer, a, b: a.mul_(1.5),
    "add_": lambda layer, a, b: a.add_(b.cos()),
    "relu_": lambda layer, a, b: a.relu_(),
    "shift_": lambda layer, a, b: a.add_(layer.weight),
    "part_": lambda layer, a, b: (a[0].mul_(-2), a)[1],
}
# The functions that only one kind of step calls, to make its result, and that kind.
STEP_OF_FUNCTION = {"sin": "sin", "linear": "linear", "transpose": "transpose", "relu": "relu_"}
PACKINGS = {
    "one": lambda a, b: a,
    "tuple": lambda a, b: (a, b),
    "list": lambda a, b: [a, b],
    "dict": lambda a, b: {"a": a, "b": b},
}


def unpack(value):
    if isinstance(value, torch.Tensor):
        return [value]
    return list(value.values() if isinstance(value, dict) else value)


class Layer(nn.Module, am.AccessMixin):
    """Runs its steps on a growing list of tensors, and returns two of them."""

    def __init__(self, rng, depth):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(2, 2))
        count = rng.randint(1, 2) if depth else 0
        self.parts = nn.ModuleList(Layer(rng, depth - 1) for _ in range(count))
        self.by_hand = None  # A function that a reference puts in the place of registering.
        self.after = {}  # For a kind of step, a function that a reference applies to its result.
        self.steps = []
        kinds = [*OPERATIONS, "register"] + ["call"] * (8 if count else 0)
        for _ in range(rng.randint(2, 4) if depth else rng.randint(0, 2)):
            part = rng.randrange(count) if count else 0
            self.steps.append((rng.choice(kinds), part, *self.pick(rng)))
        self.result = self.pick(rng)

    @staticmethod
    def pick(rng):
        """Two recent tensors, and a way to pack them."""
        return rng.choice([1, 1, 1, 2, 3]), rng.choice([1, 2, 3]), rng.choice(list(PACKINGS))

    def forward(self, x, more):
        tensors = [*unpack(more), x]
        for kind, part, first, second, packing in self.steps:
            a, b = tensors[-min(first, len(tensors))], tensors[-min(second, len(tensors))]
            if kind == "call":
                tensors += unpack(self.parts[part](a, PACKINGS[packing](b, a)))
            elif kind != "register":
                result = OPERATIONS[kind](self, a, b)
                tensors.append(self.after[kind](result) if kind in self.after else result)
            elif self.by_hand is None:
                tensors.append(self.register_accessible_tensor("name", a))
            else:
                tensors.append(self.by_hand(a))
        if isinstance(more, dict):
            more["note"] = None  # The caller must find this in its own dict.
            del more["note"]
        first, second, packing = self.result
        a, b = tensors[-min(first, len(tensors))], tensors[-min(second, len(tensors))]
        return PACKINGS[packing](a, b)


class Program(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        rng = random.Random(seed)
        self.start = nn.Linear(2, 2)
        self.body = Layer(rng, depth=rng.choice([1, 1, 2]))
        self.reads_start = rng.random() < 0.5

    def forward(self, x):
        first, second = self.start(x), self.start(x).sin() * 2
        results = unpack(self.body(first, second)) + [first, second] * self.reads_start
        return sum(((index + 1) * t).sin().sum() for index, t in enumerate(results))


def example():
    return torch.randn(SHAPE, generator=torch.Generator().manual_seed(0))
