import copy

import pytest
import torch
from helpers import (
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
        (0.0, {}, "Give a tensor or a function"),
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
        else:
            with pytest.raises(am.AccessError, match="'/x' throws the returned tensor away"):
                call(x * 1)
