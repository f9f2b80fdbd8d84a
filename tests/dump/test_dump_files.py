"""A dump proves that it is whole, and survives what file systems do to it."""

import errno
import functools
import json
import os
import shutil
import stat
import sys
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from support.helpers import ROOT, run_python
from support.ranks import run_on_ranks
from torch import nn
from torch.testing import assert_close

import accessmix as am

STORED = ROOT / "tests/stored"
linux = pytest.mark.skipif(sys.platform != "linux", reason="uses /proc")
shares_ranks = pytest.mark.xdist_group("ranks")


def write(folder, *tensors, append=True):
    """One part, with a shard for each tensor."""
    model = nn.Identity()
    with am.dump(model, folder, "", append=append) as scope:
        for tensor in tensors:
            model(torch.as_tensor(tensor))
            scope.flush()


def remove(folder, pattern):
    paths = list(folder.glob(pattern))
    assert paths
    for path in paths:
        path.unlink()


def quiet_load(folder, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        return am.load(folder, **options)


def dump_in_turns(run):
    """The ranks take turns, so the first has to return before the others have started."""
    rank = dist.get_rank()
    for turn in range(dist.get_world_size()):
        if turn == rank:
            batches = [torch.tensor(10 * run + rank)]
            options = {"append": run > 0, "progress": False}
            own = am.dump_batches(nn.Identity(), batches, "dump", "", **options)
            Path(f"returned{rank}").write_text(str([int(call) for call in own.calls("")]))
        dist.barrier()


@pytest.fixture(scope="module")
def three_runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    for run, ranks in enumerate((4, 2, 4)):
        run_on_ranks(functools.partial(dump_in_turns, run), folder, ranks)
    return folder / "dump"


@shares_ranks
def test_runs_with_different_numbers_of_ranks(three_runs):
    assert quiet_load(three_runs).calls("") == [0, 10, 20, 1, 11, 21, 2, 22, 3, 23]
    assert quiet_load(three_runs, rank=2).calls("") == [2, 22]


@shares_ranks
def test_dump_batches_returns_the_calls_of_its_own_rank(three_runs):
    assert (three_runs.parent / "returned1").read_text() == "[1, 11, 21]"


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("rank2*", "rank 2 of 4 is missing"),
        ("rank3*", "rank 3 of 4 is missing"),
        ("rank2of4-part0*", "part0 of rank 2 is missing"),
        ("rank1of2*", "part1 of rank 1 is missing"),
        ("rank1of4-part2*", "rank 1 of 4 has 1 of the 2 parts"),
    ],
)
@shares_ranks
def test_a_missing_rank_or_part(three_runs, tmp_path, pattern, message):
    folder = shutil.copytree(three_runs, tmp_path / "dump")
    remove(folder, pattern)
    with pytest.raises(am.AccessError, match=message):
        am.load(folder)
    assert quiet_load(folder, rank=0).calls("") == [0, 10, 20]


@shares_ranks
def test_one_rank_needs_no_other(three_runs, tmp_path):
    folder = shutil.copytree(three_runs, tmp_path / "dump")
    remove(folder, "rank[02]*")
    (folder / "rank3of4-part0.json").write_text("garbage")
    assert quiet_load(folder, rank=1).calls("") == [1, 11, 21]
    remove(folder, "rank1of4-part2*")
    with pytest.raises(am.AccessError, match="more parts than rank 1"):
        am.load(folder, rank=1)


@pytest.fixture(params=["format 1, then 2", "format 2"])
def three_parts(request, tmp_path):
    folder = tmp_path / "dump"
    if request.param == "format 2":
        write(folder, 0)
        write(folder, 1)
    else:
        shutil.copytree(STORED / "dump_v1", folder)
    write(folder, 2, 3)
    return folder


@pytest.mark.parametrize("pattern", ["*part0*", "*part1*", "*part1.json", "*part2.json"])
def test_a_missing_part(three_parts, pattern):
    remove(three_parts, pattern)
    with pytest.raises(am.AccessError, match=r"not whole.*part\d.* is missing"):
        am.load(three_parts)


@pytest.mark.parametrize(
    "name",
    [
        "rank0of1-part0.bak.json",
        "rank0of1-part0 (1).json",
        "rank0of1-part00.json",
        "rank0of1-part3.json",
        "rank1of2-part0.json",
    ],
)
def test_a_copy_of_a_manifest(three_parts, name):
    shutil.copy(three_parts / "rank0of1-part0.json", three_parts / name)
    with pytest.raises(am.AccessError, match="a copy of"):
        am.load(three_parts)


@pytest.mark.parametrize("contents", [b"", b"\0" * 100], ids=["empty", "zeros"])
def test_an_empty_manifest_costs_only_its_part(three_parts, contents):
    (three_parts / "rank0of1-part1.json").write_bytes(contents)
    write(three_parts, 4)
    with pytest.raises(am.AccessError, match=r"not whole.*part1\.json' is empty"):
        am.load(three_parts)
    assert am.load(three_parts, partial=True).calls("")[-3:] == [2, 3, 4]


