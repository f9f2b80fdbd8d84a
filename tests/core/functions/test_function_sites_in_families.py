"""Function sites in each family of transformers."""

import pytest
import torch
import transformers
from support.families import FAMILIES
from support.helpers import assert_same_gradients
from torch.testing import assert_close

import accessmix as am

WITHOUT_THE_KERNEL = ("deberta_v2", "gemma2", "resnet", "mamba")


def step(family, model, **options):
    transformers.set_seed(0)
    out = model(**family.inputs(), **options)
    if torch.is_grad_enabled():
        out[0].square().mean().backward()
    return out


@pytest.mark.parametrize("name", FAMILIES)
def test_watching_every_function_changes_nothing(name):
    family = FAMILIES[name]
    model, reference = family.build(), family.build()
    every = f"{family.block}.**@*"
    with am.capture(model, every) as run, am.monitor(model, every, f"{every}:input.*"):
        out = step(family, model)
    assert any("@add" in site for site in run)
    assert_close(out[0], step(family, reference)[0])
    assert_same_gradients(model, reference)


@pytest.mark.parametrize("name", [name for name in FAMILIES if name not in WITHOUT_THE_KERNEL])
@torch.no_grad()
def test_the_weights_are_those_of_eager_attention(name):
    family = FAMILIES[name]
    eager = family.build().eval()
    config = type(eager.config)(**family.config, attn_implementation="sdpa")
    fused = type(eager)(config).eval()
    fused.load_state_dict(eager.state_dict())
    path = f"{family.block}.{family.attention or 'layer.0.SelfAttention'}"
    with am.capture(fused, f"{path}@attention/weights") as run:
        out = step(family, fused)
    with am.capture(eager, f"{path}@softmax") as expected:
        step(family, eager)
    assert torch.equal(out[0], step(family, fused)[0])
    assert_close(*run.values(), *expected.values(), rtol=1e-4, atol=1e-5)
