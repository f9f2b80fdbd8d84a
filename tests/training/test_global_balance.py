"""`LoadBalance(sync=True)` over micro-batches. `test_fronts_on_ranks.py` has it over ranks."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support.fronts import Front, all_fronts
from support.helpers import WIDTH, Net, assert_same_gradients, batch, by_hand
from torch.utils.checkpoint import checkpoint

import accessmix as am

SITES = ("blocks.0.up", "blocks.1.up")


def assignments(logits):
    return F.one_hot(logits.topk(2).indices, WIDTH).flatten(0, -2).sum(0)


@pytest.fixture(params=[None, False, True])
def reentrant(request):
    """A symbolic batch size takes three times as long to trace, so only the plain case has one."""
    with torch._dynamo.config.patch(automatic_dynamic_shapes=request.param is None):
        yield request.param


@all_fronts
def test_each_micro_batch_is_balanced_with_the_earlier_ones_of_its_step(kind, reentrant):
    net = Net(2, reentrant=reentrant)
    reference, parts = copy.deepcopy(net), [batch(0, size=2), batch(1, size=6)]
    term = am.Term(SITES, am.losses.LoadBalance(2, sync=True), recompute=True)
    front = Front(kind, net, {"balance": term})
    for _ in range(2):
        net.zero_grad()
        front.aux.begin_step([{"x": x} for x in parts])
        for x in parts:
            (front(x, x=x)[1].total / 2).backward()
            with torch.no_grad():
                front.module(batch(9))
        front.aux.after_optimizer_step()
    so_far = dict.fromkeys(SITES, 0)
    for x in parts:
        sites, loss = by_hand(reference, x)[1], 0
        for site in SITES:
            so_far[site] = so_far[site] + assignments(sites[site])
            fractions = so_far[site] / so_far[site].sum()
            loss = loss + WIDTH * (fractions * sites[site].softmax(-1)).sum() / 16 / len(SITES)
        loss.backward()
    assert_same_gradients(net, reference)


def test_a_checkpoint_around_the_wrapper_would_count_twice_and_is_refused():
    model = am.WithAuxLosses(Net(), {"b": am.Term(SITES, am.losses.LoadBalance(2, sync=True))})
    total = checkpoint(lambda x: model(x)[1].total, batch(), use_reentrant=False)
    with pytest.raises(am.AccessError, match="is being recomputed"):
        total.backward()
