import re
import sys

import pytest
import torch
import transformers
from support.helpers import Calls, Net, batch, leaves_no_trace
from support.small_models import IDS, gpt2
from torch import nn

import accessmix as am


def sites_shown(text):
    return re.findall(r"^[│ ]*[├└] (\S+)", text, re.MULTILINE)


def test_each_function_row_is_a_selector_of_tensors_with_its_shapes():
    model = gpt2()
    with leaves_no_trace(model):
        rows = am.tracer(model, functions=True)(IDS)
    plain = am.trace(model, IDS)
    assert [row.path for row in rows if not row.function] == [row.path for row in plain]
    assert [row.path for row in rows.layers()] == [row.path for row in plain.layers()]
    functions = [row for row in rows if row.function and "h.1" in row.path]
    assert {"attention", "add", "split", "layer_norm"} < {row.function for row in functions}
    for row in functions:
        inputs = [f"{row.path}:input.{key}" for key in row.input_keys]
        outputs = [f"{row.path}:output.{key}".rstrip(".") for key in row.output_keys]
        with am.capture(model, inputs, outputs, [f"{row.path}/{n}" for n in row.registered]) as run:
            model(IDS)
        assert [run[site].shape for site in inputs + outputs] == row.inputs + row.outputs


def test_functions_of_some_modules_stand_among_their_children():
    model = Net(2)
    rows = am.tracer(model, functions="blocks.-1")(batch())
    inside = [row.path.removeprefix("blocks.1") for row in rows if row.depth == 2][3:]
    assert inside == [".up", ".act", "@sin", ".down", "@tanh", "@add"]
    assert rows[0].parameters == sum(row.parameters for row in rows if row.depth == 1)


def test_a_function_is_numbered_anew_in_each_call_of_its_module():
    twice = Calls(lambda x: x + torch.ones(2) + 1)
    rows = am.tracer(nn.Sequential(twice, twice), functions=True)(am.Shape(2))
    assert [row.path for row in rows[1:]] == ["0", "0@ones", "0@add.0", "0@add.1"] * 2


def test_generate():
    model = gpt2()
    options = {"attention_mask": torch.ones_like(IDS), "pad_token_id": 0, "max_new_tokens": 6}
    rows = am.tracer(model, method="generate")(IDS, **options)
    assert [row.inputs for row in rows if row.path == "transformer.wte"] == [[(2, 4)]] + [
        [(2, 1)]
    ] * 5
    text = rows.format(depth=0)
    assert re.findall(r"GPT2LMHeadModel( .5)?", text) == ["", " \N{MULTIPLICATION SIGN}5"]


def test_sizes_that_grow_from_call_to_call_are_shown_as_a_range():
    class Grows(nn.Sequential):
        def run(self, x):
            return [self(x[:length]) for length in (2, 3, 4, 1)]

    text = str(am.tracer(Grows(nn.ReLU()), method="run")(am.Shape(4, 7)))
    assert re.findall(r"float32\[(.*?), 7\]", text) == ["2..4"] * 4 + ["1"] * 4


@pytest.mark.parametrize("has_rich", [True, False])
def test_a_model_of_30_layers_fits_one_screen(has_rich, monkeypatch):
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=30))
    rows = am.trace(model, am.Shape(1, 16, dtype=torch.long))
    if not has_rich:
        monkeypatch.setitem(sys.modules, "rich", None)
    assert len(str(rows).splitlines()) < 35 < len(rows) < len(rows.format(fold=False).splitlines())
    assert rows._repr_html_().count("<tr>") < 25
    assert sites_shown(rows.format(depth=2)) == [
        "model",
        *(f"model.{name}" for name in ("embed_tokens", "rotary_emb", "layers.{0..29}", "norm")),
        "lm_head",
    ]


def test_only_what_is_alike_is_folded_and_every_line_is_a_selector():
    def block(width):
        return nn.Sequential(nn.Linear(4, width), nn.Linear(width, 4))

    widths = [8, 8, 8, 2, 8, 8]
    deep = nn.Sequential(*(layer for _ in range(5) for layer in (nn.Linear(4, 4), nn.ReLU())))
    model = nn.Sequential(nn.Sequential(*map(block, widths)), deep)
    model[1][0].unused = nn.ModuleList(nn.ReLU() for _ in range(9))
    rows = am.trace(model, am.Shape(1, 4))
    shown = sites_shown(str(rows))
    assert [site for site in shown if site.replace("..", "").count(".") == 1] == [
        *("0.{0..2}", "0.3", "0.{4..5}"),
        *("1.{0..8..2}", "1.{1..9..2}"),
    ]
    with am.capture(model, shown) as run:
        model(torch.ones(1, 4))
    assert sorted(run) == sorted(row.path for row in rows[1:])
    assert str(rows).endswith("Not called: 1.0.unused, 1.0.unused.{0..8}")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "generat"}, "Nearest: 'generate'"),
        ({"functions": "transformer.h.9"}, "matches no module"),
        ({"functions": "transformer.h.0@add"}, "takes True, or modules"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(am.AccessError, match=message):
        am.tracer(gpt2(), **options)
