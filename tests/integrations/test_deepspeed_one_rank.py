"""DeepSpeed on one rank: refusals, another version, and a late import."""

import pytest
import torch
from support import zero_runs as runs
from support.helpers import ROOT, Net, run_python
from support.ranks import on_ranks

import accessmix as am

SITE = "blocks.1/hidden"
pytestmark = runs.needs_deepspeed


@on_ranks(1, setup=runs.start)
def test_heads_outside_the_engine():
    for stage in (2, 3):
        engine = runs.engine_of(runs.Net(), stage, accumulation=1)
        term = am.Term(f"module.{SITE}", am.losses.L2(), head=runs.linear())
        with pytest.raises(am.AccessError, match="would never learn"):
            am.WithAuxLosses(engine, {"l2": term})(torch.ones(2, runs.WIDTH))


@on_ranks(1, fresh=True, setup=runs.start)
def test_another_version():
    """It lacks a function that the library patches, which is looked up once in a process."""
    import deepspeed
    from deepspeed.runtime.zero.parameter_offload import DeepSpeedZeRoOffload

    del DeepSpeedZeRoOffload.pre_sub_module_forward_function
    net, x = runs.Net(), torch.ones(2, runs.WIDTH)
    reference, engine = runs.Reference(net), runs.engine_of(net, 2, accumulation=1)

    def losses(model):
        with am.capture(model, SITE) as run:
            return model(x).mean(), run[SITE].mean()

    deepspeed.__version__ = "0.16.9"
    reference.step(sum(losses(reference.modules[0])))
    engine.backward(sum(losses(engine)))
    engine.step()
    reference.assert_same(net)
    alone = losses(engine)[1]
    deepspeed.__version__ = "1.0.0"
    for loss in (alone, sum(losses(engine))):
        with pytest.raises(am.AccessError, match="pre_sub_module_forward_function"):
            loss.backward()


IMPORTED_LATER = """
import os, sys, torch, torch.distributed as dist, accessmix as am
from support import zero_runs as runs

net, x = runs.Net(), torch.ones(2, runs.WIDTH)
reference = torch.autograd.grad(
    net.blocks[0].up(net.embed(x) * net.blocks[0].scale).sin().sum(), net.embed.bias
)
before = net.embed.bias.detach().clone()
assert "deepspeed" not in sys.modules
if sys.argv[1] == "flag":
    am.AccessMixin.set_access_enabled(True)
else:
    run = am.capture(net, "blocks.0/hidden").open()
os.environ |= {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
runs.start()
engine = runs.engine_of(net, 2, accumulation=2)
for _ in range(2):
    engine(x)
    if sys.argv[1] == "flag":
        kept = am.AccessMixin.get_module_registry(net)["blocks.0"]["hidden"]
    else:
        kept = run.calls("blocks.0/hidden")
    kept[-1].sum().backward()
    engine.step()
torch.testing.assert_close(before - net.embed.bias, runs.RATE * reference[0])
"""


@pytest.mark.parametrize("first", ["flag", "scope"])
def test_deepspeed_is_imported_later(first):
    """The engine divides by the number of micro-batches, also a loss on a kept tensor."""
    run_python("-c", IMPORTED_LATER, first, cwd=ROOT / "tests")


def test_lightnings_strategy_is_refused():
    import lightning as L

    from accessmix.integrations.lightning import add_aux_losses

    trainer = L.Trainer(accelerator="cpu", strategy="deepspeed_stage_2", logger=False)
    with pytest.raises(am.AccessError, match="but not under DeepSpeedStrategy"):
        add_aux_losses(trainer, Net(), {})
