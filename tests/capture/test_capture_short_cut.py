"""A capture that only copies has a short way for outputs. It must do what the general way does."""

import contextlib
import threading

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import accessmix as am
from accessmix.capture.values import KeepCopy
from accessmix.core.state import here
from accessmix.core.taps import Observer


class Model(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.shared, self.last = nn.Linear(2, 2), nn.Linear(2, 2), nn.Tanh()
        self.reentrant = reentrant

    def forward(self, x):
        x = self.shared(self.first(x).relu_())
        if self.reentrant is None:
            return self.last(self.shared(x))
        return self.last(checkpoint(self.shared, x, use_reentrant=self.reentrant))


def plain_values(attributes):
    return {k: v for k, v in attributes.items() if isinstance(v, (int, str, tuple, frozenset))}


def all_that_is_left(reentrant, mode, options):
    """Whole objects are compared, so that an attribute which one way gains is noticed too."""
    model, log = Model(reentrant), here.state.log
    start, before = log.position, plain_values(vars(log))
    with am.capture(model, "*", "last:input", **options) as run, mode():
        out = model(torch.ones(1, 2, requires_grad=True))
    if out.requires_grad:
        (out.sum() + run.calls("shared")[1].sum()).backward()
    changed = [name for name, value in plain_values(vars(log)).items() if value != before.get(name)]
    left = [log.position - start, changed]
    for site, records in run._records.items():
        for record in records:
            rest = dict(vars(record))
            route, tensor = rest.pop("route"), rest.pop("tensor")
            rest["position"] -= start
            # One way may set what the other leaves to the class.
            rest = {k: v for k, v in rest.items() if v != getattr(type(record), k, ...)}
            kept = (tensor.tolist(), tensor.requires_grad, type(tensor.grad_fn).__name__)
            left.append((site, type(record), rest, plain_values(vars(route)), kept))
    return [*left, [p.grad is None or p.grad.tolist() for p in model.parameters()]]


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("options", [{}, {"detach": True}])
def test_both_ways_leave_the_same(reentrant, mode, options, monkeypatch):
    short = all_that_is_left(reentrant, mode, options)
    monkeypatch.setattr(KeepCopy, "take_output", Observer.take_output)
    assert short == all_that_is_left(reentrant, mode, options)


def test_an_ordinary_pass_goes_the_short_way(monkeypatch):
    """Otherwise the test above would compare the general way with itself."""
    monkeypatch.delattr("accessmix.core.keep.keep")
    layer = nn.Tanh()
    with am.capture(layer, "") as run:
        layer(torch.zeros(()))
    assert run[""] == 0


def test_the_short_way_is_only_for_the_thread_that_opened_the_scope():
    layer = nn.Identity()
    with am.capture(layer, "") as run:
        other = threading.Thread(target=layer, args=(torch.zeros(()),))
        other.start()
        other.join()
        layer(torch.ones(()))
    assert run.calls("") == [1]