def test_a_manifest_that_nests_without_end(three_parts):
    (three_parts / "rank0of1-part1.json").write_text("[" * 200_000)
    with pytest.raises(am.AccessError, match="not a valid manifest"):
        am.load(three_parts)


def test_an_append_reads_no_more_files_as_the_dump_grows(tmp_path, monkeypatch):
    model, read, counts = nn.Identity(), [], []
    original = Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda path: read.append(path) or original(path))
    for number in range(12):
        with am.dump(model, tmp_path, "", append=True, metadata={"model": "a"}):
            model(torch.tensor(number))
        counts.append(len(read))
    assert counts[-1] - counts[-2] == counts[2] - counts[1] > 0
    assert am.load(tmp_path).calls("") == list(range(12))


@pytest.mark.parametrize("pattern", ["*part0*", "*part1-000000*"])
def test_files_of_another_dump(tmp_path, pattern):
    for name, value in (("ours", 1), ("theirs", 2)):
        write(tmp_path / name, value)
        write(tmp_path / name, value)
    for path in (tmp_path / "theirs").glob(pattern):
        shutil.copy(path, tmp_path / "ours")
    with pytest.raises(am.AccessError, match="Can't read"):
        am.load(tmp_path / "ours")


def test_shards_that_have_changed_places(tmp_path):
    write(tmp_path, 1, 2)
    first, second = sorted(tmp_path.glob("*.safetensors"))
    contents = first.read_bytes()
    second.replace(first)
    second.write_bytes(contents)
    with pytest.raises(am.AccessError, match=r"000000\.safetensors.*renamed"):
        am.load(tmp_path)


def test_damaged_data_is_found_when_it_is_read(tmp_path):
    tensor = torch.rand(100, 2**12) + 1
    write(tmp_path, tensor)
    (shard,) = tmp_path.glob("*.safetensors")
    with open(shard, "r+b") as file:
        file.seek(shard.stat().st_size // 2)
        file.write(bytes(2**16))
    loaded = am.load(tmp_path)
    assert_close(loaded.dataset("")[0], tensor[0])
    for read in (lambda: loaded[""], lambda: loaded.dataset("")[51], lambda: loaded.verify()):
        with pytest.raises(am.AccessError, match=r"000000\.safetensors.*checksum"):
            read()


def test_no_changed_byte_changes_what_is_read(tmp_path):
    write(tmp_path, [1.5, 2.5], [3, 4])
    for path in tmp_path.glob("*part0*"):
        contents = path.read_bytes()
        for index in range(len(contents)):
            changed = bytearray(contents)
            changed[index] ^= 1
            path.write_bytes(changed)
            with pytest.raises(am.AccessError):
                am.load(tmp_path).calls("")
        path.write_bytes(contents)


def test_a_dump_that_is_replaced_after_it_was_loaded(tmp_path):
    write(tmp_path, 1)
    loaded = am.load(tmp_path)
    remove(tmp_path, "*")
    write(tmp_path, 2)
    with pytest.raises(am.AccessError, match="checksum"):
        loaded[""]


def test_a_writer_that_was_killed_is_reported_until_the_dump_goes_on(tmp_path):
    script = """
import os, sys, torch, accessmix as am
model = torch.nn.Identity()
with am.dump(model, sys.argv[1], "") as scope:
    model(torch.tensor(1))
    scope.flush()
    os._exit(0)
"""
    run_python("-c", script, tmp_path)
    with pytest.raises(am.AccessError, match="part0 is being written, or was killed"):
        am.load(tmp_path)
    model = nn.Identity()
    with am.dump(model, tmp_path, "", append=True) as scope:
        model(torch.tensor(2))
        scope.flush()
        assert quiet_load(tmp_path).calls("") == [1, 2]


@linux
def test_opening_reads_no_data(tmp_path):
    def bytes_read():
        with open("/proc/self/io") as file:
            return int(file.readline().split()[1])

    if not os.path.exists("/proc/self/io"):
        pytest.skip("this kernel doesn't count reads")
    write(tmp_path, torch.ones(2**10, 2**12))
    before = bytes_read()
    am.load(tmp_path).dataset("")[500]
    assert bytes_read() - before < 2**17


@linux
def test_files_are_synced_before_a_manifest_names_them(tmp_path, monkeypatch):
    """A power cut can't be had here, so this watches the real calls."""
    events, fsync, replace = [], os.fsync, os.replace

    def watch_fsync(descriptor):
        fsync(descriptor)
        events.append(os.path.splitext(os.readlink(f"/proc/self/fd/{descriptor}"))[1] or "folder")

    monkeypatch.setattr(os, "fsync", watch_fsync)
    monkeypatch.setattr(os, "replace", lambda *paths: events.append("replace") or replace(*paths))
    write(tmp_path, 1)
    manifest = [".tmp", "replace", "folder"]
    assert events == [*manifest, ".safetensors", "folder", *manifest, *manifest]


def test_a_reader_that_keeps_the_manifest_from_being_replaced(tmp_path, monkeypatch):
    tries, replace = [], os.replace

    def as_on_windows(*paths):
        tries.append(paths)
        if len(tries) % 4:
            raise PermissionError(errno.EACCES, "Access is denied")
        replace(*paths)

    monkeypatch.setattr(os, "replace", as_on_windows)
    write(tmp_path, torch.ones(9 * 2**20), 2)
    assert [call.max() for call in quiet_load(tmp_path).calls("")] == [1, 2]


@pytest.mark.parametrize(("function", "code"), [("chmod", errno.EPERM), ("fsync", errno.EINVAL)])
def test_a_mount_that_lacks_an_operation(tmp_path, monkeypatch, function, code):
    def refuse(*arguments, **options):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, function, refuse)
    write(tmp_path, 1, 2)
    assert quiet_load(tmp_path).calls("") == [1, 2]
    assert len({stat.S_IMODE(path.stat().st_mode) for path in tmp_path.glob("*part0*")}) == 1


