"""A resumed dump is the dump that one run would have made, or the resume is refused."""

import contextlib
import functools
import json
import operator
import shutil
import signal
import sys
import warnings

import numpy as np
import pytest
import torch
import torch.distributed as dist
from support.helpers import ROOT, run_python
from support.ranks import run_on_ranks
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader

import accessmix as am

linux = pytest.mark.skipif(sys.platform != "linux", reason="uses SIGKILL")
SETTINGS = {"mask": "mask", "keep": ["y"], "dtype": torch.float16, "stop": True}
AGAIN = "its last batch was run again"


class Tokens(nn.Module):
    def __init__(self, scale=1):
        super().__init__()
        self.embed = nn.Embedding.from_pretrained(torch.arange(640.0).view(10, 64) * scale)
        self.act = nn.ReLU()
        self.seen = []

    def forward(self, ids):
        self.seen.append(int(ids[0, 0]))
        return self.act(self.embed(ids))


def loader(numbers=range(6), fails_at=None):
    for n in numbers:
        if n == fails_at:
            raise KeyboardInterrupt
        ids, mask = torch.tensor([[n, n + 1, 0]]), torch.tensor([[1, n % 2, 0]])
        yield {"ids": ids, "mask": mask, "y": torch.tensor([10 * n])}


def write(folder, batches, model=None, sites="embed", **options):
    options = {**SETTINGS, "progress": False, **options}
    return am.dump_batches(model or Tokens(), batches, folder, sites, **options)


def cut_short(folder, at=2, **options):
    with pytest.raises(KeyboardInterrupt):
        write(folder, loader(fails_at=at), **options)


def everything(acts):
    return {site: acts.calls(site) for site in acts}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_resuming_again_and_again_stores_each_batch_once(tmp_path):
    whole, model = everything(write(tmp_path / "whole", loader())), Tokens()
    for at in (0, 2, 2, 1, 5):
        cut_short(tmp_path / "cut", at, model=model, resume=True)
    for _ in range(2):
        assert_close(everything(write(tmp_path / "cut", loader(), model, resume=True)), whole)
    assert model.seen == [0, 1, 0, 1, 0, 1, 2, 3, 4, 0, 4, 5, 0, 5]  # First and last run again.
    longer = write(tmp_path / "cut", loader(range(7)), resume=True)
    assert len(longer.calls("embed")) == 7


def test_a_batch_that_failed_halfway_is_run_again(tmp_path):
    model, options = Tokens(), {"sites": "*", "stop": False}
    hook = model.act.register_forward_hook(lambda *_: 1 / 0 if len(model.seen) == 3 else None)
    with pytest.raises(ZeroDivisionError):
        write(tmp_path / "cut", loader(), model, **options)
    hook.remove()
    resumed = write(tmp_path / "cut", loader(), model, resume=True, **options)
    assert_close(everything(resumed), everything(write(tmp_path / "whole", loader(), **options)))


def test_an_append_that_was_cut_short(tmp_path):
    write(tmp_path, loader([8, 7]))
    cut_short(tmp_path, append=True)
    acts = write(tmp_path, loader(), resume=True)
    assert [int(y[0]) for y in acts.calls(":batch.y")] == [80, 70, 0, 10, 20, 30, 40, 50]


@pytest.mark.parametrize("strict", [False, True])
def test_only_more_of_the_same_sites_makes_a_dump_whole(tmp_path, strict):
    cut_short(tmp_path / "a"), cut_short(tmp_path / "b")
    with pytest.raises(am.AccessError, match="yielded nothing" if strict else "is not whole"):
        write(tmp_path / "a", [], append=True, strict=strict)
    with pytest.raises(am.AccessError, match="is not whole"):
        write(tmp_path / "b", loader(), sites="act", keep=None, append=True, forward=by_ids)
    for name in "ab":
        with pytest.raises(am.AccessError, match="is not whole"):
            am.load(tmp_path / name)
    assert len(write(tmp_path / "a", loader(), resume=True).calls("embed")) == 6


def by_ids(model, batch):
    return model(batch["ids"])


def picking(units):
    return lambda h: h[..., units]


