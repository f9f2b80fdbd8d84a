"""The monitor in loops that aren't just a forward pass, a backward pass and an update."""

import contextlib
import copy
import gc

import pytest
import torch
from support.combinations import compile_blocks, compile_whole, penalty
from support.helpers import Net, assert_same_gradients, batch, by_hand, skip_on_old_torch
from torch import nn
from torch.testing import assert_close

import accessmix as am

SITES = ("blocks.0", "blocks.1.up", "blocks.1.up:input", "blocks.0/hidden")


def assert_gradient(monitor, site, gradients):
    """`gradients` has one tensor for each step."""
    for stat, direct in (("norm", torch.norm), ("mean", torch.mean), ("std", torch.std)):
        expected = torch.stack([direct(each) for each in gradients])
        assert_close(monitor.series(site, stat, grad=True), expected)


def three_losses(out):
    penalty(out).backward(retain_graph=True)
    out.sin().sum().backward(retain_graph=True)
    (3 * out.sum()).backward()


@pytest.mark.parametrize("raises", [False, True])
@pytest.mark.parametrize("how", ["eager", "checkpointed", "compiled", "compiled blocks"])
def test_the_backward_passes_of_one_step_add_up(how, raises):
    torch.compiler.reset()
    net = Net(2, reentrant=False if how == "checkpointed" else None)
    reference = copy.deepcopy(net)
    wrap = {"compiled": compile_whole(), "compiled blocks": compile_blocks}.get(how)
    model = net if wrap is None else wrap(net, net)
    passes = [by_hand(reference, batch(step)) for step in range(2)]
    with am.monitor(model, SITES, raise_on_nonfinite=raises) as monitor:
        for step, (out, _) in enumerate(passes):
            three_losses(model(batch(step)))
            three_losses(out)
    assert_same_gradients(net, reference)
    for site in SITES:
        assert_gradient(monitor, site, [tensors[site].grad for _, tensors in passes])


@pytest.mark.parametrize("inplace", [False, True])
def test_a_gradient_penalty_with_other_steps_in_between(inplace):
    model = nn.Sequential(nn.Linear(3, 4), nn.SiLU(inplace), nn.Linear(4, 1))
    x, kept = torch.randn(2, 5, 3, requires_grad=True), []

    def by_layers(x):
        kept.append(model[0](x))
        kept[-1].retain_grad()
        return model[2](nn.functional.silu(kept[-1]))

    def train(critic):
        (slope,) = torch.autograd.grad(critic(x).sum(), x, create_graph=True)
        (critic(2 * x).mean() + penalty(slope)).backward()

    train(by_layers)
    with am.monitor(model) as monitor:
        train(model)
    assert_gradient(monitor, "0", [each.grad for each in kept])


class TwoOutputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(2, 2)

    def forward(self, x):
        return self.layer(x), self.layer(2 * x)


@pytest.mark.parametrize("repeated_first", [False, True])
def test_one_call_is_reached_twice_and_another_once(repeated_first):
    model = TwoOutputs()
    with am.monitor(model) as monitor:
        once, twice = model(torch.randn(2))
        passes = [(once.sum(), False), (2 * twice.sum(), True)]
        for loss, retain_graph in passes[:: -1 if repeated_first else 1]:
            loss.backward(retain_graph=retain_graph)
        monitor.latest()
        (3 * twice.sum()).backward()
    assert_gradient(monitor, "layer", [torch.tensor([1.0, 1.0, 5.0, 5.0])])


def test_two_passes_through_a_reentrant_checkpoint_give_no_number():
    net = Net(2, reentrant=True)
    with am.monitor(net, "blocks.1.up") as monitor:
        three_losses(net(batch()))
        with pytest.raises(am.AccessError, match="backward reached it twice"):
            monitor.series("blocks.1.up", grad=True)
        penalty(net(batch())).backward()
    assert monitor.steps("blocks.1.up", grad=True) == [1]


