"""Distil distilgpt2 into a small student, with Hugging Face's Trainer or with Lightning.

python examples/distil_gpt2.py trainer outputs/run --steps 40
python examples/distil_gpt2.py trainer outputs/run --steps 80 --resume outputs/run/checkpoint-40
python examples/distil_gpt2.py lightning outputs/run --steps 40
"""

import argparse
from collections import defaultdict
from pathlib import Path
from pydoc_data.topics import topics

import lightning as L
import torch
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.utils.data import DataLoader, StackDataset
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config, Trainer, TrainingArguments

import accessmix as am

TEACHER = "distilbert/distilgpt2"
LEARNING_RATE = 1e-3
BATCH_SIZE = 4


def make_data(length=32):
    text = "\n".join(topics[name] for name in sorted(topics))[:100_000]
    ids = torch.tensor(AutoTokenizer.from_pretrained(TEACHER).encode(text, verbose=False))
    ids = ids.unfold(0, length, length)
    return StackDataset(input_ids=ids, attention_mask=torch.ones_like(ids), labels=ids)


def make_model(data):
    teacher = AutoModelForCausalLM.from_pretrained(TEACHER)
    torch.manual_seed(0)
    config = GPT2Config(n_layer=2, n_embd=64, n_head=4, n_positions=128, use_cache=False)
    mask = {"site": ":input.attention_mask"}
    terms = {
        "hidden": am.Term(
            "transformer.h.{0,1}",
            am.losses.Cosine(),
            head=nn.LazyLinear(teacher.config.n_embd),
            per_site=True,
            inputs=[{"teacher": "transformer.h.{2,5}"}, mask],
            schedule=am.Schedule(warmup=10),
        ),
        "soft": am.Term(
            "lm_head", am.losses.SoftTargets(2.0), inputs=[{"teacher": "lm_head"}, mask]
        ),
    }
    student = AutoModelForCausalLM.from_config(config)
    return am.WithAuxLosses(student, terms, teacher=teacher, main_weight=0.5).materialize(
        **data[:1]
    )


class DistillingTrainer(Trainer):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.parts = defaultdict(list)
        # The loss below is a mean over one batch, which Trainer must divide when it accumulates.
        self.model_accepts_loss_kwargs = False

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        self.model.set_step(self.state.global_step)  # Count optimiser steps, not batches.
        output, aux = model(**inputs)
        for name, part in {"main": output.loss.detach(), **aux.parts}.items():
            self.parts[name].append(part)
        loss = aux.combine(output.loss)
        return (loss, output) if return_outputs else loss

    def log(self, logs, *args, **kwargs):
        means = {name: torch.stack(parts).mean().item() for name, parts in self.parts.items()}
        self.parts.clear()
        super().log({**logs, **means}, *args, **kwargs)

    def _save(self, output_dir=None, state_dict=None):
        # Outside a PreTrainedModel, safetensors refuses GPT-2's tied weights; copies untie them.
        state_dict = state_dict or self.model.state_dict()
        super()._save(output_dir, {name: value.clone() for name, value in state_dict.items()})


def with_trainer(model, data, folder, steps, resume):
    arguments = TrainingArguments(
        folder,
        max_steps=steps,
        per_device_train_batch_size=BATCH_SIZE,
        learning_rate=LEARNING_RATE,
        lr_scheduler_type="constant",
        logging_steps=2,
        save_steps=steps,
        remove_unused_columns=False,  # The wrapper's forward takes **kwargs.
        dataloader_pin_memory=False,
        report_to="none",
    )
    trainer = DistillingTrainer(model, arguments, train_dataset=data)
    trainer.train(resume_from_checkpoint=resume)


class Distiller(L.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def training_step(self, batch):
        self.model.set_step(self.global_step)
        output, aux = self.model(**batch)
        self.log_dict({"main": output.loss, **aux.parts}, prog_bar=True)
        return aux.combine(output.loss)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=LEARNING_RATE)


def with_lightning(model, data, folder, steps, resume):
    logger = CSVLogger(folder, name="", version="")
    trainer = L.Trainer(max_steps=steps, devices=1, logger=logger, log_every_n_steps=2)
    trainer.fit(Distiller(model), DataLoader(data, BATCH_SIZE, shuffle=True), ckpt_path=resume)
    trainer.save_checkpoint(Path(folder) / f"checkpoint-{steps}.ckpt")


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("framework", choices=["trainer", "lightning"])
    parser.add_argument("folder")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--resume")
    options = parser.parse_args(arguments)
    data = make_data()
    model = make_model(data)
    train = with_trainer if options.framework == "trainer" else with_lightning
    train(model, data, options.folder, options.steps, options.resume)
    model.net.save_pretrained(Path(options.folder) / "student")  # The bare model, with no heads.
    return model


if __name__ == "__main__":
    main()
