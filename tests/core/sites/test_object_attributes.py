"""A key that is written out follows the attributes of a plain object."""

import pytest
import torch
from support.helpers import Calls, skip_on_old_python, skip_on_old_torch
from support.small_models import IDS, gpt2
from torch import nn
from torch.testing import assert_close

import accessmix as am


class Bag:
    def __init__(self, features):
        self.features, self.parts = features, [features + 1]

    @property
    def doubled(self):
        return 2 * self.features


class Slots:
    __slots__ = ("features",)

    def __init__(self, features):
        self.features = features


def chain(make=Bag):
    return nn.Sequential(Calls(lambda x: make(x.sin())), Calls(lambda bag: bag.features.square()))


def test_only_a_key_that_is_written_out_looks_inside():
    model, x = chain(), torch.randn(3)
    with am.capture(model, "0:output.{features,parts.*,doubled}") as run:
        model(x)
    assert list(run) == ["0:output.features", "0:output.parts.0", "0:output.doubled"]
    assert_close(run.stack(), torch.stack([x.sin(), x.sin() + 1, 2 * x.sin()]))
    for selector in ("0", "0:output.*", "0:output.feat*", "0:output.nothing", "1:output.data"):
        with pytest.raises(am.AccessError, match="yielded nothing"), am.capture(model, selector):
            model(x)


@pytest.mark.parametrize("site", ["0:output.features", "1:input.value.features"])
@pytest.mark.parametrize(("make", "whole_graph"), [(Bag, False), (Slots, False), (Bag, True)])
def test_edits_and_gradients(site, make, whole_graph):
    skip_on_old_torch(whole_graph)
    torch.compiler.reset()
    model, x = chain(make), torch.randn(3, requires_grad=True)
    call = torch.compile(model, backend="aot_eager", fullgraph=True) if whole_graph else model
    with am.edit(model, {site: torch.exp}), am.capture(model, site, grad=True) as run:
        out = call(x)
    out.sum().backward()
    edited = x.sin().exp()
    assert_close((out, run.grad[site], x.grad), (edited**2, 2 * edited, 2 * edited**2 * x.cos()))


@pytest.mark.parametrize("site", [":input.value.features", ":output.features"])
def test_the_callers_object_keeps_its_own_tensor(site):
    model, features = Calls(lambda bag: bag), torch.randn(3, requires_grad=True)
    bag = Bag(features)
    with am.capture(model, site, grad=True):
        assert model(bag) is bag
    assert bag.features is features
    with am.edit(model, {site: torch.neg}):
        assert_close(model(bag).features, -features)
    assert bag.features is features


def test_a_property_can_not_be_replaced():
    model = chain()
    with pytest.raises(am.AccessError, match="read-only"):
        with am.edit(model, {"0:output.doubled": torch.neg}):
            model(torch.ones(3))


def test_a_key_value_cache():
    skip_on_old_python()
    model, keys = gpt2(), "cache.layers.1.keys"
    with am.capture(model, f":output.{keys}", "transformer.h.1.attn@attention:input.key") as run:
        cache = model(IDS).cache
    assert_close(*run.values())

    before = cache.layers[1].keys
    with am.capture(model, f":input.{keys}", grad=True) as run:
        out = model(IDS[:, :1], cache=cache)
    (expected,) = torch.autograd.grad(out.logits.sum(), before)
    assert_close((run[f":input.{keys}"], run.grad[f":input.{keys}"]), (before, expected))
    assert cache.get_seq_length(1) == 5

    with pytest.raises(am.AccessError, match="its caller would miss the change"):
        with am.edit(model, {f":input.{keys}": torch.zeros_like}):
            model(IDS[:, :1], cache=cache)


@pytest.mark.parametrize("key", ["past.layers.0.keys", "cache.layers.0.key", "cache.layers.9.keys"])
def test_a_miss_offers_the_tensors_inside_objects(key):
    skip_on_old_python()
    model = gpt2()
    nearest = r"Nearest: ':output.cache.layers.\d.keys'"
    with pytest.raises(am.AccessError, match=nearest), am.capture(model, f":output.{key}"):
        model(IDS, use_cache=True)
