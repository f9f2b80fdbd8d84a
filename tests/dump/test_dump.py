import contextlib
import json
import pickle
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file
from support.helpers import (
    ROOT,
    Net,
    batch,
    by_hand,
    leaves_no_trace,
    run_python,
    skip_on_old_torch,
)
from support.small_models import IDS, cnn, gpt2
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import accessmix as am

STORED = ROOT / "tests/stored/dump_v1"
posix = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's limits and /proc")


def write(folder, tensors, **options):
    model = nn.Sequential(nn.Identity())
    with am.dump(model, folder, "0", **options):
        for tensor in tensors:
            model(tensor)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_dump_reads_like_a_capture(tmp_path):
    for name, model, x in (("cnn", cnn(), torch.randn(2, 3, 8, 8)), ("gpt2", gpt2(), IDS)):
        with leaves_no_trace(model), am.capture(model, "**", detach=True) as run:
            with am.dump(model, tmp_path / name, "**"):
                model(x)
        loaded = am.load(tmp_path / name)
        assert list(loaded) == list(run)
        assert_close(
            {s: loaded.calls(s) for s in loaded}, {s: run.calls(s) for s in run}, rtol=0, atol=0
        )
    assert torch.equal(loaded.stack("**.h.*"), run.stack("transformer.h.*"))
    loaded["lm_head"].zero_()
    assert torch.equal(loaded["lm_head:output"], run["lm_head"])
    assert "'lm_head'" in repr(loaded) or "more" in repr(loaded)


def test_any_dtype_and_shape(tmp_path):
    dtypes = "bool uint8 int64 uint16 float16 bfloat16 float64 complex64 complex128 float8_e4m3fn"
    base = torch.arange(12.0).view(3, 4)
    shapes = [base, base.T, base[::2, 1], base[:0], base[1, 1], base[:1].expand(5, 4)]
    tensors = [t.to(getattr(torch, dtype)) for dtype in dtypes.split() for t in shapes]
    tensors.append((base * 1j).conj())
    write(tmp_path, tensors)
    assert_close(am.load(tmp_path).calls("0"), tensors, rtol=0, atol=0)
    assert all(load_file(shard) for shard in tmp_path.glob("*.safetensors"))


@pytest.mark.parametrize("reentrant", [False, True])
def test_once_for_each_call_under_compile_and_checkpointing(tmp_path, reentrant):
    skip_on_old_torch()
    torch.compiler.reset()
    model = Net(2, reentrant=reentrant)
    step = torch.compile(lambda x: model(x).sum(), backend="aot_eager", fullgraph=True)
    with am.dump(model, tmp_path, "blocks.1.up", reduce=lambda h: h[:, 0]) as writer:
        for seed, run in enumerate((step, step, lambda x: model(x).sum())):
            run(batch(seed)).backward()
        writer.flush()
        expected = [by_hand(model, batch(seed))[1]["blocks.1.up"][:, 0] for seed in range(3)]
        assert_close(am.load(tmp_path).calls("blocks.1.up"), expected)


def test_nothing_is_overwritten(tmp_path):
    write(tmp_path, [torch.ones(1)])
    before = contents(tmp_path)
    with pytest.raises(am.AccessError, match=r"not empty.*append=True"):
        write(tmp_path, [torch.zeros(1)])
    assert contents(tmp_path) == before
    for value in range(2, 13):
        write(tmp_path, [torch.full((1,), value)], append=True)
    assert contents(tmp_path).items() >= before.items()
    assert am.load(tmp_path).calls("0") == list(range(1, 13))

    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/notes.txt").write_text("keep")
    with pytest.raises(am.AccessError, match=r"notes\.txt"):
        write(tmp_path / "mine", [])
    assert contents(tmp_path / "mine") == {"notes.txt": b"keep"}
    with pytest.raises(am.AccessError, match="matches no module"):
        am.dump(Net(), tmp_path / "new", "typo").open()
    assert not (tmp_path / "new").exists()


