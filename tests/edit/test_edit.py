import copy
import warnings

import pytest
import torch
from support.helpers import (
    WIDTH,
    Net,
    assert_same_gradients,
    batch,
    by_hand,
    leaves_no_trace,
    scale_gradient,
)
from torch import nn
from torch.testing import assert_close

import accessmix as am


@pytest.mark.parametrize("site", ["blocks.1", "blocks.1/hidden", "blocks.1.up:input"])
def test_an_edit_is_differentiable(site):
    model = Net()
    reference = copy.deepcopy(model)
    v, w = (torch.ones(WIDTH, requires_grad=True) for _ in range(2))
    with leaves_no_trace(model), am.edit(model, {site: lambda h: h.cos() * v}):
        out = model(batch())
    expected = by_hand(reference, batch(), {site: lambda h: h.cos() * w})[0]
    out.sum().backward()
    expected.sum().backward()
    assert_close((out, v.grad), (expected, w.grad))
    assert_same_gradients(model, reference)


def test_edits_apply_in_opening_order_and_before_any_capture():
    model, x = nn.Sequential(nn.Identity()), torch.ones(1, requires_grad=True)
    for grad in (False, True):
        with am.capture(model, "0", grad=True) as run:
            with am.edit(model, {"0": lambda t: t + 1}, grad=grad):
                with am.edit(model, {"0": lambda t: t * 10}, grad=grad):
                    out = model(x)
        out.backward()
        assert (run["0"], run.grad["0"]) == ((1, 20) if grad else (20, 1))


def test_a_gradient_edit_outlives_its_scope():
    model = Net()
    reference = copy.deepcopy(model)
    with am.edit(model, {"blocks.1.up": lambda g: -g}, grad=True):
        edited = model(batch(0))
    (edited + model(batch(1))).sum().backward()
    edited = by_hand(reference, batch(0), {"blocks.1.up": scale_gradient(-1)})[0]
    (edited + by_hand(reference, batch(1))[0]).sum().backward()
    assert_same_gradients(model, reference)


def test_neither_side_changes_the_others_tensor():
    model = Net()
    patch = -torch.ones(4, 2, WIDTH)

    def zero_in_place(h):
        h[:, 0] = 0

    for change in (patch, lambda h: patch):
        with am.edit(model, {"blocks.0.up": change}):  # An in-place ReLU follows.
            model(batch())
        assert (patch == -1).all()
    with am.edit(model, {"blocks.0.up:input": zero_in_place, "head": lambda h: None}):
        out = model(batch())  # The residual branch has the same input.
    mask = torch.tensor([0.0, 1.0])[:, None]
    assert_close(out, by_hand(model, batch(), {"blocks.0.up:input": lambda h: h * mask})[0])


@pytest.mark.parametrize(
    ("calls", "edited"),
    [
        (2, [2]),
        ([0, 3], [0, 3]),
        (range(1, 3), [1, 2]),
        (slice(3, None), [3, 4]),
        (slice(2), [0, 1]),
    ],
)
@pytest.mark.parametrize("site", ["blocks.0", "blocks.0/hidden"])
def test_only_certain_calls(calls, edited, site):
    model = Net(1)
    plain = model(batch())
    with am.edit(model, {site: torch.zeros_like}, calls=calls):
        outputs = [model(batch()) for _ in range(5)]
    assert [n for n, out in enumerate(outputs) if not torch.equal(out, plain)] == edited


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (torch.zeros(3), {}, r"'head' gave the shape \[3\] where the model has \[4, 2, 3\]"),
        (torch.Tensor.double, {}, "'head' gave dtype torch.float64"),
        (lambda h: h.to("meta"), {}, "'head' gave .* device meta"),
        (lambda h: (h,), {}, "'head' returned a tuple"),
        (lambda g: g[0], {"grad": True}, "'head' gave the shape"),
        (0.0, {}, "Give a tensor, a function"),
        (torch.neg, {"calls": 1}, "too few times"),
        (torch.neg, {"calls": -1}, "0 or more"),
    ],
)
def test_a_bad_edit_is_refused(change, options, message):
    model = Net()
    with leaves_no_trace(model), pytest.raises(am.AccessError, match=message):
        with am.edit(model, {"head": change}, **options):
            model(batch()).sum().backward()


