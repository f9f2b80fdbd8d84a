"""Attached heads that no optimiser has."""

import copy
import gc
import warnings

import pytest
import torch
from peft import LoraConfig, get_peft_model
from support.helpers import WIDTH, Net, batch
from support.ranks import on_ranks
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


def test_an_optimiser_from_before_attach_is_refused():
    net = Net()
    optimizer = SGD(net.parameters(), lr=0.01)
    with pytest.raises(am.AccessError, match=r"'l2.head.weight'.* are in no optimiser"):
        train(net, attach(net), [optimizer])


def test_an_optimiser_of_the_model_inside_the_wrapper_is_refused():
    net = Net()
    term = am.Term("blocks.1", am.losses.L2(), head=nn.Linear(WIDTH, 2))
    model, optimizer = am.WithAuxLosses(net, {"l2": term}), SGD(net.parameters(), lr=0.01)
    model(batch())[1].total.backward()
    optimizer.step()
    model(batch())[1].total.backward()
    with pytest.raises(am.AccessError, match="are in no optimiser"):
        optimizer.step()


def test_heads_that_peft_has_frozen_are_refused():
    net = Net()
    aux = attach(net)
    get_peft_model(net, LoraConfig(target_modules=["up"]))
    with pytest.raises(am.AccessError, match="Attach after get_peft_model"):
        aux.collect()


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
    aux.remove()
    assert optimizers._global_optimizer_post_hooks == hooks


@on_ranks(1, fresh=True)  # A model that another test has left alive would keep the one hook.
def test_the_hook_goes_with_the_model():
    gc.collect()
    hooks, net = dict(optimizers._global_optimizer_post_hooks), Net()
    aux = attach(net)
    train(net, aux, [], steps=1)
    assert optimizers._global_optimizer_post_hooks != hooks
    del aux, net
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