def test_a_kept_gradient_goes_with_its_graph():
    def alive():
        gc.collect()
        return sum(
            type(each) is torch.Tensor and each.shape == (7, 13) for each in gc.get_objects()
        )

    model = nn.Sequential(nn.Linear(2, 13), nn.Linear(13, 1))
    with am.monitor(model):
        loss = model(torch.ones(7, 2)).sum()
        before = alive()
        loss.backward(retain_graph=True)
        assert alive() == before + 1
        del loss
        assert alive() <= before


@pytest.mark.parametrize("every", [1, 2])
@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.LBFGS])
def test_an_optimiser_that_runs_the_step_in_its_closure(kind, every):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(3, 3), nn.Tanh()), torch.randn(8, 3)
    options = {"max_iter": 3} if kind is torch.optim.LBFGS else {}
    optimizer, weight = kind(model.parameters(), lr=0.1, **options), model[0].weight
    expected = {}

    def closure():
        optimizer.zero_grad()
        loss = penalty(model(x) - 0.5)
        loss.backward()
        return loss

    with am.monitor(model, parameters=True, every=every) as monitor:
        for index in range(4):
            before = weight.detach().clone()
            optimizer.step(closure) if index % 2 else optimizer.step(closure=closure)
            is_partial = index == 0 and every > 1 and kind is torch.optim.LBFGS
            if index % every == 0 and not is_partial:
                expected[index] = (weight.detach() - before).square().mean().sqrt()
    assert monitor.steps("0.weight", stat="update_rms") == list(expected)
    assert_close(monitor.series("0.weight", "update_rms"), torch.stack(list(expected.values())))


class Halfway(torch.optim.Optimizer):
    """It takes back half of another optimiser's step, as Lookahead does."""

    def __init__(self, inner, weight):
        super().__init__(inner.param_groups, {})
        self.inner, self.weight = inner, weight

    def step(self, fails=False):
        before = self.weight.detach().clone()
        if fails:
            raise MemoryError
        self.inner.step()
        self.weight.data.lerp_(before, 0.5)


def test_the_outer_of_two_optimisers_counts_even_after_it_has_failed():
    model = nn.Linear(1, 1, bias=False)
    optimizer = Halfway(torch.optim.SGD(model.parameters(), 0.1), model.weight)
    with am.monitor(model, parameters=True) as monitor:
        for step in range(3):
            optimizer.zero_grad()
            model(torch.ones(1)).backward()
            with contextlib.suppress(MemoryError):
                optimizer.step(fails=step == 1)
    assert monitor.steps("weight", stat="update_rms") == [0, 1]
    assert_close(monitor.series("weight", "update_rms"), torch.tensor([0.05, 0.05]))


def vectorised(model, x):
    return torch.autograd.functional.jacobian(model, x, vectorize=True)


def under_vmap(model, x):
    out = model(x := x.clone().requires_grad_())
    return torch.vmap(lambda row: torch.autograd.grad(out, x, row)[0])(torch.eye(3))


@pytest.mark.parametrize("jacobian", [vectorised, under_vmap])
def test_a_vectorised_backward_pass_goes_on_and_gives_no_gradient(jacobian):
    model, x = nn.Sequential(nn.Linear(3, 3), nn.Tanh()), torch.randn(3)
    expected = jacobian(model, x)
    with am.monitor(model) as monitor, am.capture(model, "0", grad=True) as run:
        assert_close(jacobian(model, x), expected)
    for read in (lambda: monitor.series("0", grad=True), lambda: run.grad["0"]):
        with pytest.raises(am.AccessError, match="vectorised"):
            read()


def test_a_layer_that_runs_before_the_model_is_part_of_the_first_step():
    model = nn.Sequential(nn.Identity(), nn.Identity())
    with am.monitor(model) as monitor:
        model(3 * model[0](torch.ones(2)))
    assert monitor.steps("0") == [0]
    assert monitor.series("0", "mean").tolist() == [2]