class Layer(nn.Module, am.AccessMixin):
    def helper(self, x):
        return self.register_accessible_tensor("x", x)


class AsAStatement(Layer):
    def forward(self, x):
        self.register_accessible_tensor("x", x)
        return x


class Unread(Layer):
    def forward(self, x):
        _ = self.register_accessible_tensor("x", x)
        return x


class ThroughAHelper(Layer):
    def forward(self, x):
        if self.is_access_enabled():
            self.helper(x)
        return x


class Keeps(Layer):
    def forward(self, x):
        return self.helper(x)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("layer", [AsAStatement, Unread, ThroughAHelper, Keeps])
def test_a_discarded_return_value_is_detected(layer, grad, compiled):
    torch.compiler.reset()
    model, x = layer(), torch.ones(1, requires_grad=True)
    call = torch.compile(model, backend="aot_eager", fullgraph=True) if compiled else model
    with am.edit(model, {"/x": torch.neg}, grad=grad, strict=False):
        if layer is Keeps:
            call(x).backward()
            assert x.grad == -1
        elif grad:  # The hook is on the layer's own tensor, which it goes on with.
            torch.compile(lambda x: model(x * 1) * 1, backend="aot_eager", disable=not compiled)(
                x
            ).backward()
            assert x.grad == -1
        else:
            with pytest.raises(am.AccessError, match="'/x' throws the returned tensor away"):
                call(x * 1)


class Bypasses(nn.Module):
    def __init__(self, use):
        super().__init__()
        self.first, self.second, self.use = nn.Linear(2, 2), nn.Linear(2, 2), use

    def forward(self, x):
        return self.use(self.second, self.first(x))


def test_a_layer_that_an_edit_misses_is_refused():
    model = Bypasses(lambda layer, h: h @ layer.weight)
    edit = am.edit(model, {"**.<Linear>": torch.neg})
    with pytest.raises(am.AccessError, match="never reached 'second'"), edit:
        model(torch.ones(2))


@pytest.mark.filterwarnings("error")
def test_a_forward_that_calls_itself_or_has_hooks_is_no_bypass():
    class Halves(nn.Module):
        def forward(self, x):
            return x if len(x) == 1 else torch.cat([self.forward(x[:1]), self.forward(x[1:])])

    model = nn.Sequential(Halves())
    model[0].register_forward_hook(lambda *_: None)
    with am.edit(model, {"**": torch.neg}):
        assert model(torch.ones(2)).tolist() == [1, 1]


@pytest.mark.parametrize("compiled", [False, True])
def test_a_discarding_helper_from_another_file(compiled):
    names = {"Layer": Layer}
    source = "class Child(Layer):\n def forward(self, x):\n  self.helper(x)\n  return x"
    exec(compile(source, "another_file.py", "exec"), names)
    model = names["Child"]()
    call = torch.compile(model, backend="aot_eager", fullgraph=True) if compiled else model
    with pytest.raises(am.AccessError, match="throws the returned tensor away"):
        with am.edit(model, {"/x": torch.neg}):
            call(torch.ones(1))


class WorksInPlace(nn.Module):
    def __init__(self):
        super().__init__()
        self.relu, self.identity = nn.ReLU(inplace=True), nn.Identity()

    def forward(self, x):
        x = x * 1
        self.relu(x)
        y = self.identity(x)
        y.mul_(2)
        return x + y


@pytest.mark.parametrize(
    ("site", "message"), [("relu", "throws the returned tensor away"), ("identity", "old name")]
)
def test_an_edit_that_misses_another_name_of_the_tensor_is_refused(site, message):
    model = WorksInPlace()
    with pytest.raises(am.AccessError, match=message), am.edit(model, {site: lambda h: h}):
        model(torch.ones(1))


