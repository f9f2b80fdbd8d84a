"""`torchrun --nproc-per-node=2 sharding_worker.py FOLDER`: the first FSDP, and sharded heads."""

import copy
import functools
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from combinations import bend, penalty
from fronts import EAGER, Front
from helpers import WIDTH, Block, Net, assert_same_gradients, batch, by_hand
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.testing import assert_close

import accessmix as am

SITE = "blocks.1/hidden"
REFUSED = functools.partial(pytest.raises, am.AccessError, match="under the first FullySharded")


def first_fsdp(model, blocks_too=False):
    policy = ModuleWrapPolicy([Block]) if blocks_too else None
    return FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=torch.device("cpu"))


def a_kept_graph_is_refused():
    net = Net()
    sharded = first_fsdp(net)
    with REFUSED(), am.capture(net, SITE):
        sharded(batch())
    net = Net()
    sharded = first_fsdp(net, blocks_too=True)
    with REFUSED(), am.capture(net.blocks[1].module, "up"):
        sharded(batch())
    with REFUSED():
        Front("attach", Net(), {"l2": am.Term(SITE, penalty)}, first_fsdp)(batch())
    for blocks_too in (False, True):
        am.AccessMixin.set_access_enabled(True)
        with REFUSED():
            first_fsdp(Net(), blocks_too)(batch())
        am.AccessMixin.set_access_enabled(False)


def edits_and_detached_tensors_are_right():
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


def a_sharded_head_learns_nothing_before_its_share_is_measured(kind):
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


if __name__ == "__main__":
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    a_kept_graph_is_refused()
    edits_and_detached_tensors_are_right()
    for kind in EAGER:
        a_sharded_head_learns_nothing_before_its_share_is_measured(kind)
    Path(sys.argv[1], f"{dist.get_rank()}.done").touch()
    dist.barrier()
    dist.destroy_process_group()
