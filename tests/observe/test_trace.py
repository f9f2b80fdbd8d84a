import copy
import random
import sys

import pytest
import torch
import transformers
from support.helpers import Net, batch, leaves_no_trace
from support.small_models import IDS, cnn, gpt2
from torch import nn
from torch.testing import assert_close

import accessmix as am


def test_a_row_for_each_call_in_order_of_entry():
    model = cnn().double()
    rows = am.trace(model, am.Shape(2, 3, 8, 8))
    assert [row.path for row in rows] == ["", "0", "1", "2", "2.0", "2.1", "2.2", "1", "3", "4"]
    assert (rows[1].inputs, rows[1].outputs) == ([(2, 3, 8, 8)], [(2, 4, 6, 6)])
    assert (rows[1].module, rows[1].output_dtypes) == (model[0], [torch.float64])
    assert rows[3].parameters == 4 * 4 * 9 + 4 + 8
    assert [r.path for r in rows.layers(exclude=[nn.ReLU, nn.Dropout])] == [
        "0",
        "2.0",
        "2.1",
        "3",
        "4",
    ]
    assert [r.path for r in am.trace(Net(2), batch()).layers(stop_at=am.AccessMixin)] == [
        "embed",
        "blocks.0",
        "blocks.1",
        "head",
    ]


def test_registered_names_and_modules_that_never_ran():
    model = Net(1)
    model.blocks[0].compile(backend=lambda *_: pytest.fail("a trace compiled"))
    rows = am.trace(model, x=batch())
    assert {row.path: row.registered for row in rows if row.registered} == {"blocks.0": ["hidden"]}
    assert rows.not_called == ["blocks"]
    assert "│ └ blocks.0.down" in str(rows)
    assert "Not called: blocks" in str(rows)


def test_nested_values_and_tied_weights():
    lstm = am.trace(nn.LSTM(3, 4), am.Shape(5, 3), (am.Shape(1, 4), am.Shape((1, 4))))[0]
    assert lstm.inputs == [(5, 3), (1, 4), (1, 4)]
    assert (lstm.input_keys, lstm.output_keys) == (["input", "hx.0", "hx.1"], ["0", "1.0", "1.1"])
    model = gpt2()
    rows = am.trace(model, IDS)
    assert rows[0].parameters == model.num_parameters() == sum(r.parameters for r in rows.layers())
    assert rows[0].outputs == [(2, 4, 20)]


def test_a_7b_model_on_the_meta_device():
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig())
    rows = am.trace(model, input_ids=am.Shape(1, 16, dtype=torch.long))
    assert rows[0].parameters == 6_738_415_616
    assert rows[-1].outputs == [(1, 16, 32000)]


class Forgetful(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.count, self.seen = cnn(), 0, []

    def forward(self, x):
        self.count += 1
        self.new = random.random()
        self.seen.append(x)
        out = self.inner(x)
        self.eval()
        return out


@pytest.mark.parametrize("size", [8, 9])
def test_nothing_changes_even_if_forward_fails(size):
    model = Forgetful()
    model.inner[0].eval()
    pending = model.inner(torch.randn(2, 3, 8, 8)).sum()
    before, buffers = copy.deepcopy(model), list(model.buffers())
    states = torch.get_rng_state(), random.getstate()
    with leaves_no_trace(model), am.capture(model, "inner", strict=False) as run:
        if size == 8:
            am.trace(model, am.Shape(2, 3, size, size))
        else:
            with pytest.raises(am.AccessError, match=r"'inner.4', a Linear, .* float32\[2, 100\]"):
                am.trace(model, am.Shape(2, 3, size, size))
    assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert all(now is then for now, then in zip(model.buffers(), buffers, strict=True))
    assert [m.training for m in model.modules()] == [m.training for m in before.modules()]
    assert (model.count, model.seen, len(run)) == (0, [], 0)
    assert torch.equal(torch.get_rng_state(), states[0])
    assert random.getstate() == states[1]
    pending.backward()


def test_names_stay_text(monkeypatch):
    model = nn.Sequential()
    model.add_module("<b>[red]x[/red]\x1b", nn.ReLU())
    rows = am.trace(model, batch())
    assert "<b>[red]x[/red]\\x1b" in str(rows)
    assert "&lt;b&gt;[red]" in rows._repr_html_()
    assert "<b>" not in rows._repr_html_()
    monkeypatch.setitem(sys.modules, "rich", None)
    assert "<b>[red]x[/red]\\x1b\tReLU" in str(rows)


class Codebook(nn.Module):
    def __init__(self, update):
        super().__init__()
        self.codes, self.usage, self.update = nn.Parameter(torch.ones(2)), [torch.ones(2)], update

    def forward(self, x):
        self.update(self, x)
        return x * self.codes


UPDATES = {
    "through .data": lambda layer, x: layer.codes.data.lerp_(x, 0.5),
    "in place": lambda layer, x: layer.codes[0].copy_(x[0]),
    "assigned": lambda layer, x: setattr(layer.codes, "data", x.clone()),
    "out=": lambda layer, x: torch.add(x, x, out=layer.codes),
    "a plain tensor": lambda layer, x: layer.usage[0].add_(x),
    "frozen": lambda layer, x: layer.codes.requires_grad_(False),
}


@pytest.mark.parametrize("update", UPDATES)
@pytest.mark.parametrize("tool", ["trace", "materialize"])
def test_a_layer_that_learns_in_its_forward_pass(update, tool):
    model, x = Codebook(UPDATES[update]), torch.randn(2)
    pending = model.codes.square().sum()
    if tool == "trace":
        am.trace(model, x)
    else:
        am.WithAuxLosses(model, {"mean": am.Term("", torch.mean)}).materialize(x)
    pending.backward()
    assert (model.codes.tolist(), model.usage[0].tolist()) == ([1, 1], [1, 1])
    assert model.codes.grad.tolist() == [2, 2]


def test_lazy_layers_are_counted_and_learn_nothing():
    model = nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d())
    assert [row.parameters for row in am.trace(model, am.Shape(5, 4))] == [21, 15, 6]
    assert (model[1].num_batches_tracked, model[1].running_mean.tolist()) == (0, [0, 0, 0])


@pytest.mark.filterwarnings("ignore")
def test_helpers_are_not_layers():
    model = nn.Sequential(
        nn.utils.parametrizations.weight_norm(nn.Linear(2, 2)),
        torch.ao.nn.qat.Linear(2, 2, qconfig=torch.ao.quantization.get_default_qat_qconfig()),
        torch.ao.nn.quantized.dynamic.Linear(2, 2),
    )
    assert [row.path for row in am.trace(model, am.Shape(1, 2)).layers()] == ["0", "1", "2"]
    with am.monitor(model, grad=False) as monitor:
        model(torch.ones(1, 2))
    assert monitor.sites == ["0", "1", "2"]


def test_a_model_that_accelerate_has_offloaded():
    from accelerate import cpu_offload

    model = cpu_offload(nn.Sequential(nn.Linear(2, 3)), execution_device="cpu")
    assert am.trace(model, am.Shape(4, 2))[0].outputs == [(4, 3)]
