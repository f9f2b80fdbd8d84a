"""`WithAuxLosses` and `attach` on two ranks, against one process with the whole batch."""

import contextlib
import copy
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support.fronts import Front, eager_fronts
from support.helpers import WIDTH, Net, assert_same_gradients, batch, by_hand
from support.ranks import on_ranks
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import accessmix as am

pytestmark = on_ranks(2)
SIZES = ((1, 5), (4, 2))  # For each rank, its micro-batches.


def parts(rank):
    return [batch(10 * rank + index, size) for index, size in enumerate(SIZES[rank])]


def sharded(model):
    for module in model.modules():
        if isinstance(module, am.AccessMixin):
            fully_shard(module)
    return fully_shard(model, reshard_after_forward=True)


WRAPPERS = {
    "ddp": DistributedDataParallel,
    "unused": lambda model: DistributedDataParallel(model, find_unused_parameters=True),
    "fsdp": sharded,
}


@eager_fronts
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_the_big_batch_and_its_share(kind, wrapper):
    """The second step has the weight that the big batch of the first has called for."""
    rank = dist.get_rank()
    torch.manual_seed(0)
    net, head = Net(), nn.Linear(WIDTH, 2)
    reference = copy.deepcopy(nn.ModuleList([net, head]))
    terms = {
        "shared": am.Term("blocks.1", am.losses.L2(), head=head, gradient_share=0.2),
        "output": am.Term("", am.losses.L1(), 0.1),
    }
    front = Front(kind, net, terms, WRAPPERS[wrapper], main_count="examples")
    for _ in range(2):
        front.module.zero_grad()
        front.aux.begin_step([{"x": x} for x in parts(rank)])
        for x in parts(rank):
            out, losses = front(x, x=x)
            (losses.combine(out.sin().mean()) / 2).backward()
        front.aux.after_optimizer_step()
    out, sites = by_hand(reference[0], torch.cat(parts(0) + parts(1)))
    rest, own = (
        out.sin().mean() + 0.1 * out.abs().mean(),
        reference[1](sites["blocks.1"]).square().mean(),
    )
    norms = [
        torch.autograd.grad(x, sites["blocks.1"], retain_graph=True)[0].norm() for x in (rest, own)
    ]
    (rest + 0.2 * norms[0] / norms[1] * own).backward()
    assert_same_gradients(front.module, reference)


@eager_fronts
@pytest.mark.parametrize("is_counted", [False, True])
def test_balance_over_the_ranks(kind, is_counted):
    rank = dist.get_rank()
    torch.manual_seed(0)
    net = Net()
    reference, x = copy.deepcopy(net), parts(rank)[0]
    term = am.Term("blocks.1.up", am.losses.LoadBalance(2, sync=True))
    front = Front(kind, net, {"balance": term}, DistributedDataParallel)
    if is_counted:
        front.aux.begin_step([{"x": x}])
    front(x, x=x)[1].total.backward()
    logits = by_hand(reference, torch.cat([parts(0)[0], parts(1)[0]]))[1]["blocks.1.up"]
    fractions = F.one_hot(logits.topk(2).indices, WIDTH).flatten(0, -2).float().mean(0)
    expected = WIDTH * (fractions * logits.softmax(-1).mean((0, 1))).sum()
    expected.backward()
    assert_same_gradients(net, reference)
    alone = term.loss(by_hand(reference, x)[1]["blocks.1.up"]).detach()
    dist.all_reduce(alone)
    assert_close(alone / 2, expected.detach())


class Chooses(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.sometimes = nn.Linear(2, 2), nn.Tanh()

    def forward(self, x):
        return self.sometimes(self.layer(x)) if dist.get_rank() else self.layer(x)


@eager_fronts
def test_a_head_that_is_idle_on_one_rank(kind):
    torch.manual_seed(0)
    net, head, x = Chooses(), nn.Linear(2, 1), torch.ones(2)
    term = am.Term("sometimes", torch.sum, head=head, optional=True)
    front = Front(kind, net, {"t": term}, DistributedDataParallel)
    for _ in range(2):
        head.zero_grad()
        out, losses = front(x)
        losses.combine(out.sum()).backward()
    assert_close(head.weight.grad[0], net.layer(x).tanh().detach() / 2)


def test_a_sharded_sequential():
    torch.manual_seed(0)
    net, head = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 2)), nn.Linear(WIDTH, 2)
    reference = copy.deepcopy(nn.ModuleList([net, head]))
    aux = am.attach(net, {"t": am.Term("0", am.losses.L2(), head=head)})
    for module in (*net, net):
        fully_shard(module)
    with aux.collect() as losses:
        out = net(batch())
    losses.combine(out.sin().mean()).backward()
    hidden = reference[0][0](batch())
    (reference[0][1](hidden).sin().mean() + reference[1](hidden).square().mean()).backward()
    assert_same_gradients(net, reference)


@eager_fronts
def test_ranks_with_other_numbers_of_micro_batches(kind):
    rank = dist.get_rank()
    torch.manual_seed(0)
    net, own = Net(), [parts(0), parts(1)[:1]]
    reference, terms = copy.deepcopy(net), {"l2": am.Term("blocks.1", am.losses.L2())}
    front = Front(kind, net, terms, DistributedDataParallel, main_count="examples")
    front.aux.begin_step([{"x": x} for x in own[rank]])
    for x in own[rank]:
        with contextlib.nullcontext() if x is own[rank][-1] else front.model.no_sync():
            out, losses = front(x, x=x)
            (losses.combine(out.sin().mean()) / len(own[rank])).backward()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*weighted only roughly")
        front.aux.after_optimizer_step()
    out, sites = by_hand(reference, torch.cat(own[0] + own[1]))
    (out.sin().mean() + sites["blocks.1"].square().mean()).backward()
    assert_same_gradients(net, reference)


def test_attaching_too_late_is_refused():
    def terms():
        return {"t": am.Term("embed", torch.mean, head=nn.Linear(WIDTH, 2))}

    with pytest.raises(am.AccessError, match="before you apply DistributedDataParallel"):
        am.attach(DistributedDataParallel(Net()), terms())
    model = DistributedDataParallel(Net())
    aux = am.attach(model.module, terms())
    with pytest.raises(am.AccessError, match="before you apply Distrib"), aux.collect():
        model(batch())
    with pytest.raises(am.AccessError, match="before you apply fully_shard"):
        am.attach(sharded(Net()), terms()).collect()
