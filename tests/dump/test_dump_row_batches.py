"""`batches`: every row once, the same row at every site, well mixed, in bounded memory."""

import itertools
import json
import os
import random
import shutil
import sys
import threading

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.helpers import run_python
from support.ranks import on_ranks
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader

import accessmix as am


class Numbered(nn.Module):
    """Each row of its output holds the number that it was given."""

    def __init__(self, width):
        super().__init__()
        self.width = width

    def forward(self, numbers):
        return numbers[:, None] + torch.arange(self.width) / self.width


def numbered(folder, sizes, width=32, **options):
    batches = torch.arange(sum(sizes)).split(sizes)
    return am.dump_batches(
        Numbered(width), batches, folder, ":input", "", progress=False, **options
    )


def numbers(batches):
    """Of each batch, once it is seen that its rows are aligned."""
    found = []
    for batch in batches:
        assert torch.equal(batch[""], Numbered(batch[""].shape[1])(batch[":input"]))
        found.append(batch[":input"].tolist())
    return found


def flat(batches):
    return [row for batch in batches for row in batch]


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.filterwarnings("ignore:.*equally many batches")
def test_every_row_comes_once(tmp_path, seed):
    source = random.Random(seed)
    sizes = [source.choice([0, 1, 7, 300, 1500]) for _ in range(source.randint(1, 6))]
    acts, rows = numbered(tmp_path, sizes, source.choice([1, 31, 32])), sum(sizes)
    for shuffle, ranks, drop_last in itertools.product([False, True], [1, 3], [False, True]):
        size, buffer = source.choice([50, 64, 500]), source.choice([None, 1, 200, 1100, 2100])
        options = {"shuffle": shuffle, "drop_last": drop_last, "buffer": buffer, "ranks": ranks}
        shares = [acts.batches(size=size, rank=rank, **options) for rank in range(ranks)]
        found = [numbers(share) for share in shares]
        assert [len(batches) for batches in found] == [len(share) for share in shares]
        assert rows < ranks or len({len(batches) for batches in found}) == 1
        every = flat(flat(found))
        if drop_last:
            assert len(set(every)) == len(every) == rows // (size * ranks) * size * ranks
        else:
            assert (sorted(every) if shuffle else every) == list(range(rows))
        if ranks == 1 or drop_last:
            assert all(len(batch) == size for batches in found for batch in batches[:-1])


def test_ranks_have_equally_many_batches_or_a_warning(tmp_path):
    acts = numbered(tmp_path, [9])
    shares = [numbers(acts.batches(size=4, rank=rank, ranks=2)) for rank in range(2)]
    assert shares == [[[0, 1, 2, 3], [4]], [[5, 6, 7], [8]]]
    with pytest.warns(UserWarning, match="drop_last=True"):
        acts.batches(size=1, rank=0, ranks=2)


def test_the_order_follows_the_seed_and_the_epoch_alone(tmp_path):
    acts = numbered(tmp_path, [500, 500])

    def order(seed, epoch):
        batches = acts.batches(size=100, shuffle=True, seed=seed, buffer=300)
        batches.set_epoch(epoch)
        state = torch.get_rng_state()
        assert numbers(batches) == numbers(batches)
        assert torch.equal(state, torch.get_rng_state())
        torch.rand(1)
        return tuple(flat(numbers(batches)))

    assert order(0, 0) == order(0, 0)
    assert len({order(0, 0), order(0, 1), order(1, 0), order(1, 1)}) == 4


def test_a_dump_larger_than_the_default_buffer(tmp_path):
    """It has the same order for any choice of sites, and batches that are kept stay as they are."""
    acts = numbered(tmp_path, [1000] * 24, width=1024)
    kept = [{k: v[1:3] for k, v in b.items()} for b in acts.batches(size=512, shuffle=True)]
    alone = [b[":input"][1:3].tolist() for b in acts.batches(":input", size=512, shuffle=True)]
    assert numbers(kept) == alone


