"""A teacher that is the student with other adapters, after a library's own `add_adapter`."""

import copy

import pytest
import torch
import torch.nn.functional as F
from peft import LoraConfig
from support.tiny_llm import llama, padded, sequences
from torch.testing import assert_close

import accessmix as am


def language_model():
    batch = padded(sequences([5, 5]))
    return llama(), "model.layers.1.mlp", ["q_proj", "down_proj"], {"input_ids": batch["input_ids"]}


def diffusion_model():
    diffusers = pytest.importorskip("diffusers")
    blocks = {"down_block_types": ["CrossAttnDownBlock2D"], "up_block_types": ["UpBlock2D"]}
    sizes = {"block_out_channels": [8], "norm_num_groups": 2, "cross_attention_dim": 8}
    model = diffusers.UNet2DConditionModel(
        4, layers_per_block=1, attention_head_dim=2, **blocks, **sizes
    )
    inputs = {
        "sample": torch.randn(2, 4, 4, 4),
        "timestep": 3,
        "encoder_hidden_states": torch.randn(2, 3, 8),
    }
    return model, "conv_out", ["to_q", "to_v"], inputs


def at(model, site, inputs):
    seen = []
    with model.get_submodule(site).register_forward_hook(lambda _, __, out: seen.append(out)):
        model(**inputs)
    return seen[0]


@pytest.mark.parametrize("make", [language_model, diffusion_model])
@pytest.mark.parametrize("adapters", [False, "old"])
def test_the_teacher_has_other_adapters_and_the_student_keeps_its_own(make, adapters):
    model, site, targets, inputs = make()
    config = {"r": 2, "target_modules": targets, "init_lora_weights": False}
    teacher = copy.deepcopy(model)
    model.add_adapter(LoraConfig(**config), "old")
    teacher = copy.deepcopy(model) if adapters else teacher
    model.add_adapter(LoraConfig(**config), "new")
    frozen = next(p for name, p in model.named_parameters() if ".new." in name).requires_grad_(
        False
    )
    reference = copy.deepcopy(model)
    F.mse_loss(at(reference, site, inputs), at(teacher, site, inputs).detach()).backward()

    term = am.Term(site, F.mse_loss, inputs=[{"teacher": site}])
    aux = am.attach(model, {"stay": term}, am.Teacher(adapters=adapters))
    for _ in range(2):
        model.zero_grad()
        with aux.collect() as losses:
            model(**inputs)
        losses.total.backward()
    gradients = [
        {n: p.grad for n, p in each.named_parameters() if p.requires_grad}
        for each in (model, reference)
    ]
    assert_close(*gradients)
    assert any(each is not None and each.any() for each in gradients[0].values())
    assert not frozen.requires_grad


@pytest.mark.parametrize(
    ("start", "adapters", "message"),
    [(None, False, "has no adapter"), ("pissa", False, "changes the base"), (True, "odl", "'old'")],
)
def test_refusals(start, adapters, message):
    model = llama()
    if start is not None:
        model.add_adapter(
            LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=start), "old"
        )
    with pytest.raises(am.AccessError, match=message):
        am.attach(model, {}, am.Teacher(adapters=adapters))
