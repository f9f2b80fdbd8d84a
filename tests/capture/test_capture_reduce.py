"""A `reduce` for each selector, one that returns several tensors, `cat` and `save`."""

import pickle

import pytest
import torch
from safetensors.torch import load_file
from support.helpers import Net, assert_same_gradients, batch, by_hand, skip_on_old_torch
from torch import nn
from torch.testing import assert_close

import accessmix as am


def moments(h):
    return {"mean": h.mean(-1), "std": h.std(-1)}


def test_each_site_takes_the_first_function_that_matches():
    model = Net()
    sites = by_hand(model, batch())[1]
    reduce = {"blocks.0": None, "blocks.1": torch.sum, "blocks.*": torch.mean, "**/h*": torch.max}
    with am.capture(model, "embed", "blocks.*", "blocks.1/hidden", reduce=reduce) as run:
        model(batch())
    expected = {
        "embed": sites["embed"],
        "blocks.0": sites["blocks.0"],
        "blocks.1/hidden": sites["blocks.1/hidden"].max(),
        "blocks.1": sites["blocks.1"].sum(),
        "blocks.2": sites["blocks.2"].mean(),
    }
    assert_close(dict(run), expected)


def test_the_dict_alone_selects_sites_and_tells_keys_apart():
    model, x = nn.LSTM(2, 3), torch.randn(4, 2)
    with am.capture(model, reduce={":output.0": torch.sum, ":output.1.*": torch.min}) as run:
        out, (h, c) = model(x)
    assert_close(list(run.values()), [out.sum(), h.min(), c.min()])


def test_a_module_that_is_swapped_in_gets_its_function():
    model = nn.Sequential(nn.Identity())
    with am.capture(model, "*", reduce={"*": torch.sum}) as run:
        model.append(nn.Identity())
        model(torch.ones(3))
    assert dict(run) == {"0": 3, "1": 3}


@pytest.mark.parametrize(
    ("reduce", "message"),
    [
        ({"block.0": torch.sum}, "matches no module"),
        ({"head": torch.sum}, "for 'head' applies to no site"),
        ({"blocks.0:input": torch.sum}, "applies to no site"),
        ({"blocks.0:output.3": torch.sum}, "applies to no site"),
        ({"**": torch.sum, "blocks.0": torch.mean}, "narrower selector first"),
        ({"blocks.0": "mean"}, "can.t import .mean.. Give its full dotted path"),
        (lambda h: (h, 1), "tuple of tensors"),
        (lambda h: {0: h}, "dict from text"),
        (lambda h: (), "tuple of tensors"),
        (lambda h: {str(len(h)): h}, "mapping with '4' and then a mapping with '2'"),
    ],
)
def test_a_reduce_that_would_mislead_is_refused(reduce, message):
    model = Net()
    with pytest.raises(am.AccessError, match=message):
        with am.capture(model, "blocks.*", reduce=reduce):
            model(batch()), model(batch(size=2))


def test_fields_are_read_together_or_by_name():
    model = Net()
    sites = by_hand(model, batch())[1]
    reduce = {"embed": lambda h: h.topk(2), "blocks.*": moments, "head": lambda h: [h, -h]}
    with am.capture(model, reduce=reduce) as run:
        out = model(batch())
    assert list(run)[:4] == ["embed#values", "embed#indices", "blocks.0#mean", "blocks.0#std"]
    assert all(isinstance(value, torch.Tensor) for value in run.values())
    assert "embed" in run
    assert_close(pickle.loads(pickle.dumps(run["embed"])).indices, sites["embed"].topk(2).indices)
    assert_close(run["head:output"], (out, -out))
    assert_close(run.calls("blocks.1"), [moments(sites["blocks.1"])])
    stacked = moments(torch.stack([sites[f"blocks.{n}"] for n in range(3)]))
    assert_close(run.stack("blocks.*"), stacked)
    assert_close(run.stack("blocks.*#std"), stacked["std"])
    with pytest.raises(am.AccessError, match="different fields"):
        run.stack("embed", "blocks.0")


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("compiled", [False, True])
def test_fields_train_the_model_and_have_gradients(compiled, reentrant):
    skip_on_old_torch(compiled)
    torch.compiler.reset()
    model, reference = Net(2, reentrant=reentrant), Net(2)
    reference.load_state_dict(model.state_dict())
    step = torch.compile(lambda x: model(x), backend="aot_eager", fullgraph=True)
    reduce = {"blocks.0.down": moments, "blocks.1.down": lambda h: h.max(-1)}
    with am.capture(model, "blocks.*.down", "embed", reduce=reduce) as run:
        with am.capture(model, "head:input", "embed", reduce={"embed": moments}, grad=True) as back:
            out = (step if compiled else model)(batch())
    (out.sum() + run["blocks.0.down"]["std"].sum() + run["blocks.1.down"].values.sum()).backward()
    out, sites = by_hand(reference, batch())
    first, second = sites["blocks.0.down"], sites["blocks.1.down"]
    (out.sum() + first.std(-1).sum() + second.max(-1).values.sum()).backward()
    assert_same_gradients(model, reference)
    assert list(back.grad) == ["embed#mean", "embed#std", "head:input"]
    assert_close(back.grad["embed"], moments(sites["embed"].grad))


