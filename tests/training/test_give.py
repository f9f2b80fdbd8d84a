"""`give`, in the fronts for a loop of one's own."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import accessmix as am
from accessmix.integrations.pipelining import CarryAuxLosses, with_aux_loss

X, BATCHES, MIXED = torch.randn(3, 4, 2, generator=torch.Generator().manual_seed(0))
TERMS = {"near": {"sites": "0", "loss": F.mse_loss, "inputs": ["target"]}}


def net():
    return nn.Sequential(nn.Linear(2, 2), nn.Tanh())


def fronts(kind, model):
    """A front, and a function that makes one pass with the batch's target and gives the total."""
    if kind == "attach":
        aux = am.attach(model, TERMS)

        def run():
            with aux.collect(target=BATCHES) as losses:
                model(X)
            return losses.total

        return aux, run
    if kind == "stage":
        stage, loss = (
            CarryAuxLosses(model, TERMS, first=True),
            with_aux_loss(lambda out, _: 0 * out.sum()),
        )
        return stage, lambda: loss(stage(X, aux_inputs={"target": BATCHES}), None)
    wrapper = am.WithAuxLosses(model, TERMS)
    call = (
        torch.compile(wrapper, backend="aot_eager", fullgraph=True)
        if kind == "compiled"
        else wrapper
    )
    return wrapper, lambda: call(X, aux_inputs={"target": BATCHES})[1].total


@pytest.mark.parametrize("kind", ["attach", "wrapper", "compiled", "stage"])
def test_it_takes_the_place_of_the_batchs_key_for_one_pass(kind):
    model = net()
    front, run = fronts(kind, model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    for target in (BATCHES, MIXED, BATCHES, 2 * MIXED):
        if target is not BATCHES:
            front.give(target=target)
        assert_close(run(), F.mse_loss(model[0](X), target))
        optimizer.step()


@pytest.mark.parametrize("kind", ["attach", "wrapper", "stage"])
def test_the_models_own_forward_may_give(kind):
    model = net()
    front, run = fronts(kind, model)
    model[1].register_forward_hook(lambda *_: front.give(target=MIXED))
    assert_close([run(), run()], [F.mse_loss(model[0](X), MIXED)] * 2)


@pytest.mark.parametrize("compiles", [False, True])
def test_each_pass_of_a_block_has_what_was_given_before_it(compiles):
    model = net()
    aux = am.attach(model, TERMS)
    call = torch.compile(model, backend="aot_eager") if compiles else model
    with aux.collect(target=BATCHES) as losses:
        call(X)
        aux.give(target=MIXED)
        call(X)
    assert_close(losses.total, sum(F.mse_loss(model[0](X), t) for t in (BATCHES, MIXED)) / 2)


def test_after_several_passes_it_is_refused():
    def block():
        with aux.collect(target=BATCHES):
            model(X), model(X)
            aux.give(target=MIXED)

    model = net()
    aux = am.attach(model, TERMS)
    with pytest.raises(am.AccessError, match="Call give before you call the model"):
        block()


@pytest.mark.parametrize("kind", ["attach", "wrapper"])
def test_too_late_for_its_pass_it_is_refused_before_the_update(kind):
    model = net()
    front, run = fronts(kind, model)
    total, before = run(), model[0].weight.clone()
    front.give(target=MIXED)
    total.backward()
    with pytest.raises(am.AccessError, match="'target', but no pass of the model followed"):
        torch.optim.SGD(model.parameters(), lr=1.0).step()
    assert_close(model[0].weight, before)


def test_a_stage_refuses_one_give_for_several_micro_batches():
    stage, run = fronts("stage", net())
    stage.give(target=MIXED)
    run()
    with pytest.raises(am.AccessError, match="give serves one micro-batch"):
        run()


@pytest.mark.parametrize("kind", ["attach", "wrapper"])
def test_a_misspelt_key_is_refused_and_an_unread_one_is_not(kind):
    front, run = fronts(kind, net())
    with pytest.raises(am.AccessError, match="Is that 'target'"):
        front.give(targets=MIXED)
    before = run()
    front.give(weights=MIXED)
    assert_close(run(), before)


def test_a_pass_without_gradients_leaves_it_to_the_training_pass():
    model = net()
    wrapper, run = fronts("wrapper", model)
    wrapper.give(target=MIXED)
    with torch.no_grad():
        run()
    assert_close(run(), F.mse_loss(model[0](X), MIXED))
