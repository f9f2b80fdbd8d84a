"""The monitor on every leaf of ResNet-18, against a plain step. Each case gives label -> ratios.

Run one alone with `python benchmarks/monitor_cases.py monitor`.
"""

import json
import sys

import torch
import torch.nn.functional as F
from timing import interleave, ratios
from torch.testing import assert_close

import accessmix as am


def _resnet18():
    """The model, and a function that trains it for one step and returns the logits."""
    from transformers import ResNetConfig, ResNetForImageClassification

    sizes = {"depths": [2, 2, 2, 2], "hidden_sizes": [64, 128, 256, 512], "layer_type": "basic"}
    model = ResNetForImageClassification(ResNetConfig(**sizes, num_labels=1000)).train()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9)
    x, y = torch.randn(4, 3, 224, 224), torch.randint(1000, (4,))

    def step():
        optimizer.zero_grad()
        logits = model(x).logits
        F.cross_entropy(logits, y).backward()
        optimizer.step()
        return logits

    return model, step


def _against_plain(steps, rounds, **options):
    model, step = _resnet18()

    def plain():
        return [step() for _ in range(steps)]

    def monitored():
        with am.monitor(model, **options) as mon:
            logits = plain()
        assert_close(mon.series("classifier.1", "norm")[0], logits[0].norm())

    seconds = interleave({"plain": plain, "ours": monitored}, rounds)
    return ratios(seconds["ours"], seconds["plain"])


def monitor():
    return {
        "every=1": _against_plain(1, 90),
        "kept open": _against_plain(4, 20),
        "every=10": _against_plain(10, 8, every=10),
    }


def monitor_options():
    """What the options that are off by default cost."""
    return {
        option: _against_plain(1, 10, **{option: True})
        for option in ("parameters", "locate_nonfinite")
    }


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(0)
    print(json.dumps(globals()[sys.argv[1]]()))
