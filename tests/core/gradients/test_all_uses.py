"""A site's gradient is autograd's gradient of that tensor, whichever tool asks for it."""

import copy
import weakref

import pytest
import torch
from support.helpers import Calls, assert_same_gradients
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import accessmix as am

both_ways = pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])


class Model(nn.Module):
    """`body` gets the inner module, and a tensor that is a view if the input is 3-dimensional."""

    def __init__(self, inner, body):
        super().__init__()
        self.linear, self.inner, self.body = nn.Linear(2, 2), inner, body
        nn.init.eye_(self.linear.weight)
        nn.init.zeros_(self.linear.bias)

    def forward(self, x):
        return self.body(self.inner, self.linear(x)).sum()


def backward(model, x, compiled):
    torch.compiler.reset()
    call = torch.compile(model, backend="aot_eager", fullgraph=True) if compiled else model
    call(x).backward()


def twice(inner, h):
    a, b = inner(h)
    return a + 10 * b


def used_inside(h):
    result = h * 1
    return result, 10 * result


def keeps_a_skip(inner, h):
    skip = 9 * h
    return 3 * inner(h).relu_() + skip


CASES = {
    "returned twice": (Calls(lambda h: (h * 1,) * 2), twice, "inner", 11),
    "used inside the module": (Calls(used_inside), twice, "inner", 101),
    "passed on": (nn.Identity(), lambda inner, h: inner(h) + 9 * h, "inner", 1),
    "passed on twice": (Calls(lambda h: (h, h)), lambda f, h: twice(f, h) + 9 * h, "inner", 11),
    "an input": (Calls(lambda h: 2 * h), lambda inner, h: inner(h) + 9 * h, "inner:input", 2),
    "the input of relu_": (nn.ReLU(inplace=True), lambda f, h: 9 * h + 3 * f(h), "inner:input", 3),
    "passed on, then relu_": (nn.Identity(), keeps_a_skip, "inner", 3),
    "a view, then relu_": (nn.Flatten(0), lambda f, h: 3 * f(h).relu_(), "inner", 3),
    "a part, then relu_": (Calls(lambda h: h[..., :1]), lambda f, h: 3 * f(h).relu_(), "inner", 3),
    "an input that the caller changes": (
        Calls(lambda h: 2 * h),
        lambda inner, h: h.add_(inner(h)),
        "inner:input",
        2,
    ),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("shape", [(3, 2), (1, 3, 2)], ids=["matrix", "view"])
@both_ways
def test_capture_monitor_and_edit_agree(case, shape, compiled):
    inner, body, site, expected = CASES[case]
    model, x, edited = Model(inner, body), torch.ones(shape), []
    reference = copy.deepcopy(model)
    with am.monitor(model, site) as monitor, am.capture(model, site, grad=True) as run:
        with am.edit(model, {site: edited.append}, grad=True):
            backward(model, x, compiled)
    assert run.grad[site].unique().tolist() == [expected]
    assert monitor.series(site, "mean", grad=True).tolist() == [expected]
    assert [gradient.unique().tolist() for gradient in edited] == [[expected]]
    reference(x).backward()
    assert_same_gradients(model, reference)


@both_ways
def test_two_spellings_of_one_tensor(compiled):
    model = Model(nn.Tanh(), lambda inner, h: 3 * inner(h))
    with am.capture(
        model, "inner", "inner:output.*", "inner:input", "inner:input.*", grad=True
    ) as run:
        backward(model, torch.zeros(2), compiled)
    assert {site: g.tolist() for site, g in run.grad.items()} == {site: [3, 3] for site in run}

    model = Model(Calls(lambda h: (h * 1, h * 1)), twice)
    with am.capture(model, "inner", "inner:output.*", grad=True) as run:
        backward(model, torch.zeros(2), compiled)
    expected = {"inner": 1, "inner:output.0": 1, "inner:output.1": 10}
    assert {site: g[0].item() for site, g in run.grad.items()} == expected


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize(
    "returns", [lambda h: (h * 1,) * 2, lambda h: (h, h)], ids=["own", "given"]
)
@both_ways
def test_an_edit_is_made_once_however_it_is_selected(grad, returns, compiled):
    model = Model(Calls(returns), twice)
    with am.edit(model, {("inner", "inner:output.*"): lambda t: t / 2}, grad=grad):
        backward(model, torch.ones(2), compiled)
    assert model.linear.bias.grad.tolist() == [5.5, 5.5]


def test_sites_on_one_tensor_are_met_in_the_order_of_backward():
    model = Model(nn.Sequential(nn.Tanh()), lambda inner, h: inner(h))
    for edited, other, seen in (("inner", "inner.0", 2), ("inner.0", "inner", 1)):
        with (
            am.capture(model, other, grad=True) as run,
            am.edit(model, {edited: lambda g: 2 * g}, grad=True),
        ):
            model(torch.ones(2)).backward()
        assert run.grad[other].tolist() == [seen, seen]


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoints_input_that_a_layer_registers(reentrant):
    class Registers(nn.Module, am.AccessMixin):
        def forward(self, x):
            return self.register_accessible_tensor("x", x).sin()

    model = Model(Registers(), lambda inner, h: checkpoint(inner, h, use_reentrant=reentrant))
    with am.capture(model, "inner/x", grad=True) as run:
        with am.edit(model, {"inner/x": lambda g: 3 * g}, grad=True):
            model(torch.zeros(2)).backward()
    assert run.grad["inner/x"].tolist() == model.linear.bias.grad.tolist() == [3, 3]


@pytest.mark.parametrize("when", ["in the scope", "after the scope"])
def test_the_user_changes_the_models_output_in_place(when):
    model = nn.Sequential(nn.Linear(2, 2))
    with am.capture(model, "0", grad=True) as run:
        out = model(torch.ones(1, 3, 2))
        if when == "in the scope":
            out.div_(4).sum().backward()
    if when == "after the scope":
        out.div_(4).sum().backward()
    assert run.grad["0"].unique().tolist() == [0.25]


def test_a_gradient_that_cannot_be_told_apart_is_refused_and_the_run_goes_on():
    def body(identity, h):
        alias = identity(h)
        return h.mul_(2) + alias

    model = Model(nn.Identity(), body)
    with am.capture(model, "inner", grad=True) as run, am.monitor(model) as monitor:
        model(torch.ones(2)).backward()
    assert model.linear.bias.grad.tolist() == [4, 4]
    for read in (lambda: run.grad["inner"], lambda: monitor.series("inner", grad=True)):
        with pytest.raises(am.AccessError, match="another name for it"):
            read()
    with pytest.raises(am.AccessError, match="Can't edit the gradient at 'inner'"):
        with am.edit(model, {"inner": torch.neg}, grad=True):
            model(torch.ones(2)).backward()


def test_an_alias_that_leaves_a_compiled_graph():
    torch.compiler.reset()
    block = nn.Sequential(nn.Identity())
    compiled, x = torch.compile(block, backend="aot_eager"), torch.ones(2, requires_grad=True)
    with am.capture(block, "0", grad=True) as run:
        compiled(x * 1).sum().backward()
    with pytest.raises(am.AccessError, match="output of a compiled graph"):
        run.grad["0"]
    with am.edit(block, {"0": lambda g: 5 * g}, grad=True):
        compiled(x * 1).sum().backward()
    assert x.grad.tolist() == [6, 6]


def test_attention_keeps_a_gradient_for_each_argument():
    attention, x = nn.MultiheadAttention(4, 2), torch.randn(3, 4, requires_grad=True)
    with am.capture(attention, ":input.{query,key}", grad=True) as run:
        attention(x, x, x)[0].square().sum().backward()
    query, key = (x.detach().requires_grad_() for _ in range(2))
    attention(query, key, x)[0].square().sum().backward()
    assert_close(dict(run.grad), {":input.query": query.grad, ":input.key": key.grad})


def test_a_module_that_asks_whether_two_arguments_are_one():
    class Asks(nn.Module):
        def forward(self, a, b):
            return a * 2 if a is b else a * 3

    model, x = Asks(), torch.ones(1, requires_grad=True)
    with am.capture(model, ":input", grad=True) as run:
        assert model(x, x) == 2
    with pytest.raises(am.AccessError, match="would notice an alias"):
        run.grad[":input"]


def test_views_are_not_kept_until_backward():
    """Under checkpointing, holding each layer's output would undo the saving."""
    model, outputs = nn.Sequential(*(nn.Linear(2, 2) for _ in range(100))), []
    for layer in model:
        layer.register_forward_hook(lambda _, __, out: outputs.append(weakref.ref(out)))
    with am.monitor(model):
        out = checkpoint(model, torch.ones(1, 1, 2), use_reentrant=False)
        assert sum(output() is not None for output in outputs) < 5
        out.sum().backward()


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_an_output_that_a_compiled_block_uses_too(backend):
    for _ in range(2):  # The second time, inductor's graphs come from its cache.
        check_an_output_that_a_compiled_block_uses_too(backend)


def check_an_output_that_a_compiled_block_uses_too(backend):
    def block(h):
        inner = h.sin()
        return inner, h + inner.cos() * h

    torch.compiler.reset()
    model = Model(Calls(block), twice)
    model.inner.compile(backend=backend, fullgraph=True)
    with am.capture(model, "inner:output.*", grad=True) as run:
        model(torch.ones(2)).backward()
    assert run.grad["inner:output.1"].tolist() == [10, 10]
    with pytest.raises(am.AccessError, match="compiled code that uses it too"):
        run.grad["inner:output.0"]
    model.body = lambda inner, h: 3 * inner(h)[0]
    with am.capture(model, "inner", grad=True) as run:
        model(torch.ones(2)).backward()
    assert run.grad["inner"].tolist() == [3, 3]


def test_passes_that_get_no_backward_are_freed():
    layers = [layer for _ in range(9) for layer in (nn.Linear(2, 2), nn.Identity(), nn.Identity())]
    model, outputs = nn.Sequential(*layers), []
    model[0].register_forward_hook(lambda _, __, out: outputs.append(weakref.ref(out)))
    with am.monitor(model, "**", "**:input"):
        for _ in range(20):
            model(torch.ones(1, 1, 2))
        assert [output() for output in outputs[:-1]] == [None] * 19
    assert outputs[-1]() is None
