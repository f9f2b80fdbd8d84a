"""The scores and weights inside fused attention, against attention written out step by step."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
import transformers
from support.helpers import assert_same_gradients, skip_on_old_torch
from torch import nn
from torch.nn.attention.bias import causal_lower_right
from torch.testing import assert_close

import accessmix as am

INSIDE = ("@attention/scores", "@attention/weights")
QUERIES, KEYS = 3, 5


class Attends(nn.Module):
    def forward(self, query, key, value, **options):
        return F.scaled_dot_product_attention(query, key, value, **options)


def may_see():
    """The second query sees nothing."""
    return torch.tensor([[1, 0, 1, 1, 0], [0, 0, 0, 0, 0], [0, 1, 1, 0, 1]], dtype=torch.bool)


def bias(allowed):
    return torch.zeros(allowed.shape).masked_fill(~allowed, -math.inf)


EVERYTHING = torch.ones(QUERIES, KEYS, dtype=torch.bool)
SLOPE = torch.arange(KEYS) / 3
# The function's options, and what they add to the scores.
CASES = {
    "plain": ({}, bias(EVERYTHING)),
    "scale": ({"scale": 0.9}, bias(EVERYTHING)),
    "boolean mask": ({"attn_mask": may_see()}, bias(may_see())),
    "additive mask": ({"attn_mask": bias(may_see()) + SLOPE}, bias(may_see()) + SLOPE),
    "causal": ({"is_causal": True}, bias(EVERYTHING.tril())),
    "causal after a cache": (
        {"attn_mask": causal_lower_right(QUERIES, KEYS)},
        bias(EVERYTHING.tril(KEYS - QUERIES)),
    ),
    "grouped queries": ({"enable_gqa": True, "is_causal": True}, bias(EVERYTHING.tril())),
}


def tensors(options):
    generator, heads = torch.Generator().manual_seed(0), 2 if "enable_gqa" in options else 4
    shapes = [(2, 4, QUERIES, 8), (2, heads, KEYS, 8), (2, heads, KEYS, 6)]
    return [torch.randn(shape, generator=generator).requires_grad_() for shape in shapes]


def by_hand(query, key, value, options, added, edits=(None, None)):
    key, value = (t[:, [h * t.shape[1] // 4 for h in range(4)]] for t in (key, value))
    scores = torch.einsum("bhqd,bhkd->bhqk", query, key) * options.get("scale", 8**-0.5) + added
    scores = (edits[0] or torch.clone)(scores)
    weights = scores.exp() / scores.exp().sum(-1, keepdim=True).clamp(min=1e-30)
    weights = (edits[1] or torch.clone)(weights)
    scores.retain_grad(), weights.retain_grad()
    return torch.einsum("bhqk,bhkd->bhqd", weights, value), scores, weights


def runner(model, whole_graph):
    skip_on_old_torch(whole_graph)
    torch.compiler.reset()
    return torch.compile(model, backend="aot_eager", fullgraph=True) if whole_graph else model


def with_and_without_compile(names, compiled):
    return [(name, False) for name in names] + [(name, True) for name in compiled]


EACH_CASE = with_and_without_compile(CASES, ["boolean mask", "grouped queries"])


@pytest.mark.parametrize(("case", "whole_graph"), EACH_CASE)
def test_a_capture_keeps_the_kernel_and_can_be_trained_on(case, whole_graph):
    (options, added), model = CASES[case], Attends()
    given, reference = tensors(options), tensors(options)
    with am.capture(model, INSIDE) as run:
        out = runner(model, whole_graph)(*given, **options)
    assert torch.equal(out, model(*given, **options))
    expected, scores, weights = by_hand(*reference, options, added)
    assert_close([out, *run.values()], [expected, scores, weights])
    (out.sum() + run[INSIDE[1]].square().sum() + expected.sum() + weights.square().sum()).backward()
    assert_close([t.grad for t in given], [t.grad for t in reference])


@pytest.mark.parametrize(("case", "whole_graph"), EACH_CASE)
def test_edits_and_gradients(case, whole_graph):
    (options, added), model = CASES[case], Attends()
    given, reference = tensors(options), tensors(options)
    edits = (lambda scores: scores / 2, lambda weights: weights * SLOPE)
    with am.edit(model, dict(zip(INSIDE, edits, strict=True))):
        with am.capture(model, INSIDE, grad=True) as run:
            out = runner(model, whole_graph)(*given, **options)
    expected, scores, weights = by_hand(*reference, options, added, edits)
    (out.square().sum() + expected.square().sum()).backward()
    assert_close([out, *run.grad.values()], [expected, scores.grad, weights.grad])
    assert_close([t.grad for t in given], [t.grad for t in reference])


def test_weights_are_from_before_dropout_and_a_capture_draws_no_random_number():
    model, (query, key, _) = Attends(), tensors({})
    picks_weights = torch.eye(KEYS).expand(2, 4, KEYS, KEYS)
    outputs = []
    for selector, grad in (("", False), (INSIDE[1], False), (INSIDE[1], True)):
        torch.manual_seed(0)
        with am.capture(model, selector, grad=grad) as run:
            outputs.append(model(query, key, picks_weights, dropout_p=0.5))
    assert torch.equal(outputs[0], outputs[1])
    weights, kept = run[INSIDE[1]], outputs[2] != 0
    assert_close(weights.sum(-1), torch.ones(2, 4, QUERIES))
    assert 0.3 < kept.float().mean() < 0.7
    assert_close(outputs[2], 2 * weights * kept)


@pytest.mark.parametrize("grad", [False, True])
def test_under_autocast(grad):
    (options, added), model = CASES["additive mask"], Attends()
    with am.capture(model, INSIDE, grad=grad) as run, torch.autocast("cpu", torch.bfloat16):
        out = model(*tensors(options), **options)
    result, scores, weights = by_hand(*tensors(options), options, added)
    expected = [result.bfloat16(), scores, weights.bfloat16()]
    assert_close([out, *run.values()], expected, rtol=0.03, atol=0.03)


@pytest.mark.parametrize("whole_graph", [False, True])
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize(("dtype", "offset"), [(torch.float16, 200), (torch.bfloat16, 8)])
def test_large_scores_in_half_precision(dtype, offset, autocast, whole_graph):
    query, key, value = (tensor.detach() for tensor in tensors({}))
    given = [tensor.to(dtype) for tensor in (query + offset, key + offset, value)]
    wide = [tensor.float().requires_grad_() for tensor in given]
    weights = (wide[0] @ wide[1].mT / math.sqrt(8)).softmax(-1)
    model = Attends()
    with (
        am.edit(model, {INSIDE[0]: torch.clone}),
        am.capture(model, INSIDE[1]) as run,
        torch.autocast("cpu", dtype, enabled=autocast),
    ):
        out = runner(model, whole_graph)(*(wide if autocast else given))
    expected = [(weights @ wide[2]).to(dtype), weights.to(dtype)]
    assert_close([out, run[INSIDE[1]]], expected, rtol=0.01, atol=0.015)


PADDING = torch.tensor([[0, 0, 0, 0, 0], [0, 0, 0, 1, 1]], dtype=torch.bool)
FUTURE = torch.ones(KEYS, KEYS, dtype=torch.bool).triu(1)
# The options of the layer, and those of its call.
MULTI_HEAD = {
    "plain": ({}, {}),
    "padding": ({}, {"key_padding_mask": PADDING, "attn_mask": FUTURE}),
    "causal": ({}, {"attn_mask": FUTURE, "is_causal": True}),
    "a mask for each head": ({}, {"attn_mask": torch.arange(100.0).view(4, KEYS, KEYS).sin()}),
    "extra keys": ({"add_bias_kv": True, "add_zero_attn": True}, {"key_padding_mask": PADDING}),
    "dropout": ({"dropout": 0.3}, {}),
    "unbatched": ({}, {"average_attn_weights": False}),
}
COMPILED = ["padding", "causal", "a mask for each head", "extra keys", "unbatched"]


@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize(("case", "whole_graph"), with_and_without_compile(MULTI_HEAD, COMPILED))
def test_multihead_attention(case, whole_graph, need_weights):
    built, options = MULTI_HEAD[case]
    layer = nn.MultiheadAttention(8, 2, batch_first=True, **built)
    x = torch.randn(KEYS, 8) if case == "unbatched" else torch.randn(2, KEYS, 8)
    call = runner(layer, whole_graph)
    torch.manual_seed(0)
    plain = layer(x, x, x, need_weights=need_weights, **options)
    torch.manual_seed(0)
    with am.capture(layer, INSIDE, "@attention", "@attention:input.query") as run:
        found = call(x, x, x, need_weights=need_weights, **options)
    assert_close(found, plain, rtol=0, atol=0)

    _, weights = layer.eval()(x, x, x, **{**options, "average_attn_weights": False})
    assert_close(run[INSIDE[1]], weights.view(-1, 2, *weights.shape[-2:]))
    assert_close(run[INSIDE[0]].softmax(-1), run[INSIDE[1]])
    query = F.linear(x, layer.in_proj_weight[:8], layer.in_proj_bias[:8])
    assert_close(run["@attention:input.query"].transpose(1, 2).reshape(x.shape), query)
    assert_close(layer.out_proj(run["@attention"].transpose(1, 2).reshape(x.shape)), plain[0])


@pytest.mark.parametrize("need_weights", [False, True])
def test_silencing_a_head_of_multihead_attention(need_weights):
    layer, x = nn.MultiheadAttention(8, 2), torch.randn(KEYS, 2, 8)
    reference, keep = copy.deepcopy(layer), torch.tensor([1.0, 0.0])
    with am.edit(layer, {INSIDE[1]: lambda weights: weights * keep[:, None, None]}):
        out, _ = layer(x, x, x, need_weights=need_weights)
    silenced = {"out_proj.weight": reference.out_proj.weight * keep.repeat_interleave(4)}
    expected, _ = torch.func.functional_call(reference, silenced, (x, x, x))
    (out.square().sum() + expected.square().sum()).backward()
    assert_close(out, expected)
    assert_same_gradients(layer, reference)


def test_a_padding_mask_of_the_wrong_shape_is_still_refused():
    layer, x = nn.MultiheadAttention(8, 2), torch.randn(KEYS, 2, 8)
    with pytest.raises(AssertionError, match="key_padding_mask"), am.capture(layer, INSIDE):
        layer(x, x, x, key_padding_mask=PADDING.T.contiguous())


def test_a_transformer_encoder_in_eval_mode():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 2).eval(), torch.randn(2, KEYS, 8)
    with torch.no_grad(), am.capture(model, "layers.*.self_attn@attention/weights") as run:
        model(x, src_key_padding_mask=PADDING)
    _, weights = model.layers[0].self_attn(x, x, x, PADDING, average_attn_weights=False)
    assert_close(run.stack()[0], weights)


def llamas(*implementations):
    for implementation in implementations:
        torch.manual_seed(0)
        config = transformers.LlamaConfig(
            vocab_size=20,
            hidden_size=24,
            intermediate_size=16,
            num_hidden_layers=2,
            num_attention_heads=6,
            num_key_value_heads=2,
            initializer_range=0.3,
            attn_implementation=implementation,
        )
        yield transformers.LlamaForCausalLM(config).eval()


IDS = torch.tensor([[3, 4, 5], [0, 7, 8]])  # As many tokens as there are heads for each key.
WEIGHTS = "model.layers.*.self_attn@attention/weights"


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("edited", [False, True])
def test_generating_with_a_cache_and_grouped_queries(padded, edited):
    """With padding, transformers passes a single token's heads as the queries of fewer heads."""
    fused, eager = llamas("sdpa", "eager")
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "pad_token_id": 0}
    options |= {"return_dict_in_generate": True, "output_logits": True}
    options["attention_mask"] = (IDS != 0).long() if padded else torch.ones_like(IDS)
    plain = fused.generate(IDS, **options)

    def change(weights):
        return weights * torch.arange(6.0)[:, None, None] if edited else weights

    with am.edit(eager, {"model.layers.0.self_attn@softmax": change}):
        expected = eager.generate(IDS, output_attentions=True, **options)
    with am.edit(fused, {WEIGHTS.replace("*", "0"): change} if edited else {}):
        with am.capture(fused, WEIGHTS, "**.0.self_attn@attention{,:input.query}") as run:
            found = fused.generate(IDS, **options)
    assert_close(found.logits, (expected if edited else plain).logits, **({} if edited else EXACT))
    for layer in range(2):
        first, *later = run.calls(WEIGHTS.replace("*", str(layer)))
        assert_close(first[:, :, 1:], expected.attentions[0][layer][:, :, 1:])
        assert_close(later, [step[layer] for step in expected.attentions[1:]])
    for site in ("@attention", "@attention:input.query"):
        assert run.calls("model.layers.0.self_attn" + site)[1].shape == (2, 6, 1, 4)


EXACT = {"rtol": 0, "atol": 0}


@pytest.mark.parametrize("how", ["checkpoint", "reentrant checkpoint", "whole graph"])
def test_training_on_the_weights_of_a_llama(how):
    fused, eager = (model.train() for model in llamas("sdpa", "eager"))
    if "checkpoint" in how:
        fused.gradient_checkpointing_enable({"use_reentrant": "reentrant" in how})
    with am.capture(fused, WEIGHTS) as run:
        out = runner(fused, how == "whole graph")(IDS, use_cache=False)
    expected = eager(IDS, output_attentions=True)
    (out.logits.mean() + run.stack().square().sum()).backward()
    (expected.logits.mean() + torch.stack(expected.attentions).square().sum()).backward()
    assert_same_gradients(fused, eager, rtol=1e-4, atol=1e-4)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("implementation", ["eager", "flex_attention"])
def test_another_kernel_gets_the_setting_to_change(implementation):
    (model,) = llamas(implementation)
    message = f"is '{implementation}'.*attn_implementation=\"sdpa\""
    with pytest.raises(am.AccessError, match=message), am.capture(model, WEIGHTS):
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            model(IDS)