def test_a_pass_that_fails_is_left_out(tmp_path):
    model = nn.Sequential(nn.Identity(), nn.Unflatten(0, (2, 1)))
    with pytest.raises(RuntimeError, match="unflatten"), am.dump(model, tmp_path, "*"):  # noqa: PT012
        for value, size in enumerate((2, 3, 3, 2, 3, 2)):
            with contextlib.suppress(RuntimeError):
                model(torch.full((size,), value))
        model(torch.ones(3))
    for site in "01":
        assert [int(call.max()) for call in am.load(tmp_path, partial=True).calls(site)] == [
            0,
            3,
            5,
        ]


WRITER = """
import itertools, sys, torch, accessmix as am
model = torch.nn.Sequential(*(torch.nn.Identity() for _ in range(3)))
with am.dump(model, sys.argv[1], "*") as writer:
    for step in itertools.count():
        model(torch.full((2**20,), float(step)))
        {each_step}
"""


def assert_whole_passes_and_appendable(folder, least):
    with pytest.raises(am.AccessError, match=r"is not whole.*append=True.*partial=True"):
        am.load(folder)
    count = len(am.load(folder, partial=True).dataset("0", dims=0))
    assert count >= least
    write(folder, [torch.tensor([-1.0])], append=True)
    for site, extra in (("0", [-1]), ("1", []), ("2", [])):
        rows = am.load(folder).dataset(site, dims=0)
        assert [row.unique().item() for row in rows] == [*range(count), *extra]


def test_after_a_kill(tmp_path):
    script = WRITER.format(each_step="print(step, flush=True)")
    with subprocess.Popen(
        [sys.executable, "-c", script, tmp_path], stdout=subprocess.PIPE
    ) as writer:
        try:
            assert any(int(line) == 40 for line in writer.stdout)
            with pytest.raises(am.AccessError, match="Another dump is writing"):
                write(tmp_path, [], append=True)
        finally:
            writer.kill()
    assert_whole_passes_and_appendable(tmp_path, least=16)  # 256 MiB may have been in flight.


def test_a_scope_that_is_never_closed_is_written_at_exit(tmp_path):
    script = """
import gc, sys, torch, accessmix as am
model = torch.nn.ReLU()
am.dump(model, sys.argv[1], "").open()
gc.collect()
model(torch.ones(1))
"""
    run_python("-c", script, tmp_path)
    with pytest.raises(am.AccessError, match="is not whole"):
        am.load(tmp_path)
    assert am.load(tmp_path, partial=True)[""] == 1


@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
@pytest.mark.parametrize("way", ["dump_batches", "with", "finally"])
@pytest.mark.parametrize("done", [0, 2])
def test_a_dump_whose_loader_raised_is_not_whole(tmp_path, error, way, done):
    def loader():
        yield from torch.ones(done, 1)
        raise error

    def run():
        model = nn.Identity()
        if way == "dump_batches":
            am.dump_batches(model, loader(), tmp_path, "", progress=False)
        scope = am.dump(model, tmp_path, "", strict=False)
        with scope if way == "with" else contextlib.closing(scope.open()):
            for x in loader():
                model(x)

    with pytest.raises(error):
        run()
    with pytest.raises(am.AccessError, match=r"is not whole.*partial=True"):
        am.load(tmp_path)
    acts = am.load(tmp_path, partial=True)
    assert sum(len(acts.calls(site)) for site in acts) == done


@posix
def test_a_write_error_reaches_the_caller(tmp_path):
    """A limit on file size fails a write as a full disk does."""
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))"
    script = WRITER.format(each_step=f"if step == 2: writer.flush(); {limit}")
    done = run_python("-c", script, tmp_path, check=False)
    assert "AccessError: Can't write the dump" in done.stderr
    assert_whole_passes_and_appendable(tmp_path, least=3)


