"""`python zero_one_rank_worker.py NAME`: a case that needs a process to itself."""

import socket
import sys

import pytest
import torch
from support import zero_runs as runs

import accessmix as am

SITE = "blocks.1/hidden"


def heads_outside_the_engine():
    for stage in (2, 3):
        engine = runs.engine_of(runs.Net(), stage, accumulation=1)
        term = am.Term(f"module.{SITE}", am.losses.L2(), head=runs.linear())
        with pytest.raises(am.AccessError, match="would never learn"):
            am.WithAuxLosses(engine, {"l2": term})(torch.ones(2, runs.WIDTH))


def another_version():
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


def imported_later(first):
    """The engine divides by the number of micro-batches, also a loss on a kept tensor."""
    net, x = runs.Net(), torch.ones(2, runs.WIDTH)
    reference = torch.autograd.grad(
        net.blocks[0].up(net.embed(x) * net.blocks[0].scale).sin().sum(), net.embed.bias
    )
    before = net.embed.bias.detach().clone()
    assert "deepspeed" not in sys.modules
    if first == "flag":
        am.AccessMixin.set_access_enabled(True)
    else:
        run = am.capture(net, "blocks.0/hidden").open()
    start()
    engine = runs.engine_of(net, 2, accumulation=2)
    for _ in range(2):
        engine(x)
        if first == "flag":
            kept = am.AccessMixin.get_module_registry(net)["blocks.0"]["hidden"]
        else:
            kept = run.calls("blocks.0/hidden")
        kept[-1].sum().backward()
        engine.step()
    torch.testing.assert_close(before - net.embed.bias, runs.RATE * reference[0])


def start():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    runs.start(port, rank=0, world_size=1)


if __name__ == "__main__":
    if sys.argv[1] in ("flag", "scope"):
        imported_later(sys.argv[1])
    else:
        start()
        globals()[sys.argv[1]]()
    print("passed")
