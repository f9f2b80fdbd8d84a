"""A resumed dump is the dump that one run would have made, or the resume is refused."""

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
from helpers import ROOT, run_python
from torch import nn
from torch.testing import assert_close

import accessmix as am

linux = pytest.mark.skipif(sys.platform != "linux", reason="uses fork and SIGKILL")
SETTINGS = {"mask": "mask", "keep": ["y"], "dtype": torch.float16, "stop": True}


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


def test_resuming_again_and_again_runs_each_batch_once(tmp_path):
    whole, model = everything(write(tmp_path / "whole", loader())), Tokens()
    for at in (0, 2, 2, 1, 5):
        cut_short(tmp_path / "cut", at, model=model, resume=True)
    for _ in range(2):
        assert_close(everything(write(tmp_path / "cut", loader(), model, resume=True)), whole)
    assert model.seen == list(range(6))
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
        ({}, {"model": Tokens(scale=2)}, "other weights"),
        ({}, {"reduce": torch.neg}, "another reduce"),
        ({"reduce": torch.abs}, {"reduce": torch.neg}, "another reduce"),
        ({"reduce": lambda h: h[..., 0]}, {"reduce": lambda h: h[..., 1]}, "another reduce"),
        ({"reduce": scaled(1)}, {"reduce": scaled(2)}, "another reduce"),
        (
            {"reduce": {"*": scaled(torch.ones(1))}},
            {"reduce": {"*": scaled(torch.zeros(1))}},
            "red",
        ),
        ({"reduce": picking([0, 1])}, {"reduce": picking([0, 2])}, "another reduce"),
        ({"reduce": picking(np.arange(2))}, {"reduce": picking(np.ones(2, int))}, "another reduce"),
        ({"reduce": torch.ones(1).mul}, {"reduce": torch.zeros(1).mul}, "another reduce"),
        (
            {"reduce": operator.methodcaller("sum", -1)},
            {"reduce": operator.methodcaller("mean", -1)},
            "another reduce",
        ),
        (
            {"mask": operator.itemgetter("mask"), "keep": ["y", "mask"]},
            {"mask": operator.itemgetter("ids"), "keep": ["y", "mask"]},
            "function as its mask",
        ),
        ({"reduce": nn.Linear(64, 1)}, {"reduce": nn.Linear(64, 1)}, "another reduce"),
        (
            {"reduce": functools.partial(torch.mul, other=1)},
            {"reduce": functools.partial(torch.mul, other=2)},
            "another reduce",
        ),
        (
            {"mask": lambda b: b["mask"], "keep": ["y", "mask"]},
            {"mask": lambda b: b["ids"], "keep": ["y", "mask"]},
            "function as its mask",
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


FACTOR = 1


def read_factor():
    return FACTOR


def times_factor(hidden):
    return hidden * read_factor()


@functools.lru_cache(maxsize=0)
def cached_factor():
    return FACTOR


@pytest.mark.parametrize(
    "reduce",
    [
        functools.partial(times_factor),
        torch.no_grad()(times_factor),
        lambda hidden: times_factor(hidden),
        lambda hidden: hidden * cached_factor(),
    ],
    ids=["partial", "decorated", "two helpers", "cached"],
)
def test_a_global_that_a_helper_of_the_reduce_reads(tmp_path, monkeypatch, reduce):
    cut_short(tmp_path, reduce=reduce)
    monkeypatch.setitem(globals(), "FACTOR", 2)
    with pytest.raises(am.AccessError, match="another reduce"):
        write(tmp_path, loader(), resume=True, reduce=reduce)
    monkeypatch.setitem(globals(), "FACTOR", 1)
    assert len(write(tmp_path, loader(), resume=True, reduce=reduce).calls("embed")) == 6


def test_one_element_of_a_large_tensor_that_the_reduce_reads(tmp_path):
    table = torch.ones(20_000)
    cut_short(tmp_path, reduce=lambda hidden: hidden * table[1])
    table[1] = 2
    with pytest.raises(am.AccessError, match="another reduce"):
        write(tmp_path, loader(), resume=True, reduce=lambda hidden: hidden * table[1])


def test_batches_of_text_are_told_apart(tmp_path):
    def run(*batches):
        options = {"forward": lambda m, b: m(torch.tensor(list(map(len, b)))), "progress": False}
        return am.dump_batches(nn.Identity(), batches, tmp_path, "", resume=True, **options)

    run(["a", "bb"])
    with pytest.raises(am.AccessError, match="not those"):
        run(["bb", "a"], ["ccc"])
    assert run(["a", "bb"], ["ccc"]).cat("", 0).tolist() == [1, 2, 3]


def test_only_the_globals_that_a_reduce_reads_count(tmp_path):
    notebook = {"k": 2}
    reduce = eval("lambda h: h.topk(k).values", notebook)
    cut_short(tmp_path, reduce=reduce)
    notebook.update(k=3)
    with pytest.raises(am.AccessError, match="another reduce"):
        write(tmp_path, loader(), resume=True, reduce=reduce)
    notebook.update(k=2, values=[1])
    assert write(tmp_path, loader(), resume=True, reduce=reduce).cat("embed", 0).shape == (9, 2)


def test_a_mask_may_refer_to_a_tokenizer_that_has_been_used_since(tmp_path):
    class Tokenizer:
        pad_id, uses = 0, 0

        def __call__(self):
            self.uses += 1

    tokenizer = Tokenizer()
    options = {"mask": lambda b: b["ids"] != tokenizer.pad_id, "keep": ["y", "mask"]}
    cut_short(tmp_path, **options)
    tokenizer()
    assert len(write(tmp_path, loader(), resume=True, **options).calls("embed")) == 6


def test_another_forward_is_a_warning(tmp_path):
    cut_short(tmp_path)
    with pytest.warns(UserWarning, match="another forward"):
        write(tmp_path, loader(), resume=True, forward=lambda m, b: m(b["ids"]))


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


def test_the_stored_sample_with_all_optional_keys(tmp_path):
    """It was cut short after 2 batches, and its resume after 4."""
    folder = shutil.copytree(ROOT / "tests/stored/dump_v2_optional", tmp_path / "dump")
    acts = am.load(folder)
    acts.verify()
    (rows,) = acts.batches(size=10)
    weights = torch.arange(640.0).view(10, 64)[[0, 1, 2, 2, 3, 4]].half()
    assert_close(rows, {"embed": weights, ":batch.y": torch.tensor([0, 10, 10, 20, 30, 30])})
    assert acts.metadata == {"model": "é"}
    model = Tokens()
    write(folder, loader(), model, resume=True)
    assert model.seen == [4, 5]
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
    with pytest.warns(UserWarning, match="resume=True"):
        assert 0 < len(am.load(tmp_path).dataset("0", dims=0)) <= 30
    run_python("-c", KILLED, tmp_path, "end", env={"PYTHONHASHSEED": "2"})
    for site in "01":
        assert [int(row[-1]) for row in am.load(tmp_path).dataset(site, dims=0)] == list(range(40))


RANKS = """
import contextlib, json, pathlib, sys, torch, torch.distributed as dist, accessmix as am
from torch.utils.data import DataLoader
folder = pathlib.Path(sys.argv[1])

def work(rank):
    dist.init_process_group("gloo", init_method=(folder / "s").as_uri(), rank=rank, world_size=2)

    def write(fails_at):
        def loader():
            for n in range(4 + rank):
                yield torch.arange(3) + 3 * n + 100 * rank + 0 // (n != fails_at)
        with contextlib.suppress(ZeroDivisionError):
            options = {"resume": True, "progress": False, "metadata": {"rank": rank}}
            return am.dump_batches(torch.nn.Identity(), loader(), folder / "dump", "", **options)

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

fork = torch.multiprocessing.get_context("fork")
workers = [fork.Process(target=work, args=(rank,)) for rank in range(2)]
for worker in workers:
    worker.start()
for worker in workers:
    worker.join()
    assert worker.exitcode == 0
"""


@linux
def test_two_ranks_resume_and_share_the_rows(tmp_path):
    run_python("-c", RANKS, tmp_path)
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
    with pytest.warns(UserWarning, match="rank1of2-part0 failed"):
        am.load(folder)
