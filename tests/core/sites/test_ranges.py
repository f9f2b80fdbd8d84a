import pytest
import torch
from support.helpers import Net, batch
from torch import nn
from torch.testing import assert_close

import accessmix as am


def sites(model, *selectors):
    with am.capture(model, *selectors) as run:
        model(batch())
    return list(run)


@pytest.mark.parametrize(
    ("braces", "expected"),
    [
        ("{0..11}", range(12)),
        ("{9..10}", [9, 10]),
        ("{3..3}", [3]),
        ("{2..0}", [2, 1, 0]),
        ("{1..11..4}", [1, 5, 9]),
        ("{11..0..5}", [11, 6, 1]),
        ("{0, 4..6, -1}", [0, 4, 5, 6, 11]),
        ("{-3..-1}", [9, 10, 11]),
        ("-12", [0]),
    ],
)
def test_a_range_yields_its_layers_in_the_order_written(braces, expected):
    model = Net(12)
    with am.capture(model, f"blocks.{braces}") as some, am.capture(model, "blocks.*") as every:
        model(batch())
    assert set(some) == {f"blocks.{index}" for index in expected}
    reference = torch.stack([every[f"blocks.{index}"] for index in expected])
    assert_close(some.stack(f"blocks.{braces}"), reference)
    assert_close(every.stack(f"blocks.{braces}"), reference)


def test_a_range_keeps_the_zeros_that_pad_it():
    model = nn.Sequential()
    for index in range(12):
        model.add_module(f"layer{index:02}", nn.Identity())
    assert sites(model, "layer{08..10}") == ["layer08", "layer09", "layer10"]


@pytest.mark.parametrize(
    ("selector", "message"),
    [
        ("blocks.{1..3}", "'blocks.3' matches no module"),
        ("blocks.-4", "'blocks.-4' matches no module"),
        ("blocks.-0", "matches no module"),
        ("blocks.0.-1", "matches no module"),
        ("blocks.{1..-1}", "not from both"),
        ("blocks.{0..999999999}", "more than 1024 alternatives"),
        ("blocks.{0..2..0}", "empty part"),
    ],
)
def test_a_range_that_does_not_fit_is_refused(selector, message):
    with pytest.raises(am.AccessError, match=message):
        am.capture(Net(), selector).open()


def test_a_module_that_is_named_like_an_index_comes_first():
    model = nn.Sequential()
    model.add_module("-1", nn.Identity())
    model.add_module("last", nn.Identity())
    assert sites(model, "-1") == ["-1"]
    assert sites(model, "-2") == ["-1"]


def test_a_dict_of_numbered_layers_counts_as_a_list():
    class Stage(nn.ModuleDict):
        def forward(self, x):
            return [layer(x) for layer in self.values()]

    assert sites(Stage({"10": nn.ReLU(), "9": nn.ReLU()}), "-1") == ["10"]
    with pytest.raises(am.AccessError, match="matches no module"):
        sites(Stage({"a": nn.ReLU()}), "-1")


def test_a_capture_knows_where_the_list_ends_and_a_dump_does_not_guess(tmp_path):
    model = Net()
    with am.capture(model, "blocks.{0,-2}:input") as run, am.dump(model, tmp_path, "blocks.{0..1}"):
        model(batch())
    assert run["blocks.-2:input"] is run["blocks.1:input"]
    assert "blocks.-1:input" not in run
    with pytest.raises(am.AccessError, match="Nothing was recorded"):
        run.stack("blocks.-1:input")

    dump = am.load(tmp_path)
    assert_close(dump.stack("blocks.{1..0}"), torch.stack([dump["blocks.1"], dump["blocks.0"]]))
    assert "blocks.-1" not in dump
    with pytest.raises(am.AccessError, match="Count from its start"):
        dump.stack("blocks.-1")


def test_the_last_layer_follows_a_list_that_grows():
    model = nn.Sequential(nn.Identity())
    with am.edit(model, {"-1": lambda x: x + 1}):
        model.append(nn.ReLU())
        assert model(torch.tensor(-3.0)) == 1


@pytest.mark.parametrize("compiled", [False, True])
def test_a_key_counts_from_the_end(compiled):
    class Several(nn.Module):
        def forward(self, x):
            return {"states": (x, x + 1, x + 2)}

    model = Several()
    call = torch.compile(model, backend="eager", fullgraph=True) if compiled else model
    with am.edit(model, {":output.states.-1": torch.neg}):
        with am.capture(model, ":output.states.-2") as run:
            assert call(torch.ones(()))["states"] == (1, 2, -3)
    assert dict(run) == {":output.states.-2": 2}