def scaled(factor):
    return lambda h: h * factor


@pytest.mark.parametrize(
    ("before", "now", "message"),
    [
        ({}, {"sites": "act"}, r"sites=\['embed'\] and not \['act'\]"),
        ({}, {"dtype": None}, "dtype='float16' and not None"),
        ({}, {"mask": "ids"}, "mask='mask' and not 'ids'"),
        ({}, {"keep": ["y", "ids"]}, "keep="),
        ({}, {"stop": False}, "stop=True"),
        ({}, {"model": Tokens(scale=2)}, AGAIN),
        ({}, {"reduce": torch.neg}, AGAIN),
        ({"reduce": torch.abs}, {"reduce": torch.neg}, AGAIN),
        ({"reduce": lambda h: h[..., 0]}, {"reduce": lambda h: h[..., 1]}, AGAIN),
        ({"reduce": scaled(1)}, {"reduce": scaled(2)}, AGAIN),
        (
            {"reduce": {"*": scaled(torch.ones(1))}},
            {"reduce": {"*": scaled(torch.zeros(1))}},
            AGAIN,
        ),
        ({"reduce": picking([0, 1])}, {"reduce": picking([0, 2])}, AGAIN),
        ({"reduce": picking(np.arange(2))}, {"reduce": picking(np.ones(2, int))}, AGAIN),
        ({"reduce": torch.ones(1).mul}, {"reduce": torch.zeros(1).mul}, AGAIN),
        (
            {"reduce": operator.methodcaller("sum", -1)},
            {"reduce": operator.methodcaller("mean", -1)},
            AGAIN,
        ),
        ({"reduce": nn.Linear(64, 1)}, {"reduce": nn.Linear(64, 1)}, AGAIN),
        (
            {"reduce": functools.partial(torch.mul, other=1)},
            {"reduce": functools.partial(torch.mul, other=2)},
            AGAIN,
        ),
        (
            {"mask": lambda b: b["mask"], "keep": ["y", "mask"]},
            {"mask": lambda b: b["ids"] > 1, "keep": ["y", "mask"]},
            AGAIN,
        ),
        ({"metadata": {"a": 1}}, {"metadata": {"a": 2}}, "both 1 and 2"),
        ({}, {"append": True}, "Pass one"),
    ],
)
def test_other_settings_are_refused(tmp_path, before, now, message):
    cut_short(tmp_path, **before)
    files = contents(tmp_path)
    with pytest.raises(am.AccessError, match=message):
        write(tmp_path, loader(), resume=True, **{**before, **now})
    assert contents(tmp_path) == files
    assert len(write(tmp_path, loader(), resume=True, **before).calls("embed")) == 6


@pytest.mark.parametrize(
    ("numbers", "message"), [([1, 0, 2], "not those"), ([2, 3, 4], "not those"), ([0], "only 1")]
)
def test_other_batches_are_refused(tmp_path, numbers, message):
    cut_short(tmp_path)
    with pytest.raises(am.AccessError, match=message):
        write(tmp_path, loader(numbers), resume=True)


class Changeable(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(64, 512), nn.BatchNorm1d(512), nn.LeakyReLU())

    def forward(self, x):
        return self.layers(x)


CHANGES = {
    "buffer": lambda m: m.layers[1].running_mean.add_(0.01),
    "setting": lambda m: setattr(m.layers[2], "negative_slope", 0.02),
    "one weight": lambda m: m.layers[0].weight.data[100, 1].add_(0.1),
    "all a little": lambda m: m.layers[0].weight.data.mul_(1.002),
    "hook": lambda m: m.layers[0].register_forward_hook(lambda module, args, out: out * 2),
    "forward": lambda m: setattr(m, "forward", lambda x: m.layers(x.flip(1))),
    "a layer less": lambda m: m.layers.pop(2),
}


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
@pytest.mark.parametrize("change", CHANGES.values(), ids=list(CHANGES))
def test_a_model_that_has_changed_in_any_way_is_refused(tmp_path, change, dtype):
    batches, model = list(torch.randn(3, 8, 64)), Changeable()
    options = {"dtype": dtype, "resume": True, "progress": False}
    am.dump_batches(model, batches[:2], tmp_path, "layers.*", **options)
    files = contents(tmp_path)
    change(model)
    with pytest.raises(am.AccessError, match=AGAIN):
        am.dump_batches(model, batches, tmp_path, "layers.*", **options)
    assert contents(tmp_path) == files
    # Other code that gives the same values but for rounding is the same model.
    options["forward"] = lambda model, x: model(x * 3 / 3)
    acts = am.dump_batches(Changeable(), batches, tmp_path, "layers.*", **options)
    assert len(acts.calls("layers.2")) == 3


