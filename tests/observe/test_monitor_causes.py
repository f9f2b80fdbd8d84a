"""`summary` on real architectures: quiet when they are healthy, and naming a planted fault."""

import contextlib
import io
import pickle

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import accessmix as am

SIZES = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}


def gpt2(layers=5):
    config = transformers.GPT2Config(n_layer=layers, n_embd=16, n_head=2, vocab_size=32)
    return transformers.GPT2LMHeadModel(config)


def llama(layers=5):
    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(num_hidden_layers=layers, **SIZES)
    )


def bert(layers=5):
    return transformers.BertForMaskedLM(transformers.BertConfig(num_hidden_layers=layers, **SIZES))


def opt(layers=5):
    config = transformers.OPTConfig(num_hidden_layers=layers, ffn_dim=32, **SIZES)
    return transformers.OPTForCausalLM(config)


def gemma(layers=5):
    # A padding token's embedding is 0, which makes its gradient explode in every norm.
    config = transformers.Gemma2Config(
        num_hidden_layers=layers, num_key_value_heads=2, head_dim=8, pad_token_id=None, **SIZES
    )
    return transformers.Gemma2ForCausalLM(config)


UP = {
    gpt2: "transformer.h.{}.mlp.c_fc",
    llama: "model.layers.{}.mlp.up_proj",
    bert: "bert.encoder.layer.{}.intermediate.dense",
}


def train(model, steps, fault=lambda step: None, sites=(), lr=1e-3):
    """`fault` is called before each step, and may return a scope for it."""
    optimizer = torch.optim.Adam(model.parameters(), lr)
    with am.monitor(model, *sites) as monitor:
        for step in range(steps):
            ids = torch.randint(32, (4, 8))
            with fault(step) or contextlib.nullcontext():
                loss = model(input_ids=ids, labels=ids).loss
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    return monitor


def scaling(layer, factor, at):
    def fault(step):
        if step == at:
            layer.weight.data *= factor

    return fault


def causes(monitor):
    return [(kind, site, grad) for kind, site, grad, _ in monitor.summary()]


@pytest.mark.parametrize("build", [gpt2, llama, bert, opt])
def test_a_healthy_transformer_has_no_finding(build):
    assert train(build(12), 4).summary().all == []


def test_masks_and_ids_among_the_sites_are_no_findings():
    model = gpt2()
    model.set_attn_implementation("eager")
    monitor = train(model, 2, sites=["**", "**:input.*"])
    assert any("attention_mask" in site for site in monitor.sites)
    assert monitor.summary().all == []


@pytest.mark.parametrize(("block", "at"), [(0, 0), (2, 0), (4, 0), (2, 3)])
@pytest.mark.parametrize("build", UP)
def test_weights_in_the_wrong_unit(build, block, at):
    model, site = build(), UP[build].format(block)
    summary = train(model, 5, scaling(model.get_submodule(site), 1000, at)).summary()
    assert [finding[:3] for finding in summary] == [("outlying", site, False)]
    assert f"from step {at} on" in summary[0].detail
    assert len(summary.all) > 1


@pytest.mark.parametrize("site", ["transformer.wpe", "transformer.ln_f"])
def test_a_fault_outside_the_blocks(site):
    model = gpt2()
    assert causes(train(model, 2, scaling(model.get_submodule(site), 5000, 0)))[0][1] == site


@pytest.mark.parametrize("block", [0, 1, 3])
def test_with_only_the_blocks_selected(block):
    model = gpt2()
    fault = scaling(model.transformer.h[block].mlp.c_proj, 1e5, 0)
    monitor = train(model, 2, fault, ["transformer.h.*"])
    assert causes(monitor)[0][1] == f"transformer.h.{block}"


def test_two_faults_are_two_causes():
    model, sites = gpt2(8), [UP[gpt2].format(block) for block in (1, 6)]
    for site in sites:
        model.get_submodule(site).weight.data *= 200
    assert [site for _, site, _ in causes(train(model, 2))] == sites


@pytest.mark.parametrize("grad", [False, True])
def test_a_spike_that_has_passed(grad):
    model, site = gpt2(), "transformer.h.3.ln_2"

    def fault(step):
        return am.edit(model, {site: lambda t: t * 1e3}, grad=grad) if step == 4 else None

    summary = train(model, 9, fault).summary()
    assert [finding[:3] for finding in summary] == [("spike", site, grad)]
    assert "in step 4" in summary[0].detail


