"""Each selector in docs/reference/sites.md, against the block's maths written out by hand."""

import math
import re
import runpy

import pytest
import torch
import torch.nn.functional as F
import transformers
from support.helpers import ROOT
from torch.testing import assert_close

import accessmix as am

HEADS, WIDTH, TOKENS = 4, 4, 5
SIZES = {"num_hidden_layers": 5, "hidden_size": HEADS * WIDTH, "num_attention_heads": HEADS}
SIZES |= {"initializer_range": 0.3, "intermediate_size": 12}


def by_head(projected):
    return projected.unflatten(-1, (-1, WIDTH)).transpose(1, 2)


def attention(query, key, value, causal):
    found = {"Queries": query, "Keys": key, "Values": value}
    key, value = (t.repeat_interleave(HEADS // t.shape[1], 1) for t in (key, value))
    scores = query @ key.mT / math.sqrt(WIDTH)
    if causal:
        scores = scores + torch.full((TOKENS, TOKENS), -math.inf).triu(1)
    heads = scores.softmax(-1) @ value
    found |= {"Scores": scores, "Pattern": scores.softmax(-1), "Each head's output": heads}
    return found, heads.transpose(1, 2).flatten(2)


def with_the_rest(found, middle, hidden, after):
    rest = {"Residual in the middle": middle, "The MLP's hidden layer": hidden}
    return {**found, **rest, "Residual after": after}


def rotated(vectors):
    """The rotary embedding turns pairs of features as complex numbers."""
    angles = torch.arange(TOKENS)[:, None] * 10_000 ** -(torch.arange(0, WIDTH, 2) / WIDTH)
    turned = torch.complex(*vectors.chunk(2, -1)) * torch.polar(torch.ones(()), angles)
    return torch.cat([turned.real, turned.imag], -1)


def llama(block, x):
    a, mlp, h = block.self_attn, block.mlp, block.input_layernorm(x)
    query, key, value = (by_head(project(h)) for project in (a.q_proj, a.k_proj, a.v_proj))
    found, mixed = attention(rotated(query), rotated(key), value, causal=True)
    middle = x + a.o_proj(mixed)
    h = block.post_attention_layernorm(middle)
    hidden = F.silu(mlp.gate_proj(h)) * mlp.up_proj(h)
    return with_the_rest(found, middle, hidden, middle + mlp.down_proj(hidden))


def gpt2(block, x):
    found, mixed = attention(*map(by_head, block.attn.c_attn(block.ln_1(x)).chunk(3, -1)), True)
    middle = x + block.attn.c_proj(mixed)
    hidden = F.gelu(block.mlp.c_fc(block.ln_2(middle)), approximate="tanh")
    return with_the_rest(found, middle, hidden, middle + block.mlp.c_proj(hidden))


def bert(block, x):
    a, out = block.attention.self, block.attention.output
    found, mixed = attention(*(by_head(p(x)) for p in (a.query, a.key, a.value)), causal=False)
    middle = out.LayerNorm(x + out.dense(mixed))
    hidden = F.gelu(block.intermediate.dense(middle))
    after = block.output.LayerNorm(middle + block.output.dense(hidden))
    return with_the_rest(found, middle, hidden, after)


def vit(block, x):
    a, h = block.attention, block.layernorm_before(x)
    found, mixed = attention(*(by_head(p(h)) for p in (a.q_proj, a.k_proj, a.v_proj)), False)
    middle = x + a.o_proj(mixed)
    hidden = F.gelu(block.mlp.fc1(block.layernorm_after(middle)))
    return with_the_rest(found, middle, hidden, middle + block.mlp.fc2(hidden))


MODELS = {
    "Llama": (transformers.LlamaForCausalLM, {"vocab_size": 20, "num_key_value_heads": 2}, llama),
    "GPT-2": (transformers.GPT2LMHeadModel, {"vocab_size": 20}, gpt2),
    "BERT": (transformers.BertForMaskedLM, {"vocab_size": 20}, bert),
    "ViT": (transformers.ViTForImageClassification, {"image_size": 4, "patch_size": 2}, vit),
}


def table(page, heading):
    section = (
        (ROOT / "docs" / page).read_text("utf-8").split(f"\n## {heading}\n")[1].split("\n## ")[0]
    )
    lines = [line for line in section.splitlines() if line.startswith("| ")]
    return [[cell.strip(" `") for cell in line.strip("|").split("|")] for line in lines]


@pytest.mark.parametrize("name", MODELS)
def test_each_entry(name):
    header, *rows = table("reference/sites.md", "Selectors by model family")
    assert header[1:] == list(MODELS)
    entries = {row[0]: row[header.index(name)] for row in rows}
    block = entries.pop("Block 3")
    cls, options, maths = MODELS[name]
    model = cls(cls.config_class(**SIZES, **options)).eval()
    x = torch.randn(2, 3, 4, 4) if name == "ViT" else torch.randint(1, 20, (2, TOKENS))
    with am.capture(model, [block + entry for entry in entries.values()]) as run:
        model(x)
    states = model(x, output_hidden_states=True).hidden_states
    expected = {"Residual before": states[3], **maths(model.get_submodule(block), states[3])}
    found = {tensor: run[block + entry] for tensor, entry in entries.items()}
    assert_close(found, expected, rtol=1e-4, atol=1e-4)
    assert_close(expected["Residual after"], states[4], rtol=1e-4, atol=1e-4)


@pytest.mark.xdist_group("gpt2")
def test_the_induction_heads_of_gpt2(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    with torch.enable_grad():  # The example turns gradients off.
        runpy.run_path(str(ROOT / "examples/induction_heads.py"), run_name="__main__")
    out = capsys.readouterr().out
    assert set(re.findall(r"Head (\S+):", out)) == {"5.1", "5.5", "6.9", "7.2", "7.10"}
    losses = [float(loss) for loss in re.findall(r": (\d+\.\d+)$", out, re.MULTILINE)]
    documented = [float(row[1]) for row in table("experiments.md", "Induction heads")[1:]]
    assert losses == pytest.approx(documented, abs=0.03)
    assert (tmp_path / "outputs/induction_heads.png").stat().st_size > 0
