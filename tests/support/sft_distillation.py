"""One step of `SFTTrainer` with the shipped `soft_targets`, against one big batch by hand."""

import torch
from datasets import Dataset
from omegaconf import OmegaConf
from torch.testing import assert_close
from trl import SFTTrainer

import accessmix as am
from accessmix.integrations.transformers import add_aux_losses
from support.helpers import ROOT
from support.tiny_llm import tokenizer
from support.vocabulary import (
    distilled,
    documents,
    language_model,
    next_token_loss,
    padded,
    with_twin,
)

ROWS = documents((90, 41, 7, 64, 85, 88, 30, 77))


def check_one_step(make_arguments, is_dumped=False, values_of=lambda model: model.parameters()):
    """Returns the teacher. `values_of` gives a model's whole parameters."""
    (model, twin), (teacher, own_teacher) = (
        with_twin(language_model(family, seed)) for seed, family in enumerate(["gemma2", "phi"])
    )
    data = Dataset.from_dict({"input_ids": [row.tolist() for row in ROWS]})
    trainer = SFTTrainer(model, make_arguments(), train_dataset=data, processing_class=tokenizer())
    if is_dumped:
        teacher = am.dump_teacher(teacher, trainer.get_train_dataloader(), "dump", progress=False)
    terms = {"soft_targets": OmegaConf.load(ROOT / "conf/aux_loss/term/soft_targets.yaml")}
    add_aux_losses(trainer, terms, teacher)
    trainer.train()

    batch = padded(ROWS)
    value = distilled(twin, own_teacher, batch, temperature=4.0)
    (next_token_loss(twin(**batch).logits, batch) + value).backward()
    logged = trainer.state.log_history[0]["aux/soft_targets"]
    assert_close(torch.tensor(logged), value, rtol=1e-4, atol=0)
    for before, now in zip(twin.parameters(), values_of(model), strict=True):
        now = now.full_tensor() if hasattr(now, "full_tensor") else now
        assert_close(before - now, before.grad, rtol=0, atol=1e-3 * before.grad.abs().max().item())
    return teacher