def test_an_edit_of_one_of_two_names_that_the_module_changes_is_refused():
    class Twice(nn.Module):
        def forward(self, a, b):
            return a.mul_(2) + b

    model, x = Twice(), torch.ones(1)
    for site in (":input.a", ":input.b"):
        with pytest.raises(am.AccessError, match="twice and changes it"):
            with am.edit(model, {site: lambda h: h}):
                model(x, x)


def test_an_edit_before_a_layer_that_works_in_place():
    model = nn.Sequential(nn.Identity(), nn.ReLU(inplace=True))
    with am.edit(model, {"0": torch.neg}):
        assert model(torch.tensor([1.0, -2.0])).tolist() == [0, 2]


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("inside", [False, True], ids=["backward after", "backward inside"])
def test_an_edit_that_reads_a_capture_in_a_checkpoint(reentrant, inside):
    model, site = Net(2, reentrant=reentrant), "blocks.1.up"
    reference = copy.deepcopy(model)
    with am.capture(model, f"{site}:input") as run:
        with am.edit(model, {site: lambda h: h * run.calls(f"{site}:input")[-1]}):
            loss = sum(model(batch(seed)).square().sum() for seed in range(2))
            if inside:
                loss.backward()
    if not inside:
        loss.backward()
    reference.reentrant = None
    reference.blocks[1].up.register_forward_hook(lambda _, args, out: out * args[0])
    sum(reference(batch(seed)).square().sum() for seed in range(2)).backward()
    assert_same_gradients(model, reference)


@pytest.mark.parametrize("calls", ["12", b"12", {1: 2}, [], range(0), range(-1, 2), 1.5])
def test_calls_that_name_no_calls(calls):
    with pytest.raises(am.AccessError, match="calls"):
        am.edit(Net(), {"head": torch.neg}, calls=calls)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_very_long_choice_of_calls(compiled):
    torch.compiler.reset()
    model, x = nn.Sequential(nn.Identity()), torch.ones(1)
    call = torch.compile(lambda x: model(x), backend="eager", fullgraph=True) if compiled else model
    with am.edit(model, {"0": torch.neg}, calls=range(1, 10**9, 4500)):
        edited = [number for number in range(9100) if call(x) == -1]
    assert edited == [1, 4501, 9001]


def test_a_capture_of_an_outer_reentrant_checkpoint_is_refused_in_an_inner_one():
    model = Net(1, reentrant=True)
    with (
        am.capture(model, "embed") as run,
        am.edit(model, {"blocks.0.up": lambda h: h * run["embed"]}),
    ):
        out = torch.utils.checkpoint.checkpoint(model, batch().requires_grad_(), use_reentrant=True)
    with pytest.raises(am.AccessError, match="captured in another one around it"):
        out.sum().backward()


@pytest.mark.parametrize("compiled", [False, True])
def test_a_gradient_edit_at_integers_is_an_error_unless_a_wildcard_found_them(compiled):
    model, ids = nn.Sequential(nn.Identity(), nn.Embedding(3, 2)), torch.tensor([1])
    call = torch.compile(model, backend="aot_eager", fullgraph=True) if compiled else model
    with pytest.raises(am.AccessError, match=r"'1:input' yielded nothing.*no gradient to edit"):
        with am.edit(model, {"1:input": torch.neg}, grad=True):
            call(ids)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The edit never reached")
        with am.edit(model, {"*": torch.neg}, grad=True):
            call(ids).sum().backward()
    assert model[1].weight.grad[1].tolist() == [-1, -1]


@pytest.mark.filterwarnings("error")
def test_a_search_for_a_function_names_no_idle_module():
    model = nn.TransformerEncoderLayer(4, 2, 8, dropout=0)  # Its out_proj is never called.
    with am.edit(model, {"**@attention/weights": torch.zeros_like}):
        model(torch.ones(3, 1, 4))
    with (
        pytest.raises(am.AccessError, match=r"never reached 'self_attn\.out_proj'"),
        am.edit(model, {"**.<Linear>@linear": torch.neg}),
    ):
        model(torch.ones(3, 1, 4))
