"""`gradient_stats()` and `gradient_share`, against two separate backward passes by hand."""

import copy
import statistics

import pytest
import torch
import torch.nn.functional as F
from support.fronts import Front, all_fronts, eager_fronts
from support.helpers import WIDTH, Net, assert_same_gradients, batch, by_hand
from torch import nn
from torch.testing import assert_close

import accessmix as am


def wave(hidden):
    return hidden.sin().mean()


def stats_by_hand(own_loss, other_loss, site):
    own, rest = (torch.autograd.grad(x, site, retain_graph=True)[0] for x in (own_loss, other_loss))
    cosine = F.cosine_similarity(own.flatten(), rest.flatten(), dim=0)
    return pytest.approx(((own.norm() / rest.norm()).item(), cosine.item()), rel=1e-3)


@all_fronts
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_stats_at_the_last_site(kind, reentrant):
    net = Net(reentrant=reentrant)
    reference = copy.deepcopy(net)
    terms = {
        "many": am.Term("blocks.{1,0}", wave, 0.3),
        "changed in place": am.Term("blocks.0.up", wave, 2.0, recompute=True),
        "input": am.Term("blocks.2.up:input", wave),
        "probe": am.Term("embed", wave, head=nn.Linear(WIDTH, 1), detach=True),
    }
    front = Front(kind, net, terms, measure_gradients=True)
    for seed in (1, 0):
        front.aux.after_optimizer_step()
        front.module.zero_grad()
        out, losses = front(batch(seed))
        (1024 * losses.combine(out.square().mean())).backward()

    out, sites = by_hand(reference, batch())
    last = {"many": "blocks.1", "changed in place": "blocks.0.up", "input": "blocks.2.up:input"}
    own = {
        "many": 0.15 * (wave(sites["blocks.0"]) + wave(sites["blocks.1"])),
        "changed in place": 2 * wave(sites["blocks.0.up"]),
        "input": wave(sites["blocks.2.up:input"]),
    }
    total = out.square().mean() + sum(own.values())
    expected = {n: stats_by_hand(own[n], total - own[n], sites[last[n]]) for n in own}
    assert front.aux.gradient_stats() == expected
    front.aux.after_optimizer_step()
    assert front.aux.gradient_stats() == expected
    (1024 * total).backward()
    assert_same_gradients(net.blocks, reference.blocks, rtol=1e-4, atol=1e-4)


def test_two_passes_with_one_backward_count_together():
    net = Net()
    aux = am.attach(net, {"t": am.Term("blocks.1", wave)}, measure_gradients=True)
    with aux.collect() as losses:
        out = torch.cat([net(batch(0)), net(5 * batch(1))])
    losses.combine(out.square().mean()).backward()
    out, sites = by_hand(net, torch.cat([batch(0), 5 * batch(1)]))
    site = sites["blocks.1"]
    assert aux.gradient_stats() == {"t": stats_by_hand(wave(site), out.square().mean(), site)}


@pytest.mark.parametrize("unit", [1e4, 1e-12])
def test_a_share_whose_first_gradient_is_out_of_the_range_of_float16(unit):
    net = Net()
    term = am.Term("blocks.1", lambda h: unit * wave(h.float()), head="head", gradient_share=0.2)
    aux, scaler = am.attach(net, {"t": term}), torch.amp.GradScaler("cpu", 2.0**12)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.0)
    for _ in range(12):
        with aux.collect() as losses, torch.autocast("cpu", torch.float16):
            out = net(batch())
        optimizer.zero_grad()
        scaler.scale(losses.combine(out.float().square().mean())).backward()
        scaler.step(optimizer)
        scaler.update()
        aux.after_optimizer_step()
    assert aux.gradient_stats()["t"].ratio == pytest.approx(0.2, rel=0.05)


def test_a_share_behind_a_head_of_zeros_says_that_it_is_off():
    head = nn.Linear(WIDTH, 1)
    nn.init.zeros_(head.weight)
    front, optimizer = shared("attach", head=head)
    for seed in range(5):
        step(front, optimizer, seed)
    with pytest.warns(UserWarning, match="'t' has trained nothing yet.*is 0"):
        step(front, optimizer, 5)


def test_stats_under_inductor():
    torch.compiler.reset()
    net = Net(2)
    model = am.WithAuxLosses(net, {"t": am.Term("blocks.1", wave)}, measure_gradients=True)
    out, losses = torch.compile(model)(batch())
    losses.combine(out.square().mean()).backward()
    out, sites = by_hand(net, batch())
    site = sites["blocks.1"]
    assert model.gradient_stats() == {"t": stats_by_hand(wave(site), out.square().mean(), site)}


def step(front, optimizer, seed, scale=1.0, micro_batches=1, main=lambda out: out.square().mean()):
    optimizer.zero_grad()
    front.aux.begin_step([{}] * micro_batches)
    for index in range(micro_batches):
        out, losses = front(batch(seed * micro_batches + index, size=16))
        (scale * losses.combine(main(out)) / micro_batches).backward()
    for parameter in front.module.parameters():
        if parameter.grad is not None:
            parameter.grad /= scale
    if scale != float("inf"):
        optimizer.step()
    front.aux.after_optimizer_step()
    return front.aux.gradient_stats()