def test_a_last_batch_that_is_all_padding_proves_nothing(tmp_path):
    batches = [*loader([1, 2]), *loader([3, 4])]
    batches[1]["mask"].zero_()
    write(tmp_path, batches[:2])
    with pytest.raises(am.AccessError, match=AGAIN):
        write(tmp_path, batches, Tokens(scale=2), resume=True)
    assert len(write(tmp_path, batches, resume=True).calls("embed")) == 4


def test_batches_of_text_are_told_apart(tmp_path):
    def run(*batches):
        options = {"forward": lambda m, b: m(torch.tensor(list(map(len, b)))), "progress": False}
        return am.dump_batches(nn.Identity(), batches, tmp_path, "", resume=True, **options)

    run(["a", "bb"])
    with pytest.raises(am.AccessError, match="not those"):
        run(["bb", "a"], ["ccc"])
    assert run(["a", "bb"], ["ccc"]).cat("", 0).tolist() == [1, 2, 3]


@pytest.mark.parametrize("sample", ["dump_v1", "dump_v2"])
def test_a_dump_that_counts_no_batches_takes_an_append_and_its_resume(tmp_path, sample):
    folder = shutil.copytree(ROOT / "tests/stored" / sample, tmp_path / "dump")
    before = everything(am.load(folder))
    with pytest.raises(am.AccessError, match=r"doesn't say which batches.*append=True"):
        write(folder, loader(), resume=True)
    cut_short(folder, append=True, metadata={"a": 1})
    acts = write(folder, loader(), resume=True)
    assert_close(everything(acts), {**before, **everything(write(tmp_path / "new", loader()))})
    assert acts.metadata == {"a": 1}


def test_a_dump_with_fingerprints_in_its_settings_resumes(tmp_path):
    """Release 417cfc4 wrote it with a function as its mask and a reduce, and failed at batch 2."""
    folder = shutil.copytree(ROOT / "tests/stored/dump_v2_cut_short", tmp_path / "dump")
    options = {"mask": lambda batch: batch["mask"], "keep": ["y", "mask"], "reduce": scaled(2)}
    with pytest.raises(am.AccessError, match=AGAIN):
        write(folder, loader(), Tokens(scale=2), resume=True, **options)
    resumed = write(folder, loader(), resume=True, **options)
    assert_close(everything(resumed), everything(write(tmp_path / "new", loader(), **options)))


def test_the_stored_sample_with_all_optional_keys(tmp_path):
    """It was cut short after 2 batches, and its resume after 4."""
    folder = shutil.copytree(ROOT / "tests/stored/dump_v2_optional", tmp_path / "dump")
    acts = am.load(folder, partial=True)
    acts.verify()
    (rows,) = acts.batches(size=10)
    weights = torch.arange(640.0).view(10, 64)[[0, 1, 2, 2, 3, 4]].half()
    assert_close(rows, {"embed": weights, ":batch.y": torch.tensor([0, 10, 10, 20, 30, 30])})
    assert acts.metadata == {"model": "é"}
    model = Tokens()
    write(folder, loader(), model, resume=True)
    assert model.seen == [0, 3, 4, 5]
    fields = am.load(ROOT / "tests/stored/dump_v2_fields")
    assert (fields["0"].indices, fields["1"], fields["2"]) == (1, (3, 4), {"a.b#c": 7})