@posix
def test_memory_is_flat(tmp_path):
    peak = "print(int(open('/proc/self/status').read().split('VmHWM:')[1].split()[0]) // 1024)"
    script = WRITER.format(each_step=f"if step in (0, 100): {peak}\n        if step == 100: break")
    first, last = map(int, run_python("-c", script, tmp_path).stdout.split())
    shutil.rmtree(tmp_path)
    assert last - first < 256  # MiB, with 1,200 written.


def test_batches_in_and_rows_out(tmp_path, capsys):
    model, x = nn.Sequential(nn.Linear(3, 4), nn.Dropout()), torch.randn(10, 2, 3)
    loader = DataLoader(TensorDataset(x, torch.zeros(10)), batch_size=4)
    loaded = am.dump_batches(model, loader, tmp_path, "1")
    assert "Dumping" in capsys.readouterr().err
    assert model[1].training
    rows = loaded.dataset("1")
    assert_close(rows[-1], model[0](x[-1]))
    assert_close(torch.cat(list(DataLoader(rows, 3, num_workers=2))), model[0](x))
    tokens = pickle.loads(pickle.dumps(loaded.dataset("1", dims=2)))
    assert_close(torch.stack(list(tokens)), model[0](x).flatten(0, 1))


def test_site_names_never_become_paths(tmp_path):
    class Odd(nn.Module, am.AccessMixin):
        def forward(self, x):
            return self.register_accessible_tensor("../../é\x00__metadata__", x)

    model = Odd()
    with am.dump(model, tmp_path / "a/b", "/*"):
        model(torch.ones(1))
    assert dict(am.load(tmp_path / "a/b")) == {"/../../é\x00__metadata__": 1}
    assert all(p.name.startswith("rank0") for p in tmp_path.rglob("*") if p.is_file())


def test_a_dump_of_format_1_opens():
    loaded = am.load(STORED)
    assert list(loaded) == ["0", "1"]
    first = [torch.arange(6.0).view(2, 3), torch.tensor([1 + 2j], dtype=torch.complex128)]
    expected = [*first, torch.empty(0, 2, dtype=torch.bfloat16), torch.tensor(True)]
    assert_close([loaded.calls("0"), loaded.calls("1")], [expected, expected])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ("truncate", r"part0-000000\.safetensors.*bytes"),
        ("remove", r"part0-000000\.safetensors"),
        ("garble", r"part0-000000\.safetensors"),
        ("link", r"part0\.json.*outside its folder"),
        ({"version": 2}, r"part0\.json' has format version 2"),
        (
            {"shards": [{"file": "../x.safetensors", "bytes": 1}]},
            r"part0\.json.*outside its folder",
        ),
        ({"shards": [{"file": "/x.safetensors", "bytes": 1}]}, r"part0\.json.*outside its folder"),
        ({"shards": 7}, r"part0\.json.*not a valid manifest"),
        ({"shards": []}, r"part0\.json' counts 4 records"),
    ],
)
def test_damage_is_an_error_that_names_the_file(tmp_path, damage, message):
    folder = shutil.copytree(STORED, tmp_path / "dump")
    manifest, shard = folder / "rank0of1-part0.json", folder / "rank0of1-part0-000000.safetensors"
    data = shard.read_bytes()
    if isinstance(damage, dict):
        manifest.write_text(json.dumps({**json.loads(manifest.read_text()), **damage}))
    elif damage in ("truncate", "garble"):
        shard.write_bytes(data[:-1] if damage == "truncate" else b"\xff" * len(data))
    else:
        moved = shard.rename(tmp_path / "moved")
        if damage == "link":
            shard.symlink_to(moved)
    with pytest.raises(am.AccessError, match=message):
        am.load(folder)


def test_ids_that_a_reduce_rounds_on_the_way_are_refused(tmp_path):
    with pytest.raises(am.AccessError, match="Cast floats alone"):
        write(tmp_path, [torch.tensor([4097])], reduce=lambda t: t.half().float())
