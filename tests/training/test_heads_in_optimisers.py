"""Attached heads that no optimiser has."""

import copy
import gc
import warnings

import pytest
import torch
from helpers import WIDTH, Net, batch
from torch import nn
from torch.optim import SGD
from torch.optim import optimizer as optimizers

import accessmix as am


def attach(net, head=None):
    head = head or nn.Linear(WIDTH, 2)
    return am.attach(net, {"l2": am.Term("blocks.1", am.losses.L2(), head=head)})


def train(net, aux, steppers, steps=2):
    for _ in range(steps):
        with aux.collect() as losses:
            out = net(batch())
        losses.combine(out.square().mean()).backward()
        for each in steppers:
            each.step()
        net.zero_grad()


def test_an_optimiser_from_before_attach_gives_one_warning():
    net = Net()
    optimizer = SGD(net.parameters(), lr=0.01)
    with pytest.warns(UserWarning, match=r"no optimiser has the heads' 'l2.head.weight'") as caught:
        train(net, attach(net), [optimizer], steps=4)
    assert len(caught) == 1


@pytest.mark.parametrize("case", ["together", "their own", "frozen", "by hand"])
def test_no_warning_and_no_hook_is_left(case):
    gc.collect()
    hooks = dict(optimizers._global_optimizer_post_hooks)
    net, head = Net(), nn.Linear(WIDTH, 2).requires_grad_(case != "frozen")
    early, aux = SGD(net.parameters(), lr=0.01), attach(net, head)
    steppers = {
        "together": [SGD(net.parameters(), lr=0.01)],
        "their own": [early, SGD(head.parameters(), lr=0.01)],
        "frozen": [early],
        "by hand": [],
    }[case]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        train(net, aux, steppers)
    if case == "by hand":
        aux.remove()
    assert optimizers._global_optimizer_post_hooks == hooks


def test_the_hook_goes_with_the_terms():
    gc.collect()
    hooks, net = dict(optimizers._global_optimizer_post_hooks), Net()
    aux = attach(net)
    train(net, aux, [], steps=1)
    assert optimizers._global_optimizer_post_hooks != hooks
    del aux
    gc.collect()
    assert optimizers._global_optimizer_post_hooks == hooks


def test_an_average_in_half_precision_starts_from_weights_that_were_loaded_late():
    net, loaded = Net().bfloat16(), Net().bfloat16()
    term = am.Term("blocks.0", am.losses.Hint(), inputs=[{"teacher": "blocks.1"}])
    aux = am.attach(net, {"hint": term}, am.Teacher(ema=0.9))
    aux.state_dict()
    net.load_state_dict(copy.deepcopy(loaded.state_dict()))
    with aux.collect():
        net(batch().bfloat16())
    aux.after_optimizer_step()
    torch.testing.assert_close(aux.teacher.state_dict(), loaded.state_dict())