KILLED = """
import os, signal, sys, time, torch, accessmix as am

def loader():
    for n in range(40):
        while n == 30 and sys.argv[2] == "kill":
            time.sleep(0.05)
            if am.load(sys.argv[1]):
                os.kill(os.getpid(), signal.SIGKILL)
        yield torch.full((2**19,), float(n))

model = torch.nn.Sequential(torch.nn.Identity(), torch.nn.Identity())
reduce = lambda h: h if "a" in {"a", "b", "c"} else None  # A set's order differs between runs.
am.dump_batches(model, loader(), sys.argv[1], "*", reduce=reduce, resume=True, progress=False)
"""


@linux
def test_another_process_resumes_after_a_kill(tmp_path):
    killed = run_python("-c", KILLED, tmp_path, "kill", check=False, env={"PYTHONHASHSEED": "1"})
    assert killed.returncode == -signal.SIGKILL
    with pytest.raises(am.AccessError, match=r"was killed.*resume=True.*partial=True"):
        am.load(tmp_path)
    assert 0 < len(am.load(tmp_path, partial=True).dataset("0", dims=0)) <= 30
    run_python("-c", KILLED, tmp_path, "end", env={"PYTHONHASHSEED": "2"})
    for site in "01":
        assert [int(row[-1]) for row in am.load(tmp_path).dataset(site, dims=0)] == list(range(40))


def resume_and_read(folder):
    rank = dist.get_rank()

    def write(fails_at):
        def loader():
            for n in range(4 + rank):
                yield torch.arange(3) + 3 * n + 100 * rank + 0 // (n != fails_at)

        with contextlib.suppress(ZeroDivisionError):
            options = {"resume": True, "progress": False, "metadata": {"rank": rank}}
            return am.dump_batches(nn.Identity(), loader(), folder / "dump", "", **options)

    def scaled(factor, batches):
        options = {"resume": True, "progress": False, "reduce": lambda t: t * factor}
        return am.dump_batches(nn.Identity(), batches, folder / "one", "", **options)

    # Rank 1 holds nothing by which to tell that the second run differs.
    with contextlib.suppress(am.AccessError):
        scaled(1, [torch.ones(1)] * (1 - rank))
    dist.barrier()
    with pytest.raises(am.AccessError, match="has refused" if rank else "was run again"):
        scaled(2, [torch.ones(1)] * 2)
    assert scaled(1, [torch.ones(1)] * 2).calls("") == [1, 1]

    write(1 + rank)
    if rank == 0:  # The other rank is killed before it gets to this resume.
        write(3)
    own = write(None)
    dist.barrier()
    whole = am.load(folder / "dump")
    shared = DataLoader(whole.batches(size=4, shuffle=True), batch_size=None, num_workers=2)
    read = {"own": own.batches(size=4), "shared": shared, "all": whole.batches(size=4, ranks=1)}
    rows = {name: [b[""].tolist() for b in batches] for name, batches in read.items()}
    (folder / f"rows{rank}").write_text(json.dumps(rows))


@pytest.mark.xdist_group("ranks")
def test_two_ranks_resume_and_share_the_rows(tmp_path):
    run_on_ranks(functools.partial(resume_and_read, tmp_path), tmp_path, 2)
    folder, own = tmp_path / "dump", [[*range(12)], [*range(100, 115)]]
    read = [json.loads((tmp_path / f"rows{rank}").read_text()) for rank in range(2)]

    def flat(batches):
        return [row for batch in batches for row in batch]

    assert [flat(rows["own"]) for rows in read] == own
    assert [flat(rows["all"]) for rows in read] == [own[0] + own[1]] * 2
    assert sorted(flat(read[0]["shared"] + read[1]["shared"])) == own[0] + own[1]
    assert [len(rows["shared"]) for rows in read] == [4, 4]

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        acts = am.load(folder)
    with pytest.raises(am.AccessError, match="both 0 and 1 for 'rank'"):
        _ = acts.metadata
    with pytest.raises(am.AccessError, match="ranks=2 and not 1"):
        am.dump_batches(nn.Identity(), [], folder, "", resume=True)
    for path in folder.glob("rank1of2-part1*"):
        path.unlink()
    with pytest.raises(am.AccessError, match="rank1of2-part0 failed"):
        am.load(folder)