def test_each_batch_is_drawn_from_the_whole_dump(tmp_path):
    acts = numbered(tmp_path, [5000] * 20, width=1)
    for batch in acts.batches(":input", size=1000, shuffle=True, buffer=10_000):
        rows = batch[":input"]
        assert (rows // 10_000).bincount(minlength=10).min() > 40  # 100 is even.
        assert (rows.diff().abs() < 20).float().mean() < 0.02
        assert 0.4 < (rows.diff() > 0).float().mean() < 0.6


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_workers_share_the_rows_and_follow_the_epoch(tmp_path):
    acts = numbered(tmp_path, [400, 403])
    in_order = DataLoader(acts.batches(size=50), batch_size=None, num_workers=3)
    assert flat(numbers(in_order)) == list(range(803))

    batches = acts.batches(size=50, shuffle=True, buffer=100)
    loader = DataLoader(batches, batch_size=None, num_workers=3, persistent_workers=True)
    first, again = numbers(loader), numbers(loader)
    batches.set_epoch(1)
    second = numbers(loader)
    assert first != again != second == numbers(loader)
    batches.set_epoch(0)
    assert numbers(loader) == first
    assert [sorted(flat(each)) for each in (first, again, second)] == [list(range(803))] * 3
    assert sorted(map(len, first)) == [3] + [50] * (len(loader) - 1)


def test_a_spawned_worker(tmp_path):
    batches = numbered(tmp_path, [10]).batches(size=4, shuffle=True)
    loader = DataLoader(batches, batch_size=None, num_workers=1, multiprocessing_context="spawn")
    same = am.load(tmp_path).batches(size=4, shuffle=True)
    assert [numbers(loader), numbers(loader)] == [numbers(same), numbers(same)]


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize(("ranks", "workers"), [(1, 0), (1, 2), (2, 0), (3, 2)])
def test_each_iteration_has_new_batches_of_the_same_rows(tmp_path, ranks, workers, drop_last):
    acts = numbered(tmp_path, [2000, 1011], width=1)
    options = {"size": 50, "shuffle": True, "buffer": 1100, "drop_last": drop_last, "ranks": ranks}
    shares = [acts.batches(rank=rank, **options) for rank in range(ranks)]
    next(iter(shares[0]))  # One rank looks at a batch first, and so has counted one more.
    loaders = [DataLoader(each, batch_size=None, num_workers=workers) for each in shares]
    epochs = [[batch for each in loaders for batch in numbers(each)] for _ in range(3)]
    for rows in map(flat, epochs):
        assert len(rows) == len(set(rows)) == (3000 if drop_last else 3011)
    assert len({frozenset(batch) for epoch in epochs for batch in epoch}) == sum(map(len, epochs))
    assert len({row for epoch in epochs for row in flat(epoch)}) == 3011


@pytest.fixture
def forty_rows(tmp_path):
    numbered(tmp_path / "dump", [40])
    return tmp_path / "dump"


@on_ranks(2, fresh=True)
def test_accelerate_splits_the_rows_once(forty_rows):
    from accelerate import Accelerator
    from accelerate.utils import gather_object

    accelerator = Accelerator(cpu=True)

    def prepared(workers=0, **options):
        batches = am.load(forty_rows).batches(":input", size=4, shuffle=True, **options)
        return accelerator.prepare(DataLoader(batches, batch_size=None, num_workers=workers))

    for loader in (prepared(), prepared(workers=1), prepared(ranks=1)):
        assert len(loader) == 5
        epochs = [
            gather_object([n for b in loader for n in b[":input"].tolist()]) for _ in range(2)
        ]
        assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(40))
        assert epochs[0] != epochs[1]
    with pytest.raises(am.AccessError, match="split again"):
        list(prepared(rank=accelerator.process_index, ranks=2))


def test_an_iteration_that_is_left_ends_its_thread(tmp_path):
    def threads():
        return [t for t in threading.enumerate() if t.name.startswith("accessmix-batches")]

    batches = iter(numbered(tmp_path, [100]).batches(size=4, shuffle=True, buffer=8))
    next(batches)
    assert threads()
    del batches
    assert not threads()


@pytest.mark.parametrize("dims", [0, 1, 2, 3])
@pytest.mark.parametrize("dtype", ["bool", "bfloat16", "complex128", "float8_e4m3fn", "int64"])
def test_any_dtype_and_dims(tmp_path, dtype, dims):
    calls = torch.randint(2, (2, 3, 2, 128)).to(getattr(torch, dtype))
    acts = am.dump_batches(nn.Identity(), calls, tmp_path, "", progress=False)
    expected = calls.flatten(0, dims)
    (rows,) = acts.batches(size=10_000, dims=dims)
    assert_close(rows[""], expected, rtol=0, atol=0)
    (mixed,) = acts.batches(size=10_000, dims=dims, shuffle=True)
    as_bytes = [t.reshape(len(t), -1).view(torch.uint8).tolist() for t in (mixed[""], expected)]
    assert sorted(as_bytes[0]) == sorted(as_bytes[1])


