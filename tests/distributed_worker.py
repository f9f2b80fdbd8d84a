"""Two gloo processes on loopback. `table` writes each combination's outcome; `others` asserts."""

import copy
import datetime
import json
import sys
import traceback
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support.combinations import (
    FEATURES,
    Setup,
    compile_blocks,
    compile_blocks_in_place,
    compile_whole,
    function_sites,
    outcome,
    penalty,
    then,
)
from support.helpers import WIDTH, Net, assert_same_gradients, batch, by_hand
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


def ddp(**options):
    return lambda model, net: DistributedDataParallel(model, **options)


def fsdp(model, net):
    mesh = init_device_mesh("cpu", (RANKS,))
    for block in net.blocks:
        fully_shard(block, mesh=mesh)
    return fully_shard(model, mesh=mesh)


SETUPS = {
    "DDP": Setup(ddp()),
    "DDP, auxiliary loss alone": Setup(ddp(), main=0),
    "DDP, `find_unused_parameters`, side branch": Setup(
        ddp(find_unused_parameters=True), side=True
    ),
    "DDP, `static_graph`, auxiliary loss alone": Setup(ddp(static_graph=True), main=0),
    "DDP, `no_sync`": Setup(ddp(), accumulate=True),
    "DDP, checkpoint, auxiliary loss alone": Setup(ddp(), reentrant=False, main=0),
    "DDP, reentrant checkpoint": Setup(ddp(), reentrant=True),
    "DDP, compile, auxiliary loss alone": Setup(then(compile_whole(), ddp()), main=0),
    "FSDP2": Setup(fsdp),
    "FSDP2, auxiliary loss alone": Setup(fsdp, main=0, sites=("blocks.1/hidden",)),
    "FSDP2, side branch": Setup(fsdp, side=True),
    "FSDP2, accumulation": Setup(fsdp, accumulate=True),
    "FSDP2, checkpoint, `block.compile()`": Setup(
        then(compile_blocks_in_place, fsdp), reentrant=False, side=True
    ),
    "FSDP2, checkpoint, compiled blocks, auxiliary loss alone": Setup(
        then(compile_blocks, fsdp), reentrant=False, main=0
    ),
    "function sites, DDP, auxiliary loss alone": function_sites(ddp(), main=0),
    "function sites, FSDP2, checkpoint": function_sites(fsdp, reentrant=False),
}


def table(rank, folder):
    results = {}
    for name, setup in SETUPS.items():
        for feature in FEATURES:
            try:
                # A static graph must not change after the first step.
                result = outcome(feature, setup, rank, RANKS, warm_up="static" not in name)
            except Exception:
                result = traceback.format_exc()
            results.setdefault(name, {})[feature] = result
    (folder / f"{rank}.json").write_text(json.dumps(results))


def wrapped_models():
    for wrap in (ddp(), fsdp):
        torch.manual_seed(0)
        net = Net()
        reference = copy.deepcopy(net)
        yield wrap(net, net), net, reference


def scope_on_the_bare_model(rank):
    for model, net, reference in wrapped_models():
        for _ in range(2):
            with am.capture(net.blocks[1].up, "") as run:
                model(batch(rank))
            penalty(run[""]).backward()
            for other in range(RANKS):
                (penalty(by_hand(reference, batch(other))[1]["blocks.1.up"]) / RANKS).backward()
            assert_same_gradients(net, reference)


def stop_lets_the_wrapper_finish(rank):
    for model, net, reference in wrapped_models():
        for _ in range(2):
            with am.capture(model, "blocks.0/hidden", stop=True) as run:
                model(batch(rank))
                raise AssertionError("the block went on")
            penalty(run["blocks.0/hidden"]).backward()
            for other in range(RANKS):
                (penalty(by_hand(reference, batch(other))[1]["blocks.0/hidden"]) / RANKS).backward()
            assert_same_gradients(net, reference)


def heads_stay_in_step(rank):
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


def heads_outside_the_wrapper_are_refused(rank):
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


def replicate_on_the_wrapper(rank):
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


def a_sharded_block_that_ends_in_an_alias(rank):
    """The monitor gives the Identity's output an alias, and the next layer changes it in place."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Identity()), nn.ReLU(True))
    reference, mesh = copy.deepcopy(model), init_device_mesh("cpu", (RANKS,))
    fully_shard(model[0], mesh=mesh)
    with am.monitor(fully_shard(model, mesh=mesh)):
        penalty(model(batch(rank)[0])).backward()
    for other in range(RANKS):
        (penalty(reference(batch(other)[0])) / RANKS).backward()
    assert_same_gradients(model, reference)


def gather_gives_the_gradient_of_one_process(rank):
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


def a_dtensor_stays_one(rank):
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


def monitor_and_dump_under_ddp(rank, folder):
    torch.manual_seed(0)
    net = Net(reentrant=False)
    reference = copy.deepcopy(net)
    model = DistributedDataParallel(net)
    with am.monitor(model, "blocks.*") as monitor, am.dump(model, folder / "dump", "blocks.1.up"):
        penalty(model(batch(rank))).backward()
    out, sites = by_hand(reference, batch(rank))
    penalty(out).backward()
    assert_close(monitor.series("blocks.1", "norm"), sites["blocks.1"].detach().norm()[None])
    assert_close(monitor.series("blocks.1", "norm", grad=True), sites["blocks.1"].grad.norm()[None])
    dist.barrier()
    expected = [by_hand(reference, batch(other))[1]["blocks.1.up"] for other in range(RANKS)]
    assert_close(am.load(folder / "dump").calls("blocks.1.up"), expected)
    assert_close(am.load(folder / "dump", rank=1)["blocks.1.up"], expected[1])
    with pytest.raises(am.AccessError, match="append=True"):
        am.dump(model, folder / "dump", "blocks.1").open()


def others(rank, folder):
    scope_on_the_bare_model(rank)
    stop_lets_the_wrapper_finish(rank)
    heads_stay_in_step(rank)
    heads_outside_the_wrapper_are_refused(rank)
    replicate_on_the_wrapper(rank)
    a_sharded_block_that_ends_in_an_alias(rank)
    gather_gives_the_gradient_of_one_process(rank)
    a_dtensor_stays_one(rank)
    monitor_and_dump_under_ddp(rank, folder)
    (folder / f"{rank}.done").touch()


def main(rank, job, folder):
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo",
        init_method=(folder / "store").as_uri(),
        rank=rank,
        world_size=RANKS,
        timeout=datetime.timedelta(seconds=120),
    )
    {"table": table, "others": others}[job](rank, folder)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.spawn(main, (sys.argv[1], Path(sys.argv[2]).resolve()), nprocs=RANKS)
