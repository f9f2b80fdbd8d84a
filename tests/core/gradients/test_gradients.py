import copy

import pytest
import torch
from support.helpers import Net, assert_same_gradients, batch, by_hand
from torch import nn
from torch.testing import assert_close

import accessmix as am


def expected_gradients(model, x):
    out, sites = by_hand(copy.deepcopy(model).requires_grad_(), x)
    out.square().sum().backward()
    return {site: tensor.grad for site, tensor in sites.items()}


@pytest.mark.parametrize("frozen", [False, True])
def test_every_gradient_equals_that_by_hand(frozen):
    """`up` is a view, and an in-place ReLU follows it."""
    model = Net().requires_grad_(not frozen)
    untouched = copy.deepcopy(model)
    expected = expected_gradients(model, batch())
    with am.capture(model, list(expected), grad=True) as run:
        out = model(batch())
    out.square().sum().backward()
    assert_close(dict(run.grad), expected)
    if frozen:
        assert all(p.grad is None for p in model.parameters())
    else:
        untouched(batch()).square().sum().backward()
        assert_same_gradients(model, untouched, rtol=0, atol=0)


def test_gradients_are_paired_with_their_calls_and_add_up():
    model = Net()
    with am.capture(model, "blocks.1", grad=True) as run:
        first, second = (model(batch(seed)).square().sum() for seed in (0, 1))
        torch.autograd.grad(second, model.embed.weight, retain_graph=True)
        with pytest.raises(am.AccessError, match="in call 0: backward has not run yet"):
            run.grad.calls("blocks.1")
    (first + second).backward()
    expected = [expected_gradients(model, batch(seed))["blocks.1"] for seed in (0, 1)]
    assert_close(run.grad.calls("blocks.1"), [expected[0], 2 * expected[1]])


@pytest.mark.parametrize("compiled", [False, True])
def test_in_a_frozen_model_under_autograd_grad(compiled):
    model = Net(2).requires_grad_(False)
    call = torch.compile(model, backend="aot_eager", fullgraph=True) if compiled else model
    x = batch().requires_grad_()
    with am.capture(model, "blocks.0.up", grad=True) as run:
        torch.autograd.grad(call(x).square().sum(), x)
    with am.capture(model, "blocks.0.up", grad=True) as second:
        call(batch()).square().sum().backward()
    for each in (run, second):
        assert_close(each.grad["blocks.0.up"], expected_gradients(model, batch())["blocks.0.up"])


def test_reduce_applies_to_gradients_once():
    model = Net()
    with am.capture(model, "blocks.1", grad=True, reduce=torch.norm) as run:
        loss = model(batch()).square().sum()
    loss.backward(retain_graph=True)
    assert_close(run.grad["blocks.1"], expected_gradients(model, batch())["blocks.1"].norm())
    loss.backward()
    with pytest.raises(am.AccessError, match="reached it twice"):
        run.grad["blocks.1"]


def test_a_missing_gradient_has_its_reason():
    model = nn.Sequential(nn.Embedding(3, 2))
    with torch.no_grad(), am.capture(model, "0", "0:input", grad=True) as run:
        model(torch.tensor([1]))
    with pytest.raises(am.AccessError, match=r"'0'.*no_grad"):
        run.grad["0"]
    with pytest.raises(am.AccessError, match="dtype"):
        run.grad["0:input"]


def test_a_module_that_works_in_place_still_changes_its_input():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.act = nn.ReLU(inplace=True)

        def forward(self, x):
            x = x * 2
            self.act(x)
            return x

    model, x = Model(), torch.tensor([-1.0, 1.0], requires_grad=True)
    with am.capture(model, "act:input", grad=True) as run:
        out = model(x)
    out.sum().backward()
    assert (out.tolist(), x.grad.tolist()) == ([0, 2], [0, 2])
    assert run.grad["act:input"].tolist() == [0, 1]


def test_a_layer_that_discards_the_returned_tensor():
    class Discards(nn.Module, am.AccessMixin):
        def forward(self, x, view=False):
            x = (x * 2)[:] if view else x * 2
            self.register_accessible_tensor("x", x)
            return x + x.relu_() if not view else (x + 1) + x.relu_()

    model, x = Discards(), torch.tensor([-1.0, 1.0], requires_grad=True)
    for view in (False, True):
        x.grad = None
        with am.capture(model, "/x", grad=True) as run:
            model(x, view).sum().backward()
        assert_close(run.grad["/x"], x.grad / 2)
    with am.capture(model, "/x", grad=True) as run:
        model(x.detach())
    with pytest.raises(am.AccessError, match="throws the returned tensor away"):
        run.grad["/x"]


def test_grad_cam_agrees_with_captum():
    from captum.attr import LayerGradCam

    def cnn(inplace):
        torch.manual_seed(0)
        return nn.Sequential(
            *(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace), nn.Conv2d(4, 5, 3)),
            *(nn.ReLU(inplace), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(5, 3)),
        ).eval()

    model, reference, x = cnn(True), cnn(False), torch.randn(2, 3, 9, 9)
    with am.capture(model, "3", grad=True) as run:
        model(x)[:, 1].sum().backward()
    cam = (run.grad["3"].mean((2, 3), keepdim=True) * run["3"]).sum(1, keepdim=True)
    assert_close(cam, LayerGradCam(reference, reference[3]).attribute(x, target=1))
