"""Training under DeepSpeed on two gloo ranks, beside one process that has the whole model."""

import copy
import importlib.util
import logging
import os

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import accessmix as am

needs_deepspeed = pytest.mark.skipif(
    importlib.util.find_spec("deepspeed") is None, reason="`make test-deepspeed` runs it"
)
WIDTH, RATE = 6, 0.1
STEPS = 4  # ZeRO-3 records the order of the modules first, and fetches ahead from the third pass.


class Block(nn.Module, am.AccessMixin):
    """It uses a parameter of its own before its sites, which ZeRO-3 frees after its call."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.rand(WIDTH) + 0.5)
        self.up, self.down = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        hidden = self.register_accessible_tensor("hidden", self.up(x * self.scale).sin())
        return x + self.down(hidden).tanh()


class Net(nn.Module):
    def __init__(self, seed=0, run_block=lambda block, x: block(x)):
        super().__init__()
        torch.manual_seed(seed)
        self.embed = nn.Linear(WIDTH, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(3))
        self.norm, self.out = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3)
        self.run_block = run_block

    def forward(self, x):
        x = self.embed(x)
        for block in self.blocks:
            x = self.run_block(block, x)
        return self.out(self.norm(x))


def by_hand(net, x, edit=lambda hidden: hidden):
    """The output and the sites of a `Net`, with `edit` at blocks.1/hidden."""
    sites, x = {}, net.embed(x)
    for index, block in enumerate(net.blocks):
        scaled = sites[f"blocks.{index}@mul"] = x * block.scale
        hidden = block.up(scaled).sin()
        hidden = sites[f"blocks.{index}/hidden"] = edit(hidden) if index == 1 else hidden
        x = sites[f"blocks.{index}"] = x + block.down(hidden).tanh()
    sites[""] = net.out(net.norm(x))
    return sites[""], sites


def linear(width=3):
    torch.manual_seed(7)
    return nn.Linear(WIDTH, width)


def micro_batches(step, rank, count=2):
    """They differ in size, so a wrong weight shows."""
    generator = torch.Generator().manual_seed(10 * step + rank)
    sizes = ((1, 5), (4, 2))[rank][:count]
    return [
        {
            "x": torch.randn(n, WIDTH, generator=generator),
            "y": torch.randint(3, (n,), generator=generator),
        }
        for n in sizes
    ]


def whole_batch(step):
    parts = micro_batches(step, 0) + micro_batches(step, 1)
    return [torch.cat([part[key] for part in parts]) for key in ("x", "y")]


def config(stage, accumulation=2, **more):
    # With these thresholds, ZeRO-3 frees even the smallest parameter after each use.
    zero = {"stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0}
    zero |= {"stage3_prefetch_bucket_size": 50, "reduce_bucket_size": 100}
    return {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": accumulation,
        "gradient_clipping": 0.0,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {"stage": stage, "allgather_bucket_size": 1000, **zero},
        **more,
    }


def engine_of(model, stage, optimizer=None, **options):
    import deepspeed

    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=RATE)
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config(stage, **options))[
        0
    ]


def partitioned(build, **options):
    import deepspeed

    with deepspeed.zero.Init(config_dict_or_path=config(3, train_batch_size=4, **options)):
        return build()


def values(*modules):
    import deepspeed

    # Attached heads come where they are named, and not as a part of the model.
    named = [pair for module in modules for pair in module.named_parameters()]
    parameters = [parameter for name, parameter in named if "_aux_losses" not in name]
    with deepspeed.zero.GatheredParameters(parameters):
        return [parameter.detach().clone() for parameter in parameters]


def plain_copy(module, like):
    """`like`, with the values of a module that may be partitioned."""
    for parameter, value in zip(like.parameters(), values(module), strict=True):
        parameter.data = value
    return like


class Reference:
    def __init__(self, *modules):
        self.modules = copy.deepcopy(nn.ModuleList(modules))
        self.start = values(*self.modules)

    def step(self, loss):
        loss.backward()
        torch.optim.SGD(self.modules.parameters(), lr=RATE).step()
        self.modules.zero_grad()

    def assert_same(self, *modules, tolerance=1e-4):
        """It compares how far each parameter has moved."""
        moved, expected = (
            [now.float() - then for now, then in zip(values(*each), self.start, strict=True)]
            for each in (modules, self.modules)
        )
        largest = max(change.abs().max().item() for change in expected)
        assert largest > 1e-3
        assert_close(moved, expected, rtol=0, atol=tolerance * largest)


def cross_entropy(logits, y):
    return F.cross_entropy(logits.float(), y)


def start():
    """The `setup` of ranks that use DeepSpeed."""
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
    # This optional extension would have to be compiled first. Without it, gloo does all the work.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