@pytest.mark.parametrize("at", [0, 2])
@pytest.mark.parametrize(("units", "words"), [(32, "100.0% zeros"), (20, "62% of its units")])
def test_dead_units(units, words, at):
    model = opt()

    def fault(step):
        if step == at:
            model.model.decoder.layers[2].fc1.bias.data[:units] = -100

    summary = train(model, 6, fault).summary()
    assert [f[:3] for f in summary] == [("dead", "model.decoder.layers.2.activation_fn", False)]
    assert words in summary[0].detail


@pytest.mark.parametrize("block", [0, 2, 4])
@pytest.mark.parametrize(("factor", "kind"), [(1e-6, "vanishing"), (1e6, "exploding")])
def test_a_gradient_that_breaks_at_one_place(factor, kind, block):
    model, site = gpt2(), f"transformer.h.{block}.ln_2"
    with am.edit(model, {site: lambda gradient: gradient * factor}, grad=True):
        assert causes(train(model, 2)) == [(kind, site, True)]


@pytest.mark.parametrize("block", [2, 3])
@pytest.mark.parametrize("build", [llama, bert, gemma])
def test_a_gradient_that_explodes_near_the_loss_is_not_taken_to_vanish_there(build, block):
    model = build(4)
    branch = UP.get(build, UP[llama]).format(block)
    with am.edit(model, {f"{branch}:input": lambda gradient: gradient * 1e5}, grad=True):
        monitor = train(model, 2)
    kind, site, grad = causes(monitor)[0]
    assert grad
    assert kind != "vanishing"
    assert 0 < monitor.sites.index(branch) - monitor.sites.index(site) <= 3


def test_the_small_gradients_of_a_side_branch_do_not_vanish():
    class Gated(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate, self.out = nn.Linear(8, 8), nn.Linear(8, 8)

        def forward(self, x):
            return x + self.out(x) * (1 + 1e-5 * self.gate(x))

    model = nn.Sequential(nn.Linear(8, 8), Gated(), Gated(), nn.Linear(8, 8))
    with am.monitor(model) as monitor:
        model(torch.randn(4, 8)).square().mean().backward()
    assert monitor.summary().all == []


@pytest.mark.parametrize("at", [0, 3])
@pytest.mark.parametrize("shared", [nn.Dropout, nn.ReLU])
@pytest.mark.parametrize("layer", ["first", "second"])
def test_a_layer_that_is_called_twice_is_not_blamed_for_what_lies_between(layer, shared, at):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second, self.shared = nn.Linear(16, 16), nn.Linear(16, 16), shared()

        def forward(self, x):
            return F.layer_norm(x + self.shared(self.second(self.shared(self.first(x)))), [16])

    model = nn.Sequential(*(Block() for _ in range(4)))
    fault = scaling(model[2].get_submodule(layer), 1000, at)
    with am.monitor(model, grad=False) as monitor:
        for step in range(6):
            fault(step)
            model(torch.randn(32, 16))
    assert causes(monitor)[0][1] == f"2.{layer}"


def test_a_deep_stack_of_sigmoids():
    model = nn.Sequential(*(m for _ in range(12) for m in (nn.Linear(16, 16), nn.Sigmoid())))
    with am.monitor(model) as monitor:
        model(torch.randn(8, 16)).square().mean().backward()
    assert [(kind, grad) for kind, _, grad in causes(monitor)] == [("vanishing", True)]


def test_a_slow_divergence():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    with am.monitor(model, grad=False) as monitor:
        for _ in range(30):
            model(torch.randn(8, 4))
            model[1].weight.data *= 1.4
    assert causes(monitor) == [("exploding", "1", False)]


def test_what_leads_to_an_overflow_is_named_after_it():
    model, site = llama().half(), "model.layers.2.post_attention_layernorm"
    monitor = train(model, 1, scaling(model.get_submodule(site), 1e4, 0))
    assert [(kind, site) for kind, site, _ in causes(monitor)] == [
        ("nonfinite", monitor.first_nonfinite.site),
        ("outlying", site),
    ]


def test_a_nan_is_one_cause_with_many_effects():
    model, site = gpt2(), UP[gpt2].format(3)
    summary = train(model, 4, scaling(model.get_submodule(site), torch.nan, 2)).summary()
    assert [finding[:3] for finding in summary] == [("nonfinite", site, False)]
    assert len(summary.all) > 50
    assert pickle.loads(pickle.dumps(summary)).all == summary.all


class Mixture(nn.Module):
    """Its last expert gets no tokens after the first `busy` steps."""

    def __init__(self, dispatch, busy):
        super().__init__()
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(8, 8, bias=False), nn.ReLU(), nn.Linear(8, 8, bias=False))
            for _ in range(4)
        )
        self.dispatch, self.busy = dispatch, busy

    def forward(self, x):
        self.busy -= 1
        choice = torch.arange(len(x)) % (4 if self.busy >= 0 else 3)
        for index, expert in enumerate(self.experts):
            chosen = choice == index
            if self.dispatch == "padding":
                x = x + expert(x * chosen[:, None])
            elif self.dispatch == "weights":
                x = x + expert(x) * chosen[:, None]
            elif self.dispatch == "rows" or chosen.any():
                x = x.index_add(0, chosen.nonzero()[:, 0], expert(x[chosen]))
        return x


