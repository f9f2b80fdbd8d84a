"""Other libraries' checkpoint functions, in the forms that they take: each is right, or refused."""

import contextlib
import copy
import functools

import pytest
import torch
from support.combinations import bend, penalty
from support.helpers import (
    Net,
    assert_same_gradients,
    batch,
    by_hand,
    leaves_no_trace,
    skip_on_old_torch,
)
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

import accessmix as am
from accessmix import torch_private

SITE = "blocks.1/hidden"
REFUSED = functools.partial(pytest.raises, am.AccessError, match="custom autograd function")


class Offloading(torch.autograd.Function):
    """It keeps its input elsewhere, and runs again in backward."""

    @staticmethod
    def forward(ctx, function, x):
        ctx.function, ctx.offloaded = function, x.to("cpu", copy=True)
        with torch.no_grad():
            return function(x)

    @staticmethod
    def backward(ctx, gradient):
        x = ctx.offloaded.detach().requires_grad_()
        with torch.enable_grad():
            output = ctx.function(x)
        output.backward(gradient)
        return None, x.grad


def through_hooks(function, x):
    """A non-reentrant checkpoint: what is saved is a number, and unpacking one runs all again."""
    numbers, again = iter(range(1000)), []

    def unpack(number):
        if not again:
            with torch.enable_grad(), saved_tensors_hooks(lambda t: again.append(t.detach()), id):
                function(x.detach().requires_grad_())
        return again[number]

    with saved_tensors_hooks(lambda _: next(numbers), unpack):
        return function(x)


def moving_saved_tensors(function, x):
    with saved_tensors_hooks(lambda t: t.detach().double(), lambda t: t.float()):
        return function(x)


def reentrant(function, x):
    return checkpoint(function, x, use_reentrant=True)


def inside(outer, inner):
    return lambda function, x: outer(functools.partial(inner, function), x)


def run(net, around, x):
    x = net.embed(x)
    for block in net.blocks:
        x = around(block, x)
    return net.head(x)


def make_net(compiled):
    net = Net()
    reference = copy.deepcopy(net)
    if compiled:
        skip_on_old_torch()
        torch.compiler.reset()
        for block in net.blocks:
            block.compile(backend="aot_eager", fullgraph=True)
    return net, reference


@contextlib.contextmanager
def flag_on():
    am.AccessMixin.set_access_enabled(True)
    yield


KEEPS_OR_EDITS = {
    "capture": lambda net: am.capture(net, SITE),
    "gradient": lambda net: am.capture(net, SITE, detach=True, grad=True),
    "edit": lambda net: am.edit(net, {SITE: bend}),
    "gradient edit": lambda net: am.edit(net, {SITE: bend}, grad=True),
    "flag": lambda net: flag_on(),
    "attach": lambda net: am.attach(net, {"l2": am.Term(SITE, penalty)}).collect(),
}


@pytest.mark.parametrize("scope", KEEPS_OR_EDITS)
def test_a_function_around_compiled_blocks_is_refused(scope):
    net, _ = make_net(compiled=True)
    with REFUSED(), KEEPS_OR_EDITS[scope](net):
        run(net, Offloading.apply, batch())


def test_a_graph_that_was_compiled_under_no_grad_is_refused_there_too():
    net, reference = make_net(compiled=True)
    with am.capture(net, SITE) as found:
        with torch.no_grad():
            net(batch())
        with torch.inference_mode():
            net(batch())
        with REFUSED():
            run(net, Offloading.apply, batch())
    torch.testing.assert_close(found.calls(SITE)[0], by_hand(reference, batch())[1][SITE])


@pytest.mark.parametrize("scope", KEEPS_OR_EDITS)
@pytest.mark.parametrize("order", [1, -1], ids=["outside", "inside"])
def test_torchs_reentrant_checkpoint_hides_no_other(scope, order):
    net = Net()
    with REFUSED(), KEEPS_OR_EDITS[scope](net):
        run(net, inside(*[reentrant, Offloading.apply][::order]), batch())


@pytest.mark.parametrize("compiled", [False, True])
def test_a_scope_that_is_opened_inside_the_function_is_right(compiled):
    net, reference = make_net(compiled)

    def edited(x):
        with am.edit(net, {SITE: bend}):
            return net(x)

    penalty(Offloading.apply(edited, batch().requires_grad_())).backward()
    penalty(by_hand(reference, batch(), {SITE: bend})[0]).backward()
    assert_same_gradients(net, reference)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("in_scope", [False, True], ids=["backward after", "backward inside"])
@pytest.mark.parametrize("around", [through_hooks, moving_saved_tensors])
def test_hooks_on_saved_tensors_are_right(around, in_scope, compiled):
    """The edit saves no tensor, so a recomputation without it would raise no error."""
    net, reference = make_net(compiled)
    with leaves_no_trace(net), contextlib.ExitStack() as scopes:
        scopes.enter_context(am.edit(net, {SITE: lambda hidden: hidden + 1}, calls=0))
        found = scopes.enter_context(am.capture(net, SITE, grad=True))
        loss = penalty(run(net, around, batch())) + penalty(found[SITE])
        if not in_scope:
            scopes.close()
        loss.backward()
    out, sites = by_hand(reference, batch(), {SITE: lambda hidden: hidden + 1})
    (penalty(out) + penalty(sites[SITE])).backward()
    assert_same_gradients(net, reference)
    assert len(found.calls(SITE)) == 1
    torch.testing.assert_close(found.grad[SITE], sites[SITE].grad)


def test_the_private_names():
    layer = torch.nn.Linear(1, 1)
    torch_private.own_parameters(layer)["bias"] = bias = torch.ones(1)
    assert layer.bias is bias
    seen = []

    def look(x):
        seen.append(torch_private.outside_autograd_function())
        torch_private.set_outside_autograd_function(True)
        seen.append(torch_private.outside_autograd_function())
        torch_private.set_outside_autograd_function(False)
        return x + 1

    Offloading.apply(look, bias)
    assert [*seen, torch_private.outside_autograd_function()] == [False, True, True]