def test_rows_without_values(tmp_path):
    acts = am.dump_batches(nn.Identity(), [torch.ones(3, 0)], tmp_path, "", progress=False)
    assert [b[""].shape for b in acts.batches(size=2, shuffle=True)] == [(2, 0), (1, 0)]


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ([(2, 3)], [(6,)], r"not aligned: in call 0 their shapes are \[2, 3\] and \[6\]"),
        ([(2,), (3,)], [(3,), (2,)], "not aligned: in call 0"),
        ([(2,)], [(2,), (2,)], "not aligned: they fired 1 and 2 times"),
        ([(2, 3), (2, 4)], [(2,), (2,)], "don't fit one batch.*mask="),
        ([()], [()], "has no rows"),
    ],
)
@pytest.mark.filterwarnings("ignore:Submodules were called")
def test_sites_that_are_not_aligned_are_refused(tmp_path, first, second, message):
    model = nn.Sequential(nn.Identity(), nn.Identity())
    with am.dump(model, tmp_path, "*"):
        for layer, shapes in zip(model, (first, second), strict=True):
            for shape in shapes:
                layer(torch.ones(shape))
    with pytest.raises(am.AccessError, match=message):
        am.load(tmp_path).batches("0", "1", size=2)


def test_sites_of_different_runs_are_refused(tmp_path):
    for site in ("", ":input"):
        options = {"append": True, "progress": False}
        acts = am.dump_batches(nn.Identity(), [torch.randn(4)], tmp_path, site, **options)
    with pytest.raises(am.AccessError, match="different runs"):
        acts.batches(size=2)


@pytest.mark.parametrize(
    "options", [{"size": 0}, {"buffer": 0}, {"shuffle": "no"}, {"rank": 1}, {"rank": 2, "ranks": 2}]
)
def test_bad_options(tmp_path, options):
    with pytest.raises(am.AccessError, match=next(iter(options))):
        numbered(tmp_path, [4]).batches(**{"size": 2, **options})


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("width", [3, 32], ids=["checked by CRC", "checked by sums"])
@pytest.mark.parametrize("damage", ["bit", "zeros", "shorter", "replaced"])
def test_damaged_rows_are_never_handed_out(tmp_path, damage, width, shuffle):
    acts = numbered(tmp_path / "a", [3000], width)
    (shard,) = (tmp_path / "a").glob("*.safetensors")
    data = bytearray(shard.read_bytes())
    middle = len(data) * 2 // 3
    if damage == "bit":
        data[middle] ^= 1
    elif damage == "replaced":
        numbered(tmp_path / "b", [3000], width)
        data = (tmp_path / "b" / shard.name).read_bytes()
    else:
        data[middle:] = bytes(len(data) - middle if damage == "zeros" else 0)
    shard.write_bytes(data)
    with pytest.raises(am.AccessError, match=shard.name):
        numbers(acts.batches(size=100, shuffle=shuffle, buffer=600))


def test_the_sums_are_as_documented_and_verified(tmp_path):
    acts = numbered(tmp_path, [3])
    (shard,) = tmp_path.glob("*.safetensors")
    tensors = load_file(shard)
    seeds = tensors["sums"].clone().view(torch.int64) - tensors["1"].view(torch.int64).sum(1)
    assert f'"checksum":"{seeds.unique().item()}"'.encode() in shard.read_bytes()
    del tensors
    data = bytearray(shard.read_bytes())
    data[-12] ^= 1  # The two records' CRCs take the last 8 bytes.
    shard.write_bytes(data)
    with pytest.raises(am.AccessError, match="checksum"):
        acts.verify()


def test_a_read_that_comes_back_short_is_finished(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "preadv", lambda *_: 0, raising=False)
    assert flat(numbers(numbered(tmp_path, [5, 6]).batches(size=4))) == list(range(11))


def test_a_dump_of_format_1_and_its_append_give_batches(tmp_path):
    shard, rows = tmp_path / "rank0of1-part0-000000.safetensors", torch.arange(100, 105)
    index = json.dumps([[":input", "int64", [5]], ["", "float32", [5, 32]]])
    save_file({"0": rows, "1": Numbered(32)(rows)}, shard, {"records": index})
    shards = [{"file": shard.name, "bytes": shard.stat().st_size}]
    manifest = {"format": "accessmix-dump", "version": 1, "records": 2, "failed": []}
    (tmp_path / "rank0of1-part0.json").write_text(json.dumps({**manifest, "shards": shards}))
    batches = numbered(tmp_path, [3], append=True).batches(size=3, shuffle=True)
    assert sorted(flat(numbers(batches))) == [0, 1, 2, *range(100, 105)]


MEMORY = """
import sys, accessmix as am
peak = lambda: int(open('/proc/self/status').read().split('VmHWM:')[1].split()[0]) // 1024
acts, before = am.load(sys.argv[1]), peak()
print(sum(len(batch[""]) for batch in acts.batches(size=1024, shuffle=True)), peak() - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="uses /proc")
def test_memory_is_bounded(tmp_path):
    am.dump_batches(nn.Identity(), [torch.ones(4096, 1024)] * 40, tmp_path, "", progress=False)
    rows, growth = map(int, run_python("-c", MEMORY, tmp_path).stdout.split())
    shutil.rmtree(tmp_path)
    assert rows == 4096 * 40
    assert growth < 180  # MiB, with 640 read: two windows of 64, and some batches.
