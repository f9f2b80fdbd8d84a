import copy

import pytest
import torch
import transformers
from support.helpers import assert_same_gradients, leaves_no_trace
from support.small_models import IDS, gpt2
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_sequence
from torch.testing import assert_close

import accessmix as am


def t5():
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 2, "num_heads": 2, "vocab_size": 20}
    config = transformers.T5Config(**sizes, decoder_start_token_id=0, eos_token_id=None)
    return transformers.T5ForConditionalGeneration(config).eval()


def changed_by_hand(model, path, change):
    """A copy whose module at `path` has `change` written into its forward."""
    model = copy.deepcopy(model)
    module = model.get_submodule(path)

    class Rewritten(type(module)):
        def forward(self, *args, **kwargs):
            output = super().forward(*args, **kwargs)
            return (change(output[0]), *output[1:]) if isinstance(output, tuple) else change(output)

    module.__class__ = Rewritten
    return model


def test_gpt2_blocks_equal_its_hidden_states():
    model = gpt2()
    with am.capture(model, "transformer.h.*", "transformer.h.0:input", ":output.logits") as run:
        out = model(input_ids=IDS, output_hidden_states=True)
    assert torch.equal(run["transformer.h.0:input"], out.hidden_states[0])
    assert torch.equal(run.stack("transformer.h.{0,1}"), torch.stack(out.hidden_states[1:3]))
    assert torch.equal(model.transformer.ln_f(run["transformer.h.2"]), out.hidden_states[3])
    assert torch.equal(run[":output.logits"], out.logits)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_model_output_keeps_its_type(compiled):
    model = am.WithCaptures(gpt2(), "transformer:output.last_hidden_state")
    call = torch.compile(model, backend="aot_eager", fullgraph=True) if compiled else model
    with am.edit(model, {"model:output.logits": torch.zeros_like}):
        out, _ = call(IDS, use_cache=False)
    assert isinstance(out, transformers.modeling_outputs.CausalLMOutputWithCrossAttentions)
    assert not out.logits.any()
    assert not out["logits"].any()


@pytest.mark.parametrize(("make", "site"), [(gpt2, "transformer.h.1"), (t5, "decoder.block.0")])
def test_an_edit_of_one_generation_step(make, site):
    model = make()
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    factors = iter([1, 1, -3, 1])
    expected = changed_by_hand(model, site, lambda h: h * next(factors)).generate(IDS, **options)
    with am.edit(model, {site: lambda h: h * -3}, calls=2), am.capture(model, "", site) as run:
        found = model.generate(IDS, **options)
    assert_close(found.logits, expected.logits)
    assert_close([logits[:, -1] for logits in run.calls("")], list(expected.logits))
    assert len(run.calls(site)) == 4
    assert not torch.equal(found.logits[2], model.generate(IDS, **options).logits[2])


def test_the_encoder_and_its_gradient():
    model = t5()
    with am.capture(model, "encoder", "encoder.block.0:input.attention_mask", grad=True) as run:
        out = model(input_ids=IDS, attention_mask=IDS != 4, labels=IDS)
    out.encoder_last_hidden_state.retain_grad()
    out.loss.backward()
    assert_close(run["encoder"], out.encoder_last_hidden_state)
    assert_close(run.grad["encoder"], out.encoder_last_hidden_state.grad)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_enable(reentrant):
    model, site, kept = gpt2().train(), "transformer.h.1.mlp.c_fc", []
    reference = changed_by_hand(model, site, lambda h: kept.append(h.cos()) or kept[0])
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    with am.edit(model, {site: torch.cos}), am.capture(model, site) as run:
        loss = model(IDS, labels=IDS).loss
    (loss + run[site].square().sum()).backward()
    (reference(IDS, labels=IDS).loss + kept[0].square().sum()).backward()
    assert_same_gradients(model, reference)


def test_an_rnn_on_a_packed_sequence():
    model = nn.LSTM(3, 4)
    x = pack_sequence([torch.randn(5, 3), torch.randn(2, 3)])
    out, (hidden, cell) = model(x)
    with am.edit(model, {"": torch.neg}), am.capture(model, "", ":output.1.*", grad=True) as run:
        edited, _ = model(x)
    assert isinstance(edited, PackedSequence)
    assert_close(edited.batch_sizes, out.batch_sizes)
    assert_close(dict(run), {"": -out.data, ":output.1.0": hidden, ":output.1.1": cell})
    edited.data.square().sum().backward()
    assert_close(run.grad[""], -2 * out.data)


@pytest.mark.parametrize("how", ["capture", "on one layer", "compiled"])
def test_a_transformer_encoder_in_eval_gives_plain_tensors(how):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 2).eval()
    x, padding = torch.randn(2, 4, 8), torch.tensor([[0, 0, 0, 0], [0, 0, 1, 1]]).bool()
    expected = model.layers[0](x, src_key_padding_mask=padding)  # With gradients: not fused.
    with torch.no_grad(), leaves_no_trace(model):
        if how == "compiled":
            wrapped = am.WithCaptures(model, "layers.0.norm2")
            _, run = torch.compile(wrapped, backend="aot_eager", fullgraph=True)(
                x, src_key_padding_mask=padding
            )
        else:
            on = (model, "layers.0.norm2") if how == "capture" else (model.layers[0], "")
            with am.capture(*on) as run:
                model(x, src_key_padding_mask=padding)
    (found,) = run.values()
    assert not found.is_nested
    assert_close(found, expected)


def test_tensordict():
    from tensordict import TensorDict

    from accessmix.integrations.tensordict import CaptureModule, to_tensordict

    model = nn.Sequential(nn.Conv1d(2, 3, 1), nn.ReLU(), nn.Flatten())
    x = torch.randn(4, 5, 2, 7)
    with am.capture(model, "0") as run:
        out = model(x.flatten(0, 1))
    assert_close(to_tensordict(run, [20])[3]["0"], run["0"][3])
    with pytest.raises(am.AccessError, match="'0' has the shape"):
        to_tensordict(run, [4])
    for in_keys in (["x"], {"input": "x"}):
        module = CaptureModule(model, "0", in_keys=in_keys, out_keys=["y"], key="inside")
        data = module(TensorDict({"x": x}, [4, 5]))
        assert_close(data["y"], out.unflatten(0, (4, 5)))
        assert_close(data["inside", "0"], run["0"].unflatten(0, (4, 5)))
