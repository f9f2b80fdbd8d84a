"""The library against the same work done by hand. Each case gives label -> ratios."""

import json
import subprocess
import sys
import timeit

import torch
from dump_cases import dump, dump_batches, dump_shards  # noqa: F401 - they are run by name.
from function_cases import attention, unselected  # noqa: F401
from monitor_cases import monitor  # noqa: F401
from step_cases import aux_losses, aux_losses_inductor, function_terms_inductor  # noqa: F401
from timing import interleave, ratios
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from trainer_cases import grpo_step, measured_gradients, mtp, recomputed_exits, trainer_step  # noqa: F401

import accessmix as am


def registration_off():
    class Layer(nn.Module, am.AccessMixin):
        def empty(self, name, tensor):
            return tensor

    names = {"layer": Layer(), "x": torch.ones(1)}
    timers = {
        m: timeit.Timer(f"layer.{m}('x', x)", globals=names)
        for m in ("empty", "register_accessible_tensor")
    }
    seconds = interleave({m: lambda t=t: t.timeit(100_000) for m, t in timers.items()}, rounds=31)
    return {"off": ratios(seconds["register_accessible_tensor"], seconds["empty"])}


@torch.no_grad()
def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    model, ids = GPT2LMHeadModel(GPT2Config()).eval(), torch.randint(50_000, (2, 128))

    def captured():
        with am.capture(model, "transformer.h.*") as run:
            model(ids)
        return list(run.values())

    assert_close(captured()[:-1], list(model(ids, output_hidden_states=True).hidden_states[1:-1]))
    seconds = interleave({"plain": lambda: model(ids), "ours": captured}, rounds=30)
    return {"time": ratios(seconds["ours"], seconds["plain"])}


def growth(make, small, rounds=15):
    """How many times longer ten times the work takes. The small work runs ten times in a round."""
    one, ten_times = make(small), make(10 * small)
    seconds = interleave({"small": lambda: [one() for _ in range(10)], "large": ten_times}, rounds)
    return [10 * ratio for ratio in ratios(seconds["large"], seconds["small"])]


def scaling():
    x = torch.ones(1)

    def captures(modules, selectors, calls):
        model = nn.Sequential(*(nn.Identity() for _ in range(modules)))

        @torch.no_grad()
        def run():
            with am.capture(model, selectors) as kept:
                for _ in range(calls):
                    model(x)
            assert sum(len(kept.calls(site)) for site in kept) >= calls

        return run

    def checkpointed(blocks):
        model = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(blocks)))

        def run():
            h = torch.ones(1, 1, 4, requires_grad=True)
            with am.capture(model, "*.0", grad=True) as kept:
                for block in model:
                    h = checkpoint(block, h, use_reentrant=False)
            h.sum().backward()
            assert len(kept.grad.stack()) == blocks

        return run

    return {
        "modules": growth(lambda n: captures(n, "**", 1), 1000),
        "sites": growth(lambda n: captures(n, [str(index) for index in range(n)], 1), 1000),
        "calls": growth(lambda n: captures(1, "0", n), 1000),
        "checkpointed blocks": growth(checkpointed, 100, rounds=9),
    }


def importing():
    script = "import torch, timeit; print(timeit.timeit('import accessmix', number=1))"
    return {
        "ms": [
            1e3 * float(subprocess.check_output([sys.executable, "-c", script])) for _ in range(7)
        ]
    }


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(0)
    print(json.dumps(globals()[sys.argv[1]]()))