def test_a_sync_that_fails_is_an_error(tmp_path, monkeypatch):
    def fail(descriptor):
        raise OSError(errno.EIO, "Input/output error")

    model = nn.Identity()
    scope = am.dump(model, tmp_path, "").open()
    model(torch.tensor(1))
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fail)
        with pytest.raises(am.AccessError, match="Input/output error"):
            scope.close()
    write(tmp_path, 2)
    assert quiet_load(tmp_path).calls("") == [2]


def test_a_retry_after_a_failure_with_no_records(tmp_path):
    model = nn.Sequential(nn.Identity(), nn.Linear(2, 2))
    with pytest.raises(RuntimeError, match="shapes"), am.dump(model, tmp_path, "*"):
        model(torch.ones(3))
    with pytest.raises(am.AccessError, match="yielded nothing"), am.dump(model, tmp_path, "*"):
        pass
    write(tmp_path, 1, append=False)
    assert dict(quiet_load(tmp_path)) == {"": 1}
    with pytest.raises(am.AccessError, match="not empty"):
        write(tmp_path, 2, append=False)


def test_the_manifest_does_not_grow_with_the_shards(tmp_path):
    """It is rewritten after each shard, so growth would make the whole cost quadratic."""
    write(tmp_path / "few", *range(2))
    write(tmp_path / "many", *range(40))
    few, many = ((tmp_path / n / "rank0of1-part0.json").stat().st_size for n in ("few", "many"))
    assert many < few + 20
    assert am.load(tmp_path / "many").calls("") == list(range(40))


def test_format_1_is_appended_to_and_not_changed(tmp_path):
    folder = shutil.copytree(STORED / "dump_v1", tmp_path / "dump")
    write(folder, 7)
    for path in (STORED / "dump_v1").iterdir():
        assert (folder / path.name).read_bytes() == path.read_bytes()
    loaded = quiet_load(folder)
    assert (len(loaded.calls("0")), loaded[""]) == (4, 7)
    with pytest.warns(UserWarning, match="8 of 9 records are in format 1"):
        loaded.verify()


def test_format_1_leaves_out_its_failed_passes(tmp_path):
    folder = shutil.copytree(STORED / "dump_v1", tmp_path / "dump")
    path = folder / "rank0of1-part0.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), "failed": [[0, 2]]}))
    assert_close(am.load(folder).calls("1"), am.load(STORED / "dump_v1").calls("1")[1:])


def test_a_dump_of_format_2_opens():
    loaded = quiet_load(STORED / "dump_v2")
    loaded.verify()
    expected = [
        torch.arange(6.0).view(2, 3),
        torch.tensor([1 + 2j], dtype=torch.complex128),
        torch.empty(0, 2, dtype=torch.bfloat16),
        torch.tensor(True),
    ]
    assert_close([loaded.calls("0")[:4], loaded.calls("1")], [expected, expected])
    assert_close(loaded.calls("0")[4:], [torch.arange(17_000, dtype=torch.int16)])
    assert_close(load_file(STORED / "dump_v2/rank0of1-part0-000000.safetensors")["0"], expected[0])


def test_a_newer_format_is_neither_read_nor_appended_to(tmp_path):
    (tmp_path / "rank0of1-part0.json").write_text('{"format": "accessmix-dump", "version": 3}')
    for use in (am.load, write):
        with pytest.raises(am.AccessError, match=r"version 3.*Upgrade"):
            use(tmp_path)
