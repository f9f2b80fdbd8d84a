"""An edit where a function gives a view must not lose what the model writes through that view."""

import pytest
import torch
from support.helpers import skip_on_old_torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import accessmix as am


class Cached(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.register_buffer("cache", torch.arange(-4.0, 4.0).view(4, 2).clone())
        self.step, self.relu = step, nn.ReLU(inplace=True)

    def forward(self, x):
        return self.step(self, x)


def copy_into(self, x):
    self.cache[:2].copy_(x)
    return self.cache * 3


def view_of_a_view(self, x):
    self.cache[1:][:2].add_(x)
    return self.cache * 3


def two_views(self, x):
    first, second = self.cache[:2], self.cache[2:]
    second.mul_(2)
    first.copy_(x)
    return self.cache * 3


def local_memory(self, x):
    memory = torch.ones(4, 2)
    memory[:2].view(-1)[1:] = x.sum()
    return memory


def by_a_child(self, x):
    self.relu(self.cache[:3])
    return self.cache * x.sum()


def across_a_graph_break(self, x):
    view = self.cache[:2]
    torch._dynamo.graph_break()
    view.add_(2)
    return self.cache * x.sum()


def example():
    return torch.tensor([[1.0, 2.0], [3.0, 5.0]], requires_grad=True)


def run_as(how, model, x):
    if how == "compiled":
        skip_on_old_torch(True)
        torch.compiler.reset()
        whole = model.step is not across_a_graph_break
        return torch.compile(model, backend="aot_eager", fullgraph=whole)(x)
    with torch.inference_mode(how == "inference"):
        return model(x)


@pytest.mark.parametrize("how", ["eager", "inference", "compiled"])
@pytest.mark.parametrize("site", ["@getitem", "@getitem:input"])
@pytest.mark.parametrize(
    "step", [copy_into, view_of_a_view, two_views, local_memory, by_a_child, across_a_graph_break]
)
def test_an_edit_that_changes_nothing_keeps_the_writes(step, site, how):
    model, plain, x = Cached(step), Cached(step), example()
    if step is two_views and site == "@getitem:input":
        if how != "compiled":  # Each edit copies the whole cache, so the second is out of date.
            with pytest.raises(am.AccessError, match="misses"), am.edit(model, {site: torch.clone}):
                run_as(how, model, x)
        return
    with am.edit(model, {site: torch.clone}):
        out = run_as(how, model, x)
    expected = plain(x)
    assert_close([out, model.cache], [expected, plain.cache])
    if how != "inference":
        assert_close(*(torch.autograd.grad(y.square().sum(), x) for y in (out, expected)))


@pytest.mark.parametrize("how", ["eager", "inference", "compiled"])
def test_the_edit_reaches_the_memory_only_with_a_write(how):
    def step(self, x):
        read = self.cache[2:] + x
        self.cache[:2].add_(x)
        return read

    model, x = Cached(step), example().detach()
    before = model.cache.clone()
    with am.edit(model, {"@getitem": torch.neg}):
        assert_close(run_as(how, model, x), x - before[2:])
    assert_close(model.cache, torch.cat([x - before[:2], before[2:]]))


@pytest.mark.parametrize("how", ["eager", "compiled"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_write_inside_a_checkpoint(reentrant, how):
    def inside(x):
        memory = x * 2
        memory[:1].add_(x[1])
        return memory.sin()

    model, x = Cached(lambda self, x: checkpoint(inside, x, use_reentrant=reentrant)), example()
    with am.edit(model, {"@getitem.0": torch.neg}):
        out = run_as(how, model, x)
    out.sum().backward()
    expected = torch.stack([x[1] - 2 * x[0], 2 * x[1]]).sin()
    assert_close([out, x.grad], [expected, *torch.autograd.grad(expected.sum(), x)])


@pytest.mark.parametrize("how", ["eager", "inference"])
def test_a_view_that_is_used_after_its_memory_has_changed_is_refused(how):
    def step(self, x):
        view = self.cache[:2]
        self.cache.add_(1)
        return view * x

    model = Cached(step)
    with pytest.raises(am.AccessError, match="misses"), am.edit(model, {"@getitem": torch.neg}):
        run_as(how, model, example())


def test_a_write_to_a_returned_view_is_refused_if_the_memory_has_another_holder():
    model = Cached(lambda self, x: self.cache[:2])
    with pytest.raises(am.AccessError, match="missed"), am.edit(model, {"@getitem": torch.neg}):
        model(example()).add_(1)
    model = Cached(lambda self, x: (x * 2)[:1])
    with am.edit(model, {"@getitem": torch.neg}):
        assert model(example()).add_(1).tolist() == [[-1, -3]]
