"""A step ends when the optimiser has stepped, and one that is dropped leaves nothing behind."""

import contextlib
import copy

import pytest
import torch
import torch.nn.functional as F
from support.fronts import Front, all_fronts, eager_fronts, evaluating_fronts
from support.helpers import WIDTH, Net, assert_same_gradients, batch, by_hand
from torch import nn
from torch.optim import SGD, Adam
from torch.testing import assert_close

import accessmix as am


def scheduled(kind, net=None):
    return Front(
        kind, net or Net(), {"l2": am.Term("blocks.0", am.losses.L2(), schedule={"warmup": 4})}
    )


def backward(front, seed=0, scale=lambda loss: loss):
    out, losses = front(batch(seed))
    scale(losses.combine(out.square().mean())).backward()
    return losses


@all_fronts
def test_schedules_and_averages_follow_a_plain_loop_with_accumulation(kind):
    net = Net()
    reference, average = copy.deepcopy(net), copy.deepcopy(net)
    inputs = [{"teacher": "blocks.1"}]
    term = am.Term("blocks.0", am.losses.Hint(), inputs=inputs, schedule={"warmup": 4})
    front = Front(kind, net, {"hint": term}, teacher=am.Teacher(ema=0.5))
    optimizers = SGD(front.module.parameters(), lr=0.1), SGD(reference.parameters(), lr=0.1)
    for step in range(4):
        for seed in range(2):
            backward(front, seed)
            out, sites = by_hand(reference, batch(seed))
            target = by_hand(average, batch(seed))[1]["blocks.1"].detach()
            (out.square().mean() + step / 4 * F.mse_loss(sites["blocks.0"], target)).backward()
        assert_same_gradients(net, reference)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        for own, students in zip(average.parameters(), reference.parameters(), strict=True):
            own.data = (own.data + students.data) / 2


@eager_fronts
def test_two_optimisers_make_one_step_and_the_average_sees_both(kind):
    net = Net()
    term = am.Term("blocks.0", am.losses.Hint(), inputs=[{"teacher": "head:input"}], schedule={})
    front, average = Front(kind, net, {"t": term}, teacher={"ema": 0.75}), copy.deepcopy(net.embed)
    first = SGD(net.blocks.parameters(), lr=0.1)
    second = SGD([*net.embed.parameters(), *net.head.parameters()], lr=0.1)
    for _ in range(3):
        backward(front)
        first.step(), second.step()
        average.weight.data.lerp_(net.embed.weight.data, 0.25)
    assert front.aux.step == 3
    assert_close(front.aux.teacher.embed.weight, average.weight)


@eager_fronts
def test_an_optimiser_that_goes_on_after_its_base_class(kind):
    class Halving(SGD):
        @torch.no_grad()
        def step(self):
            super().step()
            for parameter in self.param_groups[0]["params"]:
                parameter /= 2

    SGD(Net().parameters())  # Torch now runs the hooks for the base class too.
    net, term = (
        Net(),
        am.Term("embed", am.losses.Hint(), inputs=[{"teacher": "embed"}], schedule={}),
    )
    front = Front(kind, net, {"t": term}, teacher={"ema": 0.0})
    backward(front)
    Halving(net.parameters()).step()
    assert front.aux.step == 1
    assert_close(front.aux.teacher.embed.weight, net.embed.weight)


@eager_fronts
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("by_hand_too", [False, True])
def test_a_step_that_a_scaler_skips_is_none(kind, fused, by_hand_too):
    front, scaler = scheduled(kind), torch.amp.GradScaler("cpu")
    optimizer, steps = Adam(front.module.parameters(), fused=fused), []
    for factor in (torch.inf, torch.inf, 1, torch.inf, 1):
        optimizer.zero_grad()
        backward(front, scale=lambda loss, factor=factor: scaler.scale(loss * factor))
        scaler.step(optimizer)
        scaler.update()
        if by_hand_too:
            front.aux.after_optimizer_step()
        steps.append(int(front.aux.step))
    assert steps == [0, 0, 1, 1, 2]


@eager_fronts
def test_once_a_step_is_ended_by_hand_the_optimiser_ends_none(kind):
    front = scheduled(kind)
    optimizer, steps = SGD(front.module.parameters()), []
    for ends in (True, False, False, True):
        backward(front)
        optimizer.step()
        if ends:
            front.aux.after_optimizer_step()
        steps.append(int(front.aux.step))
    assert steps == [1, 1, 1, 2]


@eager_fronts
def test_another_models_optimiser_ends_no_step(kind):
    front = scheduled(kind)
    backward(front)
    SGD(Net().parameters()).step()
    assert front.aux.step == 0


@eager_fronts
def test_a_closure_that_runs_many_passes(kind):
    front = scheduled(kind)
    optimizer = torch.optim.LBFGS(front.module.parameters(), max_iter=5)

    def closure():
        optimizer.zero_grad()
        out, losses = front(batch())
        (loss := losses.combine(out.square().mean())).backward()
        return loss

    for _ in range(2):
        optimizer.step(closure)
    assert front.aux.step == 2


@eager_fronts
def test_optimisers_that_step_during_backward(kind):
    def train(in_backward):
        torch.manual_seed(0)
        term = am.Term("blocks.1", am.losses.L2(), gradient_share=0.3, schedule={"warmup": 2})
        front = Front(kind, Net(), {"share": term}, teacher={"ema": 0.5})
        optimizers = {p: SGD([p], lr=0.1) for p in front.module.parameters()}

        def step(parameter):
            optimizers[parameter].step()
            parameter.grad = None

        for parameter in optimizers if in_backward else ():
            parameter.register_post_accumulate_grad_hook(step)
        for seed in range(4):
            backward(front, seed)
            for parameter in () if in_backward else optimizers:
                step(parameter)
        return front.module.state_dict()

    assert_close(train(in_backward=True), train(in_backward=False))


