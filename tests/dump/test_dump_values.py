"""A dump stores a tensor's values, or refuses it."""

import pytest
import torch
from support.helpers import run_python, skip_on_old_torch
from torch import nn
from torch.testing import assert_close

import accessmix as am

IDS = torch.tensor([[1, 2049, 30001], [7, 50255, 70001]])


def stored(folder, tensor, reduce=None):
    model = nn.Identity()
    with am.dump(model, folder, "", reduce=reduce):
        model(tensor)
    return am.load(folder)[""]


def test_a_masked_tensor_is_refused(tmp_path):
    script = """
import sys, torch, accessmix as am
model = torch.nn.Identity()
with am.dump(model, sys.argv[1], ""):
    model(torch.masked.masked_tensor(torch.ones(1000), torch.ones(1000, dtype=torch.bool)))
"""
    done = run_python("-c", script, tmp_path, check=False)
    assert done.returncode == 1
    assert "AccessError: Can't dump '': it is a MaskedTensor" in done.stderr


def test_a_meta_tensor_is_refused(tmp_path):
    with pytest.raises(am.AccessError, match="meta device"):
        stored(tmp_path, torch.ones(2, device="meta"))


def test_a_subclass_that_holds_its_values_is_stored(tmp_path):
    class Image(torch.Tensor):
        pass

    assert_close(stored(tmp_path, torch.ones(2).as_subclass(Image)), torch.ones(2))


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float8_e4m3fn])
def test_a_cast_meant_for_activations_leaves_ids_whole(tmp_path, dtype, compiled):
    skip_on_old_torch(compiled)
    torch.compiler.reset()
    model = nn.Embedding(70002, 1)
    run = torch.compile(lambda x: model(x), backend="eager", fullgraph=True) if compiled else model
    with am.dump(model, tmp_path, ":input", "", reduce=lambda h: h.to(dtype)):
        run(IDS % 2)
        run(IDS)
    loaded = am.load(tmp_path)
    assert_close(loaded.calls(":input"), [IDS % 2, IDS])
    assert loaded.calls("")[0].dtype == dtype


@pytest.mark.parametrize(
    ("ids", "reduce"), [(IDS, lambda t: t[:, -1].half()), (IDS + 2**24, lambda t: t.float())]
)
def test_any_other_reduce_that_rounds_ids_is_refused(tmp_path, ids, reduce):
    with pytest.raises(am.AccessError, match=r"can't hold these integers.*is_floating_point"):
        stored(tmp_path, ids, reduce)


@pytest.mark.parametrize(
    "reduce",
    [
        lambda t: t[:, -1],
        lambda t: t.int(),
        lambda t: t.float(),
        lambda t: t.float().mean(),
        lambda t: t[:, 0].half(),
        lambda t: (t > 5).half(),
        lambda t: (t / 70001).half(),
    ],
)
def test_a_reduce_written_for_integers_runs(tmp_path, reduce):
    assert_close(stored(tmp_path, IDS, reduce), reduce(IDS), rtol=0, atol=0)


def test_an_offloaded_model(tmp_path):
    accelerate = pytest.importorskip("accelerate")
    model, x = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2)), torch.randn(5, 3)
    expected = model(x)
    accelerate.cpu_offload(model, execution_device=torch.device("cpu"))
    assert_close(am.dump_batches(model, [x], tmp_path, "1", progress=False)["1"], expected)


@pytest.mark.parametrize("shape", [(3000, 7), (3, 20001), (4, 0)])
def test_rows_that_cross_the_blocks_of_checksums(tmp_path, shape):
    tensor = torch.randn(shape)
    assert_close(stored(tmp_path, tensor), tensor)
    assert_close(torch.stack(list(am.load(tmp_path).dataset(""))), tensor, rtol=0, atol=0)
