"""Copies to the CPU, mixed precision and stray tensors under DDP and FSDP2, on two ranks."""

import copy
import functools

import torch
import torch.distributed as dist
from support import rank_cases
from support.helpers import Net, assert_same_gradients, batch, by_hand
from support.imitated_gpu import late_copies
from support.rank_cases import DEVICE
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import accessmix as am
from accessmix import losses

SITE = "blocks.1/hidden"
BF16 = MixedPrecisionPolicy(param_dtype=torch.bfloat16)


def sharded(model, net=None, **options):
    mesh = init_device_mesh(DEVICE, (2,))
    for block in (model if net is None else net).blocks:
        fully_shard(block, mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


def own_batch():
    return batch(dist.get_rank()).to(DEVICE)


def a_loss_on_a_copy_on_the_cpu(wrap):
    net = Net().to(DEVICE)
    reference, model = copy.deepcopy(net), wrap(net)
    for _ in range(3):
        with late_copies(DEVICE), am.capture(model, SITE, convert_to_cpu=True) as run:
            model(own_batch())
        assert_close(run[SITE], by_hand(reference, own_batch())[1][SITE].cpu())
        run[SITE].square().sum().backward()
        for rank in range(2):
            (by_hand(reference, batch(rank).to(DEVICE))[1][SITE].square().sum() / 2).backward()
        assert_same_gradients(net, reference)


def fsdp_hooks_no_node_on_the_cpu():
    model = sharded(Net())
    with late_copies(DEVICE), am.capture(model, SITE, convert_to_cpu=True) as run:
        model(own_batch())
    assert not run[SITE]._backward_hooks
    run[SITE].sum().backward()
    assert model.blocks[1].up.weight.grad.full_tensor().any()


def given_floats_are_not_rounded():
    seen = []

    def loss(h, times):
        seen.append(times)
        return h.mean()

    net = Net()
    model = am.WithAuxLosses(net, {"own": am.Term(SITE, loss, inputs=["times"])})
    given = {"times": [torch.tensor([1001.0])]}
    sharded(model, net, mp_policy=BF16)(own_batch(), aux_inputs=given)[1].total.backward()
    assert_close(seen, [[torch.tensor([1001.0], device=DEVICE)]], rtol=0, atol=0)
    assert list(given) == ["times"]


def a_teacher_under_a_policy(dtype, inputs, attaches):
    """The teacher is left on the CPU, as `fully_shard` finds the student there too."""
    net, teacher, x = Net(), Net().to(dtype), own_batch()
    own = by_hand(copy.deepcopy(net).to(DEVICE, torch.bfloat16), x.bfloat16())[1][SITE]
    taught = by_hand(copy.deepcopy(teacher).to(DEVICE), x.to(dtype))[1][SITE]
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
    assert (teacher.head.weight.dtype, teacher.head.weight.device.type) == (dtype, DEVICE)


def ddp_finds_all_on_the_models_device():
    head = nn.LazyLinear(2)
    terms = {"l2": am.Term(SITE, losses.L2(), head=head, schedule={"warmup": 2})}
    trained = am.WithAuxLosses(Net().to(DEVICE), terms).materialize(own_batch())
    model = DistributedDataParallel(trained)
    for _ in range(2):
        model(own_batch())[1].total.backward()
        torch.optim.SGD(model.parameters(), lr=0).step()
    assert_close(trained.step, torch.tensor(2, device=DEVICE))
    both = am.gather(head.weight.grad[None])
    assert both.any()
    assert_close(both[0], both[1])


def cases():
    found = {}
    for option in ("find_unused_parameters", "static_graph"):
        wrap = functools.partial(DistributedDataParallel, **{option: True})
        found[f"copy, DDP, {option}"] = functools.partial(a_loss_on_a_copy_on_the_cpu, wrap)
    found["copy, FSDP2"] = functools.partial(a_loss_on_a_copy_on_the_cpu, sharded)
    for dtype in (torch.float32, torch.bfloat16):
        for inputs in (None, ["clean"]):
            for attaches in (False, True):
                case = functools.partial(a_teacher_under_a_policy, dtype, inputs, attaches)
                found[f"teacher, {dtype}, inputs={inputs}, attach={attaches}"] = case
    return found | {
        case.__name__: case
        for case in (
            fsdp_hooks_no_node_on_the_cpu,
            given_floats_are_not_rounded,
            ddp_finds_all_on_the_models_device,
        )
    }


if __name__ == "__main__":
    rank_cases.main(cases, ranks=2)
