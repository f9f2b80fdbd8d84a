"""DDP, FSDP2 and DTensors on two ranks: what the support table leaves out."""

import copy

import pytest
import torch
import torch.distributed as dist
from support.combinations import (
    ddp,
    fsdp,
    penalty,
)
from support.helpers import WIDTH, Net, assert_same_gradients, batch, by_hand
from support.ranks import on_ranks
from torch import nn
from torch.distributed._composable import replicate
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import accessmix as am

RANKS = 2
pytestmark = on_ranks(RANKS)


def wrapped_models():
    for wrap in (ddp(), fsdp):
        torch.manual_seed(0)
        net = Net()
        reference = copy.deepcopy(net)
        yield wrap(net, net), net, reference


def test_scope_on_the_bare_model():
    rank = dist.get_rank()
    for model, net, reference in wrapped_models():
        for _ in range(2):
            with am.capture(net.blocks[1].up, "") as run:
                model(batch(rank))
            penalty(run[""]).backward()
            for other in range(RANKS):
                (penalty(by_hand(reference, batch(other))[1]["blocks.1.up"]) / RANKS).backward()
            assert_same_gradients(net, reference)


def test_stop_lets_the_wrapper_finish():
    rank = dist.get_rank()
    for model, net, reference in wrapped_models():
        for _ in range(2):
            with am.capture(model, "blocks.0/hidden", stop=True) as run:
                model(batch(rank))
                raise AssertionError("the block went on")
            penalty(run["blocks.0/hidden"]).backward()
            for other in range(RANKS):
                (penalty(by_hand(reference, batch(other))[1]["blocks.0/hidden"]) / RANKS).backward()
            assert_same_gradients(net, reference)


def test_heads_stay_in_step():
    rank = dist.get_rank()
    torch.manual_seed(rank)
    late = am.Term("blocks.*", penalty, head=nn.LazyLinear(2), per_site=True, schedule={"start": 2})
    trained = am.WithAuxLosses(Net(), {"late": late}).materialize(batch())
    model = DistributedDataParallel(trained)
    first = nn.utils.parameters_to_vector(trained.terms.parameters()).detach().clone()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(5):
        optimizer.zero_grad()
        out, aux = model(batch(10 * step + rank))
        (penalty(out) if step == 0 else aux.combine(penalty(out))).backward()
        optimizer.step()
    both = am.gather(nn.utils.parameters_to_vector(trained.parameters()).detach()[None])
    assert torch.equal(both[0], both[1])
    assert not torch.equal(nn.utils.parameters_to_vector(trained.terms.parameters()), first)


def test_heads_outside_the_wrapper_are_refused():
    terms = {"deep": am.Term("blocks.0", penalty, head=nn.Linear(WIDTH, 2))}
    with pytest.raises(am.AccessError, match="drift apart"):
        am.WithAuxLosses(DistributedDataParallel(Net()), terms)
    net = Net()
    with pytest.raises(am.AccessError, match="drift apart"):
        am.WithAuxLosses(fsdp(net, net), terms)(batch())
    with pytest.raises(am.AccessError, match="drift apart"):
        am.WithAuxLosses(replicate(Net()), terms)
    model = am.WithAuxLosses(Net(), terms)
    with pytest.raises(am.AccessError, match="drift apart"):
        model.net = DistributedDataParallel(model.net)
    model.net.head = DistributedDataParallel(model.net.head)
    with pytest.raises(am.AccessError, match="drift apart"):
        model(batch())


def test_replicate_on_the_wrapper():
    rank = dist.get_rank()
    torch.manual_seed(0)
    net, head = Net(), nn.Linear(WIDTH, 2)
    reference = copy.deepcopy(nn.ModuleList([net, head]))
    model = replicate(am.WithAuxLosses(net, {"deep": am.Term("blocks.0", penalty, head=head)}))
    model(batch(rank))[1].total.backward()
    for other in range(RANKS):
        (
            penalty(reference[1](by_hand(reference[0], batch(other))[1]["blocks.0"])) / RANKS
        ).backward()
    assert_same_gradients(model, reference)


def test_a_sharded_block_that_ends_in_an_alias():
    """The monitor gives the Identity's output an alias, and the next layer changes it in place."""
    rank = dist.get_rank()
    torch.manual_seed(0)
    model = nn.Sequential(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Identity()), nn.ReLU(True))
    reference, mesh = copy.deepcopy(model), init_device_mesh("cpu", (RANKS,))
    fully_shard(model[0], mesh=mesh)
    with am.monitor(fully_shard(model, mesh=mesh)):
        penalty(model(batch(rank)[0])).backward()
    for other in range(RANKS):
        (penalty(reference(batch(other)[0])) / RANKS).backward()
    assert_same_gradients(model, reference)


def test_gather_gives_the_gradient_of_one_process():
    rank = dist.get_rank()
    torch.manual_seed(0)
    net = Net()
    reference = copy.deepcopy(net)
    model = DistributedDataParallel(net)
    batches = [batch(0, size=3), batch(1, size=5)]
    with am.capture(model, "blocks.1") as run:
        model(batches[rank])
    whole = by_hand(reference, torch.cat(batches))[1]["blocks.1"]
    gathered = am.gather(run["blocks.1"].transpose(0, 1), dim=1).transpose(0, 1)
    assert_close(gathered, whole)
    gathered.flatten(1).cov().square().sum().backward()
    whole.flatten(1).cov().square().sum().backward()
    assert_same_gradients(net, reference, rtol=1e-4, atol=1e-4)
    with pytest.raises(am.AccessError, match="differ only along dim 0"):
        am.gather(torch.ones(2, 2 + rank))


def test_a_dtensor_stays_one():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(WIDTH, 8))
    reference = copy.deepcopy(model)
    plan = {"0": ColwiseParallel(use_local_output=False)}
    parallelize_module(model, init_device_mesh("cpu", (RANKS,)), plan)
    with am.capture(model, "0", grad=True) as run, am.monitor(model) as monitor:
        with am.edit(model, {"0": lambda h: 2 * h}):
            model(batch())
    assert isinstance(run["0"], DTensor)
    expected = 2 * reference(batch())
    assert_close(run["0"].full_tensor(), expected)
    assert_close(monitor.series("0", "rms"), expected.detach().square().mean().sqrt()[None])
    penalty(run["0"].full_tensor()).backward()
    penalty(expected).backward()
    assert_same_gradients(model, reference)
    assert_close(run.grad["0"].full_tensor(), 2 * expected / expected.numel())


def test_monitor_and_dump_under_ddp(tmp_path):
    rank = dist.get_rank()
    torch.manual_seed(0)
    net = Net(reentrant=False)
    reference = copy.deepcopy(net)
    model = DistributedDataParallel(net)
    with am.monitor(model, "blocks.*") as monitor, am.dump(model, tmp_path / "dump", "blocks.1.up"):
        penalty(model(batch(rank))).backward()
    out, sites = by_hand(reference, batch(rank))
    penalty(out).backward()
    assert_close(monitor.series("blocks.1", "norm"), sites["blocks.1"].detach().norm()[None])
    assert_close(monitor.series("blocks.1", "norm", grad=True), sites["blocks.1"].grad.norm()[None])
    dist.barrier()
    expected = [by_hand(reference, batch(other))[1]["blocks.1.up"] for other in range(RANKS)]
    assert_close(am.load(tmp_path / "dump").calls("blocks.1.up"), expected)
    assert_close(am.load(tmp_path / "dump", rank=1)["blocks.1.up"], expected[1])
    with pytest.raises(am.AccessError, match="append=True"):
        am.dump(model, tmp_path / "dump", "blocks.1").open()