def shared(kind, unit=1.0, depth=3, **options):
    torch.manual_seed(0)
    sites = f"blocks.{{0..{depth - 2}}}"
    options = {"head": "head", "count": "examples", "gradient_share": 0.3, **options}
    front = Front(kind, Net(depth), {"t": am.Term(sites, lambda h: unit * wave(h), **options)})
    return front, torch.optim.SGD(front.module.parameters(), lr=0.003)


@all_fronts
def test_a_share_trains_nothing_before_its_first_measurement(kind):
    front, _ = shared(kind, unit=1e3, head=[nn.Linear(WIDTH, WIDTH), "head"])
    net = front.module if front.is_attached else front.module.net
    torch.manual_seed(0)
    reference = Net()
    out, losses = front(batch())
    losses.combine(out.square().mean()).backward()
    reference(batch()).square().mean().backward()
    assert losses.total == 0
    assert_same_gradients(
        nn.ModuleList([net.embed, net.head]), nn.ModuleList([reference.embed, reference.head])
    )
    assert not any(parameter.grad.any() for parameter in front.aux.terms.parameters())
    front.aux.after_optimizer_step()
    out, losses = front(batch())
    losses.combine(out.square().mean()).backward()
    assert front.aux.gradient_stats()["t"].ratio == pytest.approx(0.3, rel=1e-3)


@eager_fronts
def test_a_share_on_a_dozen_sites_is_reached_whatever_the_unit_and_the_scale(kind):
    """The scale changes as a gradient scaler's does, and one step overflows."""
    results = []
    for unit, scales in ((1e-3, [1.0] * 8), (1e3, [2.0**n for n in range(8, 16)])):
        front, optimizer = shared(kind, unit, depth=13)
        ratios = []
        for seed in range(80):
            if seed == 5 and unit > 1:
                step(front, optimizer, 99, scale=float("inf"), micro_batches=2)
            ratios.append(step(front, optimizer, seed, scales[seed % 8], 2)["t"].ratio)
        assert statistics.median(ratios[40:]) == pytest.approx(0.3, rel=0.15)
        results.append(list(front.module.parameters()))
    assert_close(*results, rtol=1e-3, atol=1e-4)


@eager_fronts
def test_a_schedule_multiplies_the_share(kind):
    front, _ = shared(kind, schedule=am.Schedule(start=1, warmup=4))
    still = torch.optim.SGD(front.module.parameters(), lr=0.0)
    ratios = [step(front, still, 0)["t"].ratio for _ in range(7)]
    assert ratios == pytest.approx([0, 0, 0, 0.15, 0.225, 0.3, 0.3], rel=1e-3)


@eager_fronts
def test_a_share_resumes(kind):
    (whole, optimizer), (resumed, other_optimizer) = shared(kind), shared(kind)
    for seed in range(3):
        step(whole, optimizer, seed)
    resumed.module.load_state_dict(whole.module.state_dict())
    resumed.aux.load_state_dict(whole.aux.state_dict())
    for seed in range(3, 6):
        assert step(resumed, other_optimizer, seed) == step(whole, optimizer, seed)


@eager_fronts
def test_what_cannot_be_measured_raises(kind):
    front, optimizer = shared(kind)
    with pytest.raises(am.AccessError, match="no other gradient reaches its last site"):
        step(front, optimizer, 0, main=lambda out: out.detach().mean())
    with pytest.raises(am.AccessError, match="has a gradient_share, which sets its weight"):
        front.aux.set_weight("t", 1.0)

    front = Front(kind, Net(), {"t": am.Term("embed", wave)}, measure_gradients=True)
    out, losses = front(batch())
    out.sum().backward(retain_graph=True)
    losses.total.backward()
    with pytest.raises(am.AccessError, match="separate backward passes"):
        front.aux.gradient_stats()

    term = am.Term("embed", F.mse_loss, inputs=[{"site": "blocks.1"}], gradient_share=0.1)
    with pytest.raises(am.AccessError, match=r"through the input 'blocks\.1' too"):
        Front(kind, Net(), {"t": term})(batch())
    term.gradient_share = None
    front = Front(kind, Net(), {"t": term}, measure_gradients=True)
    with pytest.warns(UserWarning, match="can't be told from the rest"):
        out, losses = front(batch())
    losses.combine(out.sum()).backward()
    assert front.aux.gradient_stats() == {}
    with pytest.raises(am.AccessError, match="Pass measure_gradients=True"):
        Front(kind, Net(), {}).aux.gradient_stats()


def test_the_sums_over_a_large_site_are_precise():
    x = torch.randn(2**24, generator=torch.Generator().manual_seed(0)).requires_grad_()
    term = am.Term("0", torch.sum, weight=0.1)
    model = am.WithAuxLosses(nn.Sequential(nn.Tanh()), {"sum": term}, measure_gradients=True)
    out, aux = model(x)
    aux.combine((out * x.detach()).sum()).backward()
    expected = 0.1 * 2**12 / x.detach().double().norm().item()
    assert model.gradient_stats()["sum"].ratio == pytest.approx(expected, rel=2e-5)
