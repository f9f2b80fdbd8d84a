"""Some of `random_steps` on two ranks."""

import functools

import torch.distributed as dist
from support import random_steps, rank_cases
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel


def sharded(model):
    for module in [each for each in model.modules() if isinstance(each, nn.ModuleList)]:
        for block in [each for each in module if hasattr(each, "self_attn")]:
            fully_shard(block)
    return fully_shard(model)


WRAPPERS = {
    "ddp": functools.partial(DistributedDataParallel, find_unused_parameters=True),
    "fsdp2": sharded,
}


def case(seed, front, wrapper):
    drawn = random_steps.draw(seed, ranks=2)
    random_steps.check(drawn, front, dist.get_rank(), WRAPPERS[wrapper])


def cases():
    return {
        f"{seed} {front} {wrapper}": functools.partial(case, seed, front, wrapper)
        for seed in range(100, 110)
        for front in ("module", "attach")
        for wrapper in WRAPPERS
    }


if __name__ == "__main__":
    rank_cases.main(cases, ranks=2)
