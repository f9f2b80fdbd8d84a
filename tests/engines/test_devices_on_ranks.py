"""Copies to the CPU, mixed precision and stray tensors under DDP and FSDP2, on two ranks."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
from support.helpers import Net, assert_same_gradients, batch, by_hand
from support.imitated_gpu import late_copies
from support.ranks import on_ranks, rank_device
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import accessmix as am
from accessmix import losses

SITE = "blocks.1/hidden"
BF16 = MixedPrecisionPolicy(param_dtype=torch.bfloat16)
pytestmark = pytest.mark.parametrize(
    "device", [pytest.param(each, marks=on_ranks(2, device=each)) for each in ("cpu", "cuda")]
)


def sharded(model, net=None, **options):
    mesh = init_device_mesh(rank_device(), (2,))
    for block in (model if net is None else net).blocks:
        fully_shard(block, mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


def own_batch():
    return batch(dist.get_rank()).to(rank_device())


WRAPPERS = {
    "DDP, find_unused_parameters": functools.partial(
        DistributedDataParallel, find_unused_parameters=True
    ),
    "DDP, static_graph": functools.partial(DistributedDataParallel, static_graph=True),
    "FSDP2": sharded,
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_loss_on_a_copy_on_the_cpu(device, wrapper):
    net = Net().to(device)
    reference, model = copy.deepcopy(net), WRAPPERS[wrapper](net)
    for _ in range(3):
        with late_copies(device), am.capture(model, SITE, convert_to_cpu=True) as run:
            model(own_batch())
        assert_close(run[SITE], by_hand(reference, own_batch())[1][SITE].cpu())
        run[SITE].square().sum().backward()
        for rank in range(2):
            (by_hand(reference, batch(rank).to(device))[1][SITE].square().sum() / 2).backward()
        assert_same_gradients(net, reference)


def test_fsdp_hooks_no_node_on_the_cpu(device):
    model = sharded(Net())
    with late_copies(device), am.capture(model, SITE, convert_to_cpu=True) as run:
        model(own_batch())
    assert not run[SITE]._backward_hooks
    run[SITE].sum().backward()
    assert model.blocks[1].up.weight.grad.full_tensor().any()


def test_given_floats_are_not_rounded(device):
    seen = []

    def loss(h, times):
        seen.append(times)
        return h.mean()

    net = Net()
    model = am.WithAuxLosses(net, {"own": am.Term(SITE, loss, inputs=["times"])})
    given = {"times": [torch.tensor([1001.0])]}
    sharded(model, net, mp_policy=BF16)(own_batch(), aux_inputs=given)[1].total.backward()
    assert_close(seen, [[torch.tensor([1001.0], device=device)]], rtol=0, atol=0)
    assert list(given) == ["times"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("inputs", [None, ["clean"]], ids=str)
@pytest.mark.parametrize("attaches", [False, True])
def test_a_teacher_under_a_policy(device, dtype, inputs, attaches):
    """The teacher is left on the CPU, as `fully_shard` finds the student there too."""
    net, teacher, x = Net(), Net().to(dtype), own_batch()
    own = by_hand(copy.deepcopy(net).to(device, torch.bfloat16), x.bfloat16())[1][SITE]
    taught = by_hand(copy.deepcopy(teacher).to(device), x.to(dtype))[1][SITE]
    terms = {"hint": am.Term(SITE, losses.Hint(), inputs=[{"teacher": SITE}])}
    options = {"teacher": am.Teacher(teacher, inputs=inputs)}
    if attaches:
        aux = am.attach(net, terms, **options)
        with aux.collect(clean=x) as found:
            sharded(net, mp_policy=BF16)(x)
    else:
        model = sharded(am.WithAuxLosses(net, terms, **options), net, mp_policy=BF16)
        found = model(x, aux_inputs={"clean": x})[1]
    found.total.backward()
    assert_close(found.total, (own.float() - taught.float()).square().mean(), rtol=1e-2, atol=0)
    assert (teacher.head.weight.dtype, teacher.head.weight.device.type) == (dtype, device)


def test_ddp_finds_all_on_the_models_device(device):
    head = nn.LazyLinear(2)
    terms = {"l2": am.Term(SITE, losses.L2(), head=head, schedule={"warmup": 2})}
    trained = am.WithAuxLosses(Net().to(device), terms).materialize(own_batch())
    model = DistributedDataParallel(trained)
    for _ in range(2):
        model(own_batch())[1].total.backward()
        torch.optim.SGD(model.parameters(), lr=0).step()
    assert_close(trained.step, torch.tensor(2, device=device))
    both = am.gather(head.weight.grad[None])
    assert both.any()
    assert_close(both[0], both[1])
