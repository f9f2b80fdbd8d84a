"""The cost of dumps. Each case gives label -> measurements.

`python benchmarks/dump_cases.py dump_batches` runs one case alone.
"""

import os
import resource
import sys
import tempfile
import timeit
from functools import partial
from pathlib import Path

import numpy as np
import torch
from timing import interleave, ratios, spread
from torch import nn

import accessmix as am


def dump():
    model, x, passes = nn.Sequential(nn.Identity()), torch.randn(2**20), 1193  # 4 MiB each: 5 GB.

    def plain(folder):
        with open(folder / "plain", "wb") as file:
            for _ in range(passes):
                file.write(model(x).numpy().data)

    def sync(folder):
        with open(folder / "plain", "r+b") as file:
            os.fsync(file.fileno())

    def ours(folder, passes=passes):
        with am.dump(model, folder, "0"):
            for _ in range(passes):
                model(x)

    def check(folder):
        rows = am.load(folder).dataset("0", dims=0)
        assert len(rows) == passes
        assert torch.equal(rows[-1], x)

    def timed(*steps):
        """The seconds for each step, in one new folder."""
        with tempfile.TemporaryDirectory() as folder:
            os.sync()
            return {step: timeit.timeit(partial(step, Path(folder)), number=1) for step in steps}

    def peak():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024

    timed(partial(ours, passes=1), lambda folder: am.load(folder).dataset("0", dims=0)[-1])
    before = peak()
    rounds = [timed(plain, sync) | timed(ours, check) for _ in range(5)]
    return {
        "rate": [seconds[plain] / seconds[ours] for seconds in rounds],
        "rate, synced": [(seconds[plain] + seconds[sync]) / seconds[ours] for seconds in rounds],
        "MiB": [peak() - before],
    }


def dump_shards():
    """The time for 2,000 shards against that for 200."""
    model, x = nn.Sequential(nn.Identity()), torch.ones(4)

    def write(folder, shards):
        with am.dump(model, folder, "0") as scope:
            for _ in range(shards):
                model(x)
                scope.flush()

    def load(folder, shards):
        assert len(am.load(folder).calls("0")) == shards

    def seconds(shards):
        with tempfile.TemporaryDirectory() as folder:
            return {
                "writing": timeit.timeit(lambda: write(folder, shards), number=1),
                "loading": min(timeit.repeat(lambda: load(folder, shards), number=1, repeat=3)),
            }

    seconds(10)
    rounds = [(seconds(200), seconds(2000)) for _ in range(5)]
    return {
        work: [large[work] / small[work] for small, large in rounds]
        for work in ("writing", "loading")
    }


def dump_batches():
    """An epoch of shuffled batches against a NumPy memory map, with both in the page cache.

    Each epoch opens its files anew, and gives tensors of activations and their token ids.
    """
    calls, rows, width, size = 250, 4000, 768, 4096  # A million tokens in float16: 1.5 GB.
    model, total = nn.Embedding(50_000, width, dtype=torch.float16), calls * rows
    ids = torch.randint(50_000, (calls, rows))

    def check(batches):
        seen = 0
        for acts, tokens in batches:
            assert torch.equal(acts[-1], model.weight[tokens[-1]])
            seen += len(acts)
        assert seen == total

    def ours():
        batches = am.load(folder / "dump").batches("", ":input", size=size, shuffle=True)
        check((batch[""], batch[":input"]) for batch in batches)

    def memory_map():
        acts = np.memmap(folder / "acts", np.float16, "r", shape=(total, width))
        tokens = np.memmap(folder / "ids", np.int64, "r")
        order = np.random.default_rng(0).permutation(total)
        chosen = (order[start : start + size] for start in range(0, total, size))
        check((torch.from_numpy(acts[each]), torch.from_numpy(tokens[each])) for each in chosen)

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        dumped = am.dump_batches(model, ids, folder / "dump", "", ":input", progress=False)
        with open(folder / "acts", "wb") as file:
            for batch in dumped.batches("", size=rows):
                file.write(batch[""].numpy().data)
        ids.numpy().tofile(folder / "ids")
        os.sync()
        seconds = interleave({"ours": ours, "memory map": memory_map}, rounds=9)
    return {
        "rate": ratios(seconds["memory map"], seconds["ours"]),
        "tokens": [total / each / 1e6 for each in seconds["ours"]],
        "tokens, memory map": [total / each / 1e6 for each in seconds["memory map"]],
    }


if __name__ == "__main__":
    for case in sys.argv[1:] or ("dump", "dump_shards", "dump_batches"):
        for label, values in globals()[case]().items():
            print("{}, {}: {:.3g} ({:.3g} to {:.3g})".format(case, label, *spread(values)))
