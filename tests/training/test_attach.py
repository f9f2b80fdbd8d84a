"""`attach`: the model stays itself, and only the passes that train count."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from safetensors.torch import save_file
from support.helpers import ROOT, WIDTH, Net, assert_same_gradients, batch, by_hand, leaves_no_trace
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import accessmix as am


def probe_term(head, **options):
    return {"probe": am.Term("blocks.1", am.losses.L2(), 0.5, head=head, **options)}


def attached(**options):
    net, head = Net(**options), nn.Linear(WIDTH, 2)
    reference = copy.deepcopy(nn.ModuleList([net, head]))
    return net, am.attach(net, probe_term(head)), reference


def term_by_hand(reference, x):
    out, sites = by_hand(reference[0], x)
    return out, reference[1](sites["blocks.1"]).square().mean()


@pytest.mark.parametrize("how", ["plain", "checkpoint", "reentrant", "around", "compiled"])
def test_gradients(how):
    net, aux, reference = attached(reentrant={"checkpoint": False, "reentrant": True}.get(how))
    run = net
    if how == "compiled":
        torch.compiler.reset()
        run = torch.compile(net, backend="aot_eager", fullgraph=True)
        run(batch())  # A graph from before the block must not be the one that runs in it.
    with aux.collect() as losses:
        x = batch().requires_grad_()
        out = checkpoint(net, x, use_reentrant=True) if how == "around" else run(x)
    losses.combine(out.sum()).backward()
    expected, value = term_by_hand(reference, batch())
    (expected.sum() + 0.5 * value).backward()
    assert_same_gradients(net, reference)
    assert_close((losses.parts, losses.total), ({"probe": value.detach()}, 0.5 * value))


def test_passes_with_gradients_are_averaged_and_others_add_nothing():
    net, aux, reference = attached()
    with aux.collect() as losses:
        with torch.no_grad():
            net(batch(5))
        net(batch(0))
        with am.paused():
            net(batch(6))
        assert_close(losses.parts["probe"], term_by_hand(reference, batch(0))[1])
        net(batch(1))
        with pytest.raises(RuntimeError, match="shapes"):
            net(torch.ones(1))
    expected = sum(term_by_hand(reference, batch(seed))[1] for seed in (0, 1)) / 2
    assert_close(losses.total, 0.5 * expected)


@pytest.mark.parametrize("compiled", [False, True])
def test_in_evaluation_the_passes_count_that_would_have_had_gradients(compiled):
    net, aux, reference = attached()
    torch.compiler.reset()
    run = torch.compile(net, backend="aot_eager", fullgraph=True) if compiled else net
    with leaves_no_trace(net), torch.no_grad(), aux.collect() as losses:
        torch.no_grad()(run)(batch(5))
        run(batch(0))
        with torch.inference_mode():
            net(batch(6))
        run(batch(1))
    expected = sum(term_by_hand(reference, batch(seed))[1] for seed in (0, 1)) / 2
    assert_close(losses.parts["probe"], expected.detach())


def test_a_block_with_no_pass_has_no_losses():
    net, aux, _ = attached()
    with aux.collect() as losses, torch.no_grad():
        net(batch())
    with pytest.raises(am.AccessError, match="no pass of the model ran"):
        losses.combine(torch.zeros(()))


def test_the_heads_are_parameters_and_no_sites():
    net = Net()
    keys, sites, size = (
        list(net.state_dict()),
        len(am.trace(net, batch())),
        len([*net.parameters()]),
    )
    head = nn.Linear(WIDTH, 2)
    aux = am.attach(net, probe_term(head))
    assert any(parameter is head.weight for parameter in net.parameters())
    assert [key for key in net.state_dict() if "_aux_losses" not in key] == keys
    assert_close(nn.Sequential(net).state_dict()["0._aux_losses.probe.head.weight"], head.weight)
    assert len(am.trace(net, batch())) == sites
    with am.capture(net, "**.<Linear>") as run, aux.collect():
        net(batch())
    assert not any("aux" in site for site in run)
    for assign in (False, True):
        net.load_state_dict(Net().state_dict(), strict=True, assign=assign)
    with pytest.raises(RuntimeError, match=r"Missing key.*head\.bias"):
        net.load_state_dict({k: v for k, v in net.state_dict().items() if k != "head.bias"})
    assert_close(pickle.loads(pickle.dumps(net)).state_dict(), net.state_dict())
    net.double().eval()
    assert (head.weight.dtype, head.training) == (torch.float64, False)
    aux.remove()
    aux.remove()
    assert len([*net.parameters()]) == size
    with pytest.raises(am.AccessError, match="have been removed"):
        aux.collect()


class RunsItsChildren(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(2, 2), nn.Tanh()

    def forward(self, x):
        for layer in self.children():
            x = layer(x)
        return x


@pytest.mark.parametrize(
    "make", [RunsItsChildren, lambda: nn.Sequential(nn.Sequential(nn.Linear(2, 2), nn.Tanh()))]
)
def test_the_heads_never_run_as_a_layer(make):
    model, x = make(), torch.ones(2)
    expected, keys = model(x), list(model.state_dict())
    aux = am.attach(model, {"t": am.Term(nn.Tanh, torch.sum, head=nn.LazyLinear(5))})
    aux.materialize(x)
    with aux.collect() as losses:
        assert_close(model(x), expected)
    assert_close(losses.total, aux.terms.t.head(expected).sum())
    assert len([*model.parameters()]) == 4
    aux.remove()
    assert list(model.state_dict()) == keys


def test_nothing_is_left_behind():
    net = Net()
    with leaves_no_trace(net):
        aux = am.attach(net, probe_term(nn.Linear(WIDTH, 2)), measure_gradients=True)
        with pytest.raises(KeyError), aux.collect():
            net(batch()), {}["missing"]
        with aux.collect() as losses:
            net(batch())
        aux.remove()
    gc.disable()
    try:
        total = weakref.ref(losses.total)
        del losses
        assert total() is None
    finally:
        gc.enable()


def test_heads_run_under_the_autocast_of_the_pass():
    net, aux, _ = attached()
    seen = []
    aux.terms.probe.head.register_forward_hook(lambda _, __, out: seen.append(out.dtype))
    with aux.collect(), torch.autocast("cpu", torch.bfloat16):
        net(batch())
    assert seen == [torch.bfloat16]


def test_heads_keep_their_values_on_the_way_through_the_meta_device():
    net, aux, reference = attached()
    net.to("meta").to_empty(device="cpu")
    assert_close(aux.terms.probe.head.state_dict(), reference[1].state_dict())


def test_schedules_advance_with_the_optimiser():
    net = Net()
    aux = am.attach(net, probe_term(None, schedule=am.Schedule(warmup=2)))
    factors = []
    for _ in range(3):
        aux.begin_step([{}, {}])
        for _ in range(2):
            with aux.collect() as losses:
                net(batch())
            factors.append((losses.total / losses.parts["probe"]).item())
        aux.after_optimizer_step()
    assert factors == [0, 0, 0.25, 0.25, 0.5, 0.5]


def test_an_eval_mode_that_nobody_chose_is_refused_if_it_leaves_terms_out():
    net = Net().eval()
    aux = am.attach(net, probe_term(None, training_only=True))
    with pytest.raises(am.AccessError, match="'probe' would be left out"):
        aux.collect()
    net.eval()
    with aux.collect() as losses:
        net(batch())
    assert (losses.parts, losses.total) == ({}, 0)


@pytest.mark.filterwarnings("ignore:.*single process")
def test_distributed_checkpoints(tmp_path):
    def make():
        net, aux, _ = attached()
        optimizer = torch.optim.Adam(net.parameters())
        with aux.collect() as losses:
            out = net(batch())
        losses.combine(out.sum()).backward()
        optimizer.step()
        model_state, optimizer_state = get_state_dict(net, optimizer)
        return net, optimizer, {"model": model_state, "optimizer": optimizer_state, "aux": aux}

    net, optimizer, state = make()
    state["aux"].set_step(7)
    dcp.save(state, checkpoint_id=tmp_path)
    other, other_optimizer, loaded = make()
    dcp.load(loaded, checkpoint_id=tmp_path)
    states = {"model_state_dict": loaded["model"], "optim_state_dict": loaded["optimizer"]}
    set_state_dict(other, other_optimizer, **states)
    assert_close(list(other.parameters()), list(net.parameters()))
    assert_close(other_optimizer.state_dict()["state"], optimizer.state_dict()["state"])
    assert loaded["aux"].step == 7


def test_a_file_that_does_not_fit_is_refused(tmp_path):
    _, aux, _ = attached()
    aux.save(tmp_path / "new/aux.safetensors")
    other = am.attach(Net(), {"other": am.Term("embed", F.relu, head=nn.Linear(WIDTH, 2))})
    with pytest.raises(am.AccessError, match="saved with other terms"):
        other.load(tmp_path / "new/aux.safetensors")
    save_file(aux.state_dict(), tmp_path / "plain.safetensors")
    with pytest.raises(am.AccessError, match=r"wasn't written by aux\.save"):
        aux.load(tmp_path / "plain.safetensors")
    with pytest.raises(am.AccessError, match="Can't read"):
        aux.load(ROOT / "README.md")