def test_a_critic_that_steps_more_often_than_the_heads():
    net, head = Net(), nn.Linear(WIDTH, 2)
    aux = am.attach(net, {"t": am.Term("embed", am.losses.L2(), head=head)})
    critic, generator = (
        SGD(net.head.parameters()),
        SGD([*net.embed.parameters(), *head.parameters()]),
    )
    for optimizer in [critic] * 5 + [generator]:
        with aux.collect() as losses:
            main = net(batch()).mean()
        (main if optimizer is critic else losses.combine(main)).backward()
        optimizer.step()
    assert aux.step == 6


@evaluating_fronts
@pytest.mark.filterwarnings("error::UserWarning")
def test_sharpness_aware_training(kind):
    front = scheduled(kind)
    optimizer = SGD(front.module.parameters(), lr=0.01)
    for _ in range(2):
        for seed in range(3):
            backward(front, seed)
            pushes = [0.05 * p.grad for p in front.module.parameters()]
            torch._foreach_add_([p.data for p in front.module.parameters()], pushes)
            backward(front, seed)
            torch._foreach_sub_([p.data for p in front.module.parameters()], pushes)
        optimizer.step()
    assert front.aux.step == 2


@evaluating_fronts
def test_updates_by_hand_are_refused_if_a_term_waits_for_steps(kind):
    def train(front):
        for _ in range(3):
            backward(front)
            for parameter in front.module.parameters():
                parameter.data -= 0.1 * parameter.grad

    train(Front(kind, Net(), {"l2": am.Term("blocks.0", am.losses.L2())}))
    with pytest.raises(am.AccessError, match=r"Call after_optimizer_step\(\)"):
        train(scheduled(kind))


class FailsInBackward(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return x.clone()

    @staticmethod
    def backward(*_):
        raise MemoryError


@eager_fronts
@pytest.mark.parametrize("announced", [False, True])
@pytest.mark.parametrize("cause", ["backward", "scaler", "forward"])
def test_a_dropped_step_is_as_if_it_had_not_been(kind, announced, cause):
    def train(with_accident):
        torch.manual_seed(0)
        terms = {
            "share": am.Term("blocks.1", am.losses.L2(), gradient_share=0.5),
            "balance": am.Term("blocks.0.up", am.losses.LoadBalance(2, sync=True)),
        }
        front, scaler = Front(kind, Net(), terms), torch.amp.GradScaler("cpu", init_scale=4)
        optimizer = SGD(front.module.parameters(), lr=0.1)
        for step in (0, 1, 9, 2, 3) if with_accident else range(4):
            optimizer.zero_grad()
            parts = [batch(step), batch(step + 20, size=3)]
            if announced:
                front.aux.begin_step([{"x": x} for x in parts])
            with contextlib.suppress(MemoryError, RuntimeError):
                for x in parts:
                    fails = cause if step == 9 and x is parts[1] else None
                    x = FailsInBackward.apply(x.requires_grad_()) if fails == "backward" else x
                    out, losses = front(x[..., 1:] if fails == "forward" else x)
                    loss = losses.combine(out.square().mean())
                    scaler.scale(loss * (torch.inf if fails == "scaler" else 1)).backward()
                scaler.step(optimizer)
                scaler.update(4.0)
        return front.module.state_dict()

    assert_close(train(with_accident=True), train(with_accident=False))


def test_an_interrupt_as_a_teachers_scope_closes(monkeypatch):
    from accessmix.core.scope import Scope

    term = am.Term("embed", am.losses.Hint(), inputs=[{"teacher": "blocks.0"}])
    model = am.WithAuxLosses(Net(), {"hint": term}, teacher=Net())
    expected, leave, calls = model(batch())[1].total, Scope.__exit__, []

    def interrupted(scope, *arguments):
        calls.append(scope)
        if len(calls) == 2:
            raise KeyboardInterrupt
        return leave(scope, *arguments)

    monkeypatch.setattr(Scope, "__exit__", interrupted)
    with pytest.raises(KeyboardInterrupt):
        model(batch())
    assert_close(model(batch())[1].total, expected)


@eager_fronts
@pytest.mark.parametrize("on", ["Teacher", "model"])
def test_the_decay_can_be_changed(kind, on):
    net, teacher = Net(), am.Teacher(ema=0.9)
    term = am.Term("embed", am.losses.Hint(), inputs=[{"teacher": "embed"}])
    front = Front(kind, net, {"t": term}, teacher=teacher)
    backward(front)
    (teacher if on == "Teacher" else front.aux.teacher).ema = 0.0
    SGD(net.parameters(), lr=1).step()
    assert_close(front.aux.teacher.embed.weight, net.embed.weight)


def test_materialize_looks_at_each_layer_a_fixed_number_of_times():
    class Counting(nn.Linear):
        looks = 0

        def children(self):
            Counting.looks += 1
            return super().children()

    def looks(terms):
        net = nn.Sequential(*[Counting(WIDTH, WIDTH) for _ in range(50)])
        own = {
            f"t{i}": am.Term(str(i), am.losses.L2(), head=nn.LazyLinear(2)) for i in range(terms)
        }
        model, Counting.looks = am.WithAuxLosses(net, own), 0
        model.materialize(batch())
        return Counting.looks

    assert looks(40) < 2 * looks(1)