def test_an_edit_reads_fields_again_in_a_recomputation():
    found = []
    for reentrant in (None, False):
        torch.manual_seed(0)
        model = Net(1, reentrant=reentrant)
        with am.capture(model, "blocks.0.up", reduce=moments) as run:
            scale = {"blocks.0.down": lambda h: h * run["blocks.0.up"]["std"][..., None]}
            with am.edit(model, scale):
                model(batch()).sum().backward()
        found.append(model)
    assert_same_gradients(*found)


def test_stop_waits_for_the_last_field():
    model = Net()
    with am.capture(model, "embed", reduce=moments, stop=True) as run:
        model(batch())
        pytest.fail("The block went on.")
    assert_close(run["embed"], moments(model.embed(batch())))


def captured(*tensors):
    model = nn.Identity()
    with am.capture(model, "") as run:
        for tensor in tensors:
            model(torch.as_tensor(tensor))
    return run


def test_cat_fills_up_on_either_side():
    run = captured([[[1]]], [[[2, 3], [4, 5]]])
    assert run.cat("", 0, pad=-1).tolist() == [[[1, -1], [-1, -1]], [[2, 3], [4, 5]]]
    assert run.cat("", -2, pad=0, side="left").tolist() == [[[0, 1], [2, 3], [4, 5]]]


def test_cat_keeps_the_graph():
    x = torch.ones(1, 2, requires_grad=True)
    captured(x, x[:, :1]).cat("", 0, pad=0).sum().backward()
    assert x.grad.tolist() == [[2, 1]]


@pytest.mark.parametrize(
    ("second", "options", "message"),
    [
        ([[1]], {"dim": 0}, "along dim=1"),
        ([[1.5, 2]], {"dim": 0}, "call 1 is torch.float32"),
        ([1, 2], {"dim": 0, "pad": 0}, "Read them apart"),
        ([[1]], {"dim": 2}, "dim can't be 2"),
        ([[1]], {"dim": 0, "pad": 0.5}, "can't hold pad"),
        ([[1]], {"dim": 0, "pad": float("nan")}, "can't hold pad"),
        ([[1]], {"dim": 0, "pad": 0, "side": "end"}, "side must be"),
    ],
)
def test_cat_refuses(second, options, message):
    with pytest.raises(am.AccessError, match=message):
        captured([[1, 2]], second).cat("", **options)


def test_a_capture_and_its_gradients_are_saved_as_dumps(tmp_path):
    model = Net()
    with am.capture(model, "blocks.*", "head", reduce={"head": moments}, grad=True) as run:
        (model(batch()).sum() + model(batch(size=1)).sum()).backward()
    for name, kept in (("values", run), ("gradients", run.grad)):
        kept.save(tmp_path / name, metadata={"of": name})
        loaded = am.load(tmp_path / name)
        backward = ["head#mean", "head#std", "blocks.2", "blocks.1", "blocks.0"]
        order = backward if name == "gradients" else list(kept)
        assert (list(loaded), loaded.metadata) == (order, {"of": name})
        for site in ("blocks.1", "head"):
            assert_close(loaded.calls(site), kept.calls(site), rtol=0, atol=0)
    with pytest.raises(am.AccessError, match="not empty"):
        run.save(tmp_path / "values")
    run.save(tmp_path / "values", append=True)
    (rows,) = am.load(tmp_path / "values").batches("blocks.0", "head", size=10)
    assert_close(rows["head#std"], run.cat("head", 0)["std"].repeat(2, 1))


def test_a_save_keeps_the_order_of_execution(tmp_path):
    model = nn.Sequential(nn.Identity(), nn.Identity())
    with am.capture(model, "*") as run:
        for step, layer in enumerate([0, 0, 1, 0, 1]):
            model[layer](torch.tensor(step))
    run.save(tmp_path)
    stored = load_file(next(tmp_path.glob("*.safetensors")))
    assert [stored[str(number)] for number in range(5)] == [0, 1, 2, 3, 4]


def test_a_save_that_fails_saves_nothing(tmp_path):
    with pytest.raises(am.AccessError, match="sparse"):
        captured([1.0], torch.ones(1).to_sparse()).save(tmp_path)
    captured([2.0]).save(tmp_path)
    assert am.load(tmp_path)[""] == 2
