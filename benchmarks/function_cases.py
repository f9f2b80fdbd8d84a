"""The cost of function sites. Run it alone, with the names of some cases or of none.

Each case gives label -> measurements. `nnsight` needs a Python that has requirements-peers.txt.
"""

import sys

import torch
from timing import added, interleave, ratios, spread
from torch import nn

ROUNDS = 20
ATTENTION = "h.*.attn@attention"


def gpt2_and_tokens(*implementations):
    """The models share their weights, and have no head, which would only dilute the costs."""
    from transformers import GPT2Config, GPT2Model

    torch.manual_seed(0)
    configs = [GPT2Config(attn_implementation=name, use_cache=False) for name in implementations]
    models = [GPT2Model(config).eval() for config in configs]
    for model in models[1:]:
        model.load_state_dict(models[0].state_dict(), assign=True)
    return *models, torch.randint(50_000, (2, 128))


def against_plain_and_eager(fused, eager, ids, queries, weights):
    def with_output_attentions():
        return eager(ids, output_attentions=True).attentions

    assert [query.shape for query in queries()] == [(2, 12, 128, 64)] * 12
    torch.testing.assert_close(tuple(weights()), with_output_attentions(), rtol=1e-3, atol=1e-5)
    contenders = {"plain": lambda: fused(ids), "queries": queries}
    contenders |= {"eager": with_output_attentions, "weights": weights}
    seconds = interleave(contenders, ROUNDS)
    return {
        "queries": ratios(seconds["queries"], seconds["plain"]),
        "weights": ratios(seconds["weights"], seconds["eager"]),
    }


def attention():
    """Every layer's queries against a plain pass, and its weights against eager attention."""
    import accessmix as am

    fused, eager, ids = gpt2_and_tokens("sdpa", "eager")

    def capture(selector):
        with am.capture(fused, ATTENTION + selector) as run:
            fused(ids)
        return list(run.values())

    with torch.no_grad():
        return against_plain_and_eager(
            fused, eager, ids, lambda: capture(":input.query"), lambda: capture("/weights")
        )


def nnsight():
    """The same with `.source`. It can't see into the kernel, so weights need eager attention."""
    from nnsight import NNsight

    fused, eager, fused_twin, eager_twin, ids = gpt2_and_tokens(*["sdpa", "eager"] * 2)
    with_kernel, without = NNsight(fused_twin), NNsight(eager_twin)

    def queries():
        kept = []
        with with_kernel.trace(ids):
            for block in with_kernel.h:
                kept.append(block.attn.source.attention_interface_1.inputs[0][1])
        return kept

    def weights():
        kept = []
        with without.trace(ids):
            for block in without.h:
                kept.append(block.attn.source.attention_interface_1.output[1])
        return kept

    with torch.no_grad():
        return against_plain_and_eager(fused, eager, ids, queries, weights)


class Adds(nn.Module):
    def forward(self, x):
        for _ in range(100):
            x = x + x
        return x


def unselected():
    """Tiny operations, on which any cost shows: beside a module with a function site, and in it."""
    import accessmix as am

    plain, beside, watched = Adds(), Adds(), Adds()
    x = torch.zeros(4)
    with am.capture(nn.Sequential(beside, watched), "1@softmax", strict=False):
        modules = {"plain": plain, "beside": beside, "watched": watched}
        seconds = interleave({n: lambda m=m: m(x) for n, m in modules.items()}, 101, repeats=5)
    return {
        "time": ratios(seconds["beside"], seconds["plain"]),
        "microseconds": [1e6 * each / 100 for each in added(seconds, "watched")],
    }


if __name__ == "__main__":
    torch.set_num_threads(1)
    for case in sys.argv[1:] or ("attention", "unselected"):
        for label, values in globals()[case]().items():
            print("{}, {}: {:.3f} ({:.3f} to {:.3f})".format(case, label, *spread(values)))
