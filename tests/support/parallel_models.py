"""A small language model, the ways to parallelise it, and a comparison with the whole model."""

import functools

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Partial, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    PrepareModuleOutput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import accessmix as am
from support.helpers import assert_same_gradients
from support.ranks import rank_device

WIDTH, HIDDEN, CLASSES = 4, 8, 10


@functools.cache
def mesh():
    if dist.get_world_size() == 2:
        return init_device_mesh(rank_device(), (2,))
    return two_dimensions()["inner"]  # No name tells that it is the tensor-parallel one.


@functools.cache
def two_dimensions():
    return init_device_mesh(rank_device(), (2, 2), mesh_dim_names=("outer", "inner"))


class Mlp(nn.Module):
    def __init__(self, hidden):
        super().__init__()
        self.up = nn.Linear(WIDTH, hidden)
        self.down = nn.Linear(hidden, WIDTH, bias=False)
        self.act = nn.Tanh()

    def forward(self, x):
        return self.down(self.act(self.up(x)).sin())


class Block(nn.Module):
    def __init__(self, hidden):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.mlp = Mlp(hidden)

    def forward(self, x):
        return x + self.mlp(self.norm(x))


class Model(nn.Module):
    def __init__(self, hidden=HIDDEN, reentrant=None):
        super().__init__()
        self.embed = nn.Embedding(CLASSES, WIDTH)
        self.blocks = nn.ModuleList(Block(hidden) for _ in range(2))
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, CLASSES)
        self.reentrant = reentrant
        self.to(rank_device())

    def forward(self, ids):
        x = self.embed(ids)
        for block in self.blocks:
            is_plain = self.reentrant is None
            x = block(x) if is_plain else checkpoint(block, x, use_reentrant=self.reentrant)
        return self.head(self.norm(x))


def features(local):
    return {
        "blocks.*.mlp.up": ColwiseParallel(use_local_output=local),
        "blocks.*.mlp.down": RowwiseParallel(),
    }


def sequence(local):
    """torchtitan's plan. The logits stay sharded for `loss_parallel`, unless they are local."""
    rows = {"output_layouts": Shard(1), "use_local_output": local}
    logits = Replicate() if local else Shard(-1)
    return {
        "embed": RowwiseParallel(input_layouts=Replicate(), **rows),
        "blocks.*.norm": SequenceParallel(),
        "blocks.*.mlp": PrepareModuleInput(
            input_layouts=Shard(1), desired_input_layouts=Replicate()
        ),
        "blocks.*.mlp.up": ColwiseParallel(use_local_output=local),
        "blocks.*.mlp.down": RowwiseParallel(**rows),
        "norm": SequenceParallel(),
        "head": ColwiseParallel(
            input_layouts=Shard(1), output_layouts=logits, use_local_output=local
        ),
    }


def partial_sums(local):
    return {
        "blocks.*.mlp.up": ColwiseParallel(),
        "blocks.*.mlp.down": RowwiseParallel(output_layouts=Partial(), use_local_output=local),
        "blocks.*.mlp": PrepareModuleOutput(
            output_layouts=Partial(), desired_output_layouts=Replicate()
        ),
    }


def parallel(module, plan):
    return parallelize_module(module, mesh(), plan)


def gathering(dim, local=False):
    style = PrepareModuleOutput(
        output_layouts=Shard(dim), desired_output_layouts=Replicate(), use_local_output=local
    )
    return parallel(nn.Identity(), style)


def batch(seed=0):
    """Most of the padding is in the second half of the sequence, which one rank has."""
    ids, labels = torch.randint(CLASSES, (2, 3, 6), generator=torch.Generator().manual_seed(seed))
    mask = torch.arange(6) < torch.tensor([[6], [2 + seed % 2], [4]])
    ids, labels, mask = (each.to(rank_device()) for each in (ids, labels, mask))
    return ids, {"mask": mask, "labels": labels.masked_fill(~mask, -100)}


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def main_loss(logits, given):
    return F.cross_entropy(whole(logits).flatten(0, 1), given["labels"].flatten())


def both(plan, terms, net=Model, teacher_plan=None, **options):
    """The model with its terms, whole and parallel. `terms(is_parallel)` makes those anew."""
    models = []
    for is_parallel in (False, True):
        torch.manual_seed(0)
        student, teacher = net(), None if teacher_plan is None else net()
        if is_parallel:
            parallel(student, plan)
            if teacher_plan:
                parallel(teacher, teacher_plan)
        torch.manual_seed(1)
        models.append(am.WithAuxLosses(student, terms(is_parallel), teacher=teacher, **options))
    return models


def train(model, seed=0):
    ids, given = batch(seed)
    logits, aux = model(ids, aux_inputs=given)
    aux.combine(main_loss(logits, given)).backward()
    return aux


def assert_alike(reference, model, run=None):
    for seed in range(2):
        expected, aux = train(reference, seed), train(model if run is None else run, seed)
        assert_close(whole(aux.total), expected.total)
        assert_close({name: whole(part) for name, part in aux.parts.items()}, expected.parts)
        assert_close(aux.total.item(), expected.total.item(), rtol=1e-5, atol=1e-5)
        assert_same_gradients(model, reference, rtol=1e-4, atol=1e-5)
