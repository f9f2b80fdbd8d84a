"""FSDP2 around tensor parallelism, on four ranks, against one process with the whole batch."""

import functools

import pytest
from support.helpers import assert_same_gradients, skip_on_old_torch
from support.parallel_models import (
    CLASSES,
    WIDTH,
    batch,
    both,
    features,
    sequence,
    train,
    two_dimensions,
)
from support.ranks import on_ranks
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close

import accessmix as am
from accessmix import losses

pytestmark = on_ranks(4)


def sharded(model, *more):
    for module in (*model.net.blocks, *more, model):
        fully_shard(module, mesh=two_dimensions()["outer"])
    return model


def terms(_):
    deep = functools.partial(am.Term, loss=losses.DeepSupervision(), inputs=["labels"])
    return {
        "l2": am.Term("blocks.*.mlp.act", losses.L2(), inputs=["mask"]),
        "head": deep("blocks.0", head=nn.Linear(WIDTH, CLASSES)),
        "apart": deep("blocks.1", head=nn.Linear(WIDTH, CLASSES)),
        "exit": deep("blocks.0", head=["norm", "head"]),
    }


@pytest.mark.parametrize("plan", [features, sequence])
def test_trains_as_one_process(plan):
    # There, a linear layer can't take a DTensor whose sequence is sharded.
    skip_on_old_torch(plan is sequence)
    reference, model = both(plan(False), terms)
    own = two_dimensions()["outer"].get_local_rank()
    sharded(model, model.terms.apart.head).begin_step([batch(own)[1]])
    found = train(model, seed=own)
    reference.begin_step([batch(seed)[1] for seed in range(2)])
    expected = [train(reference, seed) for seed in range(2)]
    assert_close(found.total.full_tensor(), expected[own].total)
    for parameter in reference.parameters():
        parameter.grad /= 2
    assert_same_gradients(model, reference, rtol=1e-4, atol=1e-5)


def test_local_shards_are_refused_and_whole_sites_are_not():
    own = two_dimensions()["outer"].get_local_rank()
    train(sharded(both(features(True), lambda _: {"l2": am.Term("blocks.0", losses.L2())})[1]), own)
    with pytest.raises(am.AccessError, match="use_local_output=False"):
        train(sharded(both(features(True), terms)[1]), own)
