import copy
import itertools
import sys

import pytest
import torch
from support.combinations import bend, compile_blocks, penalty
from support.helpers import (
    Net,
    assert_same_gradients,
    batch,
    by_hand,
    in_thread,
    leaves_no_trace,
    skip_on_old_torch,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

import accessmix as am

SITE = "blocks.1.up"
both_modes = pytest.mark.parametrize("reentrant", [False, True])


@both_modes
@pytest.mark.parametrize("compiled", [False, True])
@torch._dynamo.config.patch(recompile_limit=16)  # Five ways to run a block, in two grad modes.
def test_an_edit_is_replayed_for_its_own_pass_and_no_other(reentrant, compiled):
    torch.compiler.reset()
    model = Net(reentrant=reentrant)
    reference = copy.deepcopy(model)
    if compiled:
        compile_blocks(model, model)
    losses = [penalty(model(batch(0)))]
    with am.edit(model, {SITE: bend}, calls=1):
        losses += [penalty(model(batch(seed))) for seed in (1, 2, 3)]
    with am.edit(model, {SITE: torch.sin}):
        losses.append(penalty(model(batch(4))))
        losses.append(in_thread(lambda: penalty(model(batch(5)))))
        with am.paused():
            losses.append(penalty(model(batch(6))))
        sum(losses).backward()
    for seed in range(7):
        edits = {2: {SITE: bend}, 4: {SITE: torch.sin}}.get(seed)
        penalty(by_hand(reference, batch(seed), edits)[0]).backward()
    assert_same_gradients(model, reference)


@both_modes
@pytest.mark.parametrize("outer", [False, True])
def test_checkpoints_inside_a_checkpoint(reentrant, outer):
    model = Net(reentrant=reentrant)
    reference = copy.deepcopy(model)
    with leaves_no_trace(model):
        with am.edit(model, {SITE: bend}), am.capture(model, SITE, grad=True) as run:
            out = checkpoint(model, batch().requires_grad_(), use_reentrant=outer)
        (penalty(out) + penalty(run[SITE])).backward()
    out, sites = by_hand(reference, batch(), {SITE: bend})
    (penalty(out) + penalty(sites[SITE])).backward()
    assert_same_gradients(model, reference)
    torch.testing.assert_close(run.grad[SITE], sites[SITE].grad)


@both_modes
def test_the_wrapper_inside_a_checkpoint(reentrant):
    net = Net()
    reference = copy.deepcopy(net)
    model = am.WithAuxLosses(net, {"size": am.Term(SITE, penalty)})
    checkpoint(
        lambda x: model(x)[1].total, batch().requires_grad_(), use_reentrant=reentrant
    ).backward()
    penalty(by_hand(reference, batch())[1][SITE]).backward()
    assert_same_gradients(net, reference)

    model = am.WithAuxLosses(net, {"size": am.Term(SITE, penalty, schedule={"warmup": 2})})
    total = checkpoint(
        lambda x: model(x)[1].total, batch().requires_grad_(), use_reentrant=reentrant
    )
    with pytest.raises(am.AccessError, match="being recomputed"):
        total.backward()


@both_modes
def test_work_behind_the_flag_is_recomputed_after_a_reset(reentrant):
    class Guarded(nn.Linear, am.AccessMixin):
        def forward(self, x):
            if self.is_access_enabled():
                self.register_accessible_tensor("size", self.weight.square().sum())
            return super().forward(x).sin()

    model, x = Guarded(2, 2, bias=False), torch.zeros(2, requires_grad=True)
    model.set_access_enabled(True)
    out = checkpoint(model, x, use_reentrant=reentrant)
    (size,) = model.get_module_registry(model)[""]["size"]
    model.reset_registry()
    (out.sum() + size).backward()
    torch.testing.assert_close(model.weight.grad, 2 * model.weight)


def test_an_error_in_recomputation_leaves_no_trace():
    def fail_in_backward(h):
        if calls:
            raise KeyboardInterrupt
        calls.append(1)

    model, calls = Net(reentrant=False), []
    with leaves_no_trace(model):
        with am.edit(model, {SITE: fail_in_backward}):
            out = model(batch())
        with pytest.raises(KeyboardInterrupt):
            out.sum().backward()


@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_a_reentrant_checkpoint_with_no_input_that_needs_a_gradient():
    model = Net(reentrant=True)
    model.embed.requires_grad_(False)
    with pytest.raises(am.AccessError, match=r"'blocks.0.up' is inside a reentrant checkpoint"):
        with am.capture(model, "blocks.0.up"):
            model(batch())


class OwnCheckpoint(torch.autograd.Function):
    @staticmethod
    def forward(ctx, module, x):
        ctx.module, ctx.x = module, x
        return module(x)

    @staticmethod
    def backward(ctx, gradient):
        with torch.enable_grad():
            x = ctx.x.detach().requires_grad_()
            ctx.module(x).backward(gradient)
        return None, x.grad


def test_another_librarys_checkpoint():
    model, x = Net(), batch().requires_grad_()
    with am.capture(model, SITE, detach=True) as run:
        OwnCheckpoint.apply(model, x).sum().backward()
    assert len(run.calls(SITE)) == 1
    for scope in (am.capture(model, SITE), am.edit(model, {SITE: bend})):
        with pytest.raises(am.AccessError, match="custom autograd function"), scope:
            OwnCheckpoint.apply(model, x)
    am.AccessMixin.set_access_enabled(True)
    with pytest.raises(am.AccessError, match="custom autograd function"):
        OwnCheckpoint.apply(model, x)


@both_modes
@pytest.mark.parametrize("outer", [False, True])
def test_nested_checkpoints_inside_compile(reentrant, outer):
    skip_on_old_torch()
    torch.compiler.reset()
    model = Net(2, reentrant=reentrant)
    reference = copy.deepcopy(model)
    step = torch.compile(
        lambda x: checkpoint(model, x, use_reentrant=outer), backend="aot_eager", fullgraph=True
    )
    with am.edit(model, {SITE: bend}), am.capture(model, SITE, grad=True) as run:
        out = step(batch().requires_grad_())
    (penalty(out) + penalty(run[SITE])).backward()
    out, sites = by_hand(reference, batch(), {SITE: bend})
    (penalty(out) + penalty(sites[SITE])).backward()
    assert_same_gradients(model, reference)
    torch.testing.assert_close(run.grad[SITE], sites[SITE].grad)


@both_modes
@pytest.mark.parametrize("options", [{}, {"grad": True}])
def test_the_work_of_backward_after_the_scope_grows_with_the_blocks(reentrant, options):
    """It counts Python's calls, which don't depend on the machine's speed."""

    def calls_for(depth):
        model, calls = Net(depth, reentrant=reentrant), itertools.count()
        with leaves_no_trace(model):
            with am.capture(model, "blocks.*.up", **options):
                loss = model(batch()).sum()
            sys.setprofile(lambda *_: next(calls))
            try:
                loss.backward()
            finally:
                sys.setprofile(None)
        return next(calls)

    assert calls_for(100) < 12 * calls_for(10)


def test_a_backward_pass_that_fails_between_checkpoints_leaves_no_trace():
    def fail(gradient):
        raise ValueError

    model = Net(reentrant=False)
    with leaves_no_trace(model):
        with am.edit(model, {SITE: bend}), am.edit(model, {"blocks.0": fail}, grad=True):
            out = model(batch())
        with pytest.raises(ValueError, match=r"^$"):
            out.sum().backward()
