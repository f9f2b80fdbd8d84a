"""The first FSDP, and sharded heads, on two ranks."""

import copy
import functools

import pytest
import torch
from support.combinations import bend, penalty
from support.fronts import Front, eager_fronts
from support.helpers import WIDTH, Block, Net, assert_same_gradients, batch, by_hand
from support.ranks import on_ranks
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.testing import assert_close

import accessmix as am

pytestmark = on_ranks(2)
SITE = "blocks.1/hidden"
REFUSED = functools.partial(pytest.raises, am.AccessError, match="under the first FullySharded")


def first_fsdp(model, blocks_too=False):
    policy = ModuleWrapPolicy([Block]) if blocks_too else None
    return FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=torch.device("cpu"))


def kept_tensor(sharded, how):
    """The output and the tensor at the site, from the flag or from a scope on the bare model."""
    if how == "scope":
        block = sharded.module.blocks[1]
        with am.capture(getattr(block, "module", block), "/hidden") as run:
            return sharded(batch()), run["/hidden"]
    am.AccessMixin.set_access_enabled(True)
    out = sharded(batch())
    (hidden,) = am.AccessMixin.get_module_registry(sharded)["blocks.1"]["hidden"]
    am.AccessMixin.reset_registry(sharded)
    return out, hidden


@pytest.mark.parametrize("how", ["flag", "scope"])
@pytest.mark.parametrize("blocks_too", [False, True])
def test_a_loss_without_the_output_is_refused(how, blocks_too):
    _, hidden = kept_tensor(first_fsdp(Net(), blocks_too), how)
    with REFUSED():
        penalty(hidden).backward()


@pytest.mark.parametrize("how", ["flag", "scope"])
@pytest.mark.parametrize("blocks_too", [False, True])
def test_a_loss_with_the_output_is_right(how, blocks_too):
    """The kept tensor is only read in evaluation and in the first step, and then trained on."""
    torch.manual_seed(0)
    net = Net()
    reference, sharded = copy.deepcopy(net), first_fsdp(net, blocks_too)
    optimizer = torch.optim.SGD([*sharded.parameters(), *reference.parameters()], lr=0.1)
    for step in range(3):
        out, hidden = kept_tensor(sharded, how)
        expected, sites = by_hand(reference, batch())
        assert_close(hidden, sites[SITE])
        for main, kept in ((out, hidden), (expected, sites[SITE])):
            (penalty(main) + penalty(kept) if step else penalty(main)).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert_close(sharded.state_dict(), reference.state_dict())
    assert_close(kept_tensor(sharded.eval(), how)[1], by_hand(reference, batch())[1][SITE])


def test_terms_are_right_only_inside_the_wrapper():
    with REFUSED():
        Front("attach", Net(), {"l2": am.Term(SITE, penalty)}, first_fsdp)(batch())
    torch.manual_seed(0)
    net, head = Net(), nn.Linear(WIDTH, 2)
    reference = copy.deepcopy(nn.ModuleList([net, head]))
    sharded = first_fsdp(am.WithAuxLosses(net, {"l2": am.Term(SITE, penalty, head=head)}))
    out, losses = sharded(batch())
    losses.combine(penalty(out)).backward()
    out, sites = by_hand(reference[0], batch())
    (penalty(out) + penalty(reference[1](sites[SITE]))).backward()
    torch.optim.SGD([*sharded.parameters(), *reference.parameters()], lr=1.0).step()
    weights = [each for key, each in sharded.state_dict().items() if not key.startswith("state.")]
    assert_close(weights, list(reference.state_dict().values()))


def test_edits_and_detached_tensors_are_right():
    torch.manual_seed(0)
    net = Net()
    reference, sharded = copy.deepcopy(net), first_fsdp(net, blocks_too=True)
    with am.edit(net, {SITE: bend}), am.capture(net, SITE, detach=True) as run:
        penalty(sharded(batch())).backward()
    torch.optim.SGD(sharded.parameters(), lr=1.0).step()
    out, sites = by_hand(reference, batch(), {SITE: bend})
    penalty(out).backward()
    torch.optim.SGD(reference.parameters(), lr=1.0).step()
    assert_close(run[SITE], sites[SITE])
    assert_close(sharded.state_dict(), reference.state_dict())


@eager_fronts
def test_a_sharded_head_learns_nothing_before_its_share_is_measured(kind):
    def shard(model):
        fully_shard(head)
        return fully_shard(model)

    torch.manual_seed(0)
    net, head = Net(), nn.Linear(WIDTH, 2)
    reference = copy.deepcopy(nn.ModuleList([net, head]))
    term = am.Term(SITE, am.losses.L2(), head=head, gradient_share=0.2)
    front = Front(kind, net, {"l2": term}, shard)
    out, losses = front(batch())
    losses.combine(penalty(out)).backward()
    penalty(by_hand(reference[0], batch())[0]).backward()
    assert_same_gradients(front.module, reference)