@pytest.mark.parametrize("busy", [0, 2])
@pytest.mark.parametrize("dispatch", ["rows", "skipping", "padding", "weights"])
def test_an_expert_with_no_tokens(dispatch, busy):
    model = Mixture(dispatch, busy)
    with am.monitor(model) as monitor:
        for _ in range(6):
            model(torch.randn(32, 8)).square().mean().backward()
    assert monitor.summary().all == []


def test_a_short_last_batch_is_no_spike():
    model = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 3))
    with am.monitor(model) as monitor:
        for size in [2048] * 5 + [1]:
            F.cross_entropy(model(torch.randn(size, 8)), torch.randint(3, (size,))).backward()
    assert monitor.summary().all == []


def test_plots_are_grouped_by_the_kind_of_layer():
    model, site = gpt2(12), UP[gpt2].format(6)
    monitor = train(model, 2, scaling(model.get_submodule(site), 1000, 0))
    expected = [monitor.series(UP[gpt2].format(block)).tolist() for block in range(12)]
    depth, over_time, heatmap = (
        monitor.plot_depth(),
        monitor.plot_over_time(),
        monitor.plot_heatmap(),
    )

    line = next(line for line in depth.axes[0].lines if line.get_label() == "mlp.c_fc")
    assert list(line.get_ydata()) == pytest.approx([series[-1] for series in expected])
    assert [text.get_text() for text in depth.axes[0].texts] == [site]
    panel = next(axes for axes in over_time.axes if axes.get_title() == "mlp.c_fc")
    assert [list(line.get_ydata()) for line in panel.lines] == list(map(pytest.approx, expected))
    axes = heatmap.axes[0]
    middle = next(t for t in axes.get_yticklabels() if "c_fc" in t.get_text()).get_position()[1]
    band = axes.collections[0].get_array()[int(middle - 5.5) : int(middle + 6.5)]
    assert band.tolist() == list(map(pytest.approx, expected))
    for figure in (depth, over_time, heatmap):
        figure.savefig(io.BytesIO(), dpi=10)


def test_the_first_nan_outranks_an_earlier_spike():
    model, site = gpt2(12), UP[gpt2].format(7)

    def fault(step):
        if step == 15:
            model.get_submodule(site).weight.data[0, 0] = torch.nan
        return am.edit(model, {"transformer.h.3.ln_2": lambda t: t * 1e3}) if step == 6 else None

    summary = train(model, 18, fault).summary()
    assert [finding[:2] for finding in summary] == [
        ("nonfinite", site),
        ("spike", "transformer.h.3.ln_2"),
    ]
    assert summary.all[0] == summary[0]
    assert "in step 15" in summary[0].detail


def test_a_tiny_gradient_that_is_less_tiny_in_one_block_is_no_finding():
    model, site = llama(12), "model.layers.0.self_attn.q_proj"
    with am.edit(model, {site: lambda gradient: gradient * 150}, grad=True):
        assert train(model, 2).summary().all == []