class Passes(nn.Module):
    def __init__(self):
        super().__init__()
        self.seen, self.layer = nn.Identity(), nn.Linear(1, 1)

    def forward(self, x, labels=None):
        return {"loss": self.layer(self.seen(x)).mean()}


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("every", [1, 2])
@pytest.mark.parametrize("way", ["plain", "closure", "scaler", "copies"])
def test_a_step_is_one_of_the_optimiser(way, every, compiled):
    skip_on_old_torch(compiled)
    torch.compiler.reset()
    model = Passes()
    run = torch.compile(model, backend="aot_eager", fullgraph=True) if compiled else model
    trained = [torch.zeros(1, requires_grad=True)] if way == "copies" else model.parameters()
    optimizer, other = torch.optim.SGD(trained, 1e-3), torch.optim.SGD(Passes().parameters(), 1)
    scaler = torch.amp.GradScaler("cpu", enabled=way == "scaler")

    def evaluate():
        with torch.no_grad():
            model.eval()
            run(torch.tensor([1000.0]))
            model.train()

    def micro_batches(step):
        optimizer.zero_grad()
        for value in (10.0 * step, 10.0 * step + 2):
            overflow = 1e38 if way == "scaler" and step == 2 else 1
            scaler.scale(run(torch.tensor([value]))["loss"] * overflow).backward()
            other.step()

    with am.monitor(model, every=every, parameters=True) as monitor:
        for step in range(5):
            evaluate()
            if way == "closure":
                optimizer.step(lambda step=step: micro_batches(step))
            else:
                micro_batches(step)
                scaler.step(optimizer), scaler.update()
    steps = [0, 1, 2, 3, 4] if every == 1 else [2, 4]  # Only a part of step 0 was measured.
    assert monitor.steps("seen") == monitor.steps("layer", grad=True) == steps
    assert monitor.steps("layer.weight") == steps
    assert monitor.series("seen", "mean").tolist() == [10 * step + 1 for step in steps]
    assert monitor.skipped_steps == [2] * (way == "scaler")


@pytest.mark.parametrize("broken", [0, 3])
def test_a_trainer_that_accumulates_has_its_own_step_reported(tmp_path, broken):
    transformers = pytest.importorskip("transformers")
    values = [float("nan") if n == 2 * broken + 1 else 1.0 for n in range(10)]
    arguments = transformers.TrainingArguments(
        tmp_path,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=2,
        num_train_epochs=1,
        train_sampling_strategy="sequential",
        save_strategy="no",
        use_cpu=True,
    )
    model, data = Passes(), [{"x": torch.tensor([value])} for value in values]
    with am.monitor(model) as monitor:
        transformers.Trainer(model, arguments, train_dataset=data).train()
    assert monitor.first_nonfinite == ("seen", broken, "forward")
    assert monitor.steps("seen") == list(range(5))


@pytest.mark.parametrize("watched", ["a model that is never called", "a frozen part", "the model"])
def test_steps_where_the_optimiser_trains_no_call_of_the_module(watched):
    model = Passes()
    root = {"the model": model, "a frozen part": model.seen}.get(watched, nn.ModuleList([model]))
    site = {"the model": "seen", "a frozen part": ""}.get(watched, "0.seen")
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    with am.monitor(root, site) as monitor:
        for step in range(4):
            for value in (10.0 * step, 10.0 * step + 2):
                model(torch.tensor([value]))["loss"].backward()
            optimizer.step()
            if watched != "a frozen part":
                with torch.no_grad():
                    model(torch.tensor([1000.0]))
            if watched == "the model":
                model.eval()(torch.tensor([1000.0])), model.train()
    assert monitor.steps(site) == [0, 1, 2, 3]
    assert monitor.series(site, "mean").tolist() == [1, 11, 21, 31]
