"""Distil GPT-2 into distilgpt2 under TRL's SFTTrainer, from the model itself or from disk.

python examples/distil_sft.py outputs/distil --teacher live
python examples/distil_sft.py outputs/distil --teacher disk
python examples/distil_sft.py outputs/distil --teacher top-k
python examples/distil_sft.py outputs/distil --teacher none
"""

import argparse
from pathlib import Path

import torch
from common import gpt2, paragraphs
from torch.utils.data import DataLoader
from trl import SFTConfig, SFTTrainer

import accessmix as am
from accessmix.integrations.transformers import add_aux_losses

BATCH_SIZE = 4


def add_teacher(trainer, teacher, kind, folder):
    top_k = 64 if kind == "top-k" else None
    if kind != "live":
        # The trainer's own collator shows the tokens as training is going to see them.
        # With a generator of its own, the loader leaves the training's dropout as it would be.
        options = {"collate_fn": trainer.data_collator, "generator": torch.Generator()}
        loader = DataLoader(trainer.train_dataset, BATCH_SIZE, **options)
        teacher = am.dump_teacher(teacher, loader, Path(folder) / kind, top_k=top_k)
    soft = am.Term("", am.losses.SoftTargets(top_k=top_k), inputs=[{"teacher": ""}])
    add_aux_losses(trainer, {"soft": soft}, teacher)


@torch.no_grad()
def report(student, teacher, rows, when):
    """The student's KL to the teacher for each held-out token, computed without the library."""
    divergences, surprises = [], []
    for row in rows:
        ids = torch.tensor([row], device=teacher.device)
        log_q, log_p = (m.eval()(ids).logits[0].log_softmax(-1) for m in (student, teacher))
        divergences.append((log_p.exp() * (log_p - log_q)).sum(-1))
        surprises.append(-log_q[:-1].gather(1, ids[0, 1:, None]))
    divergence, perplexity = torch.cat(divergences).mean(), torch.cat(surprises).mean().exp()
    print(f"{when}: KL to GPT-2 {divergence:.3f}, perplexity {perplexity:.1f}")
    return divergence.item()


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--teacher", choices=["live", "disk", "top-k", "none"], default="live")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--held-out", type=int, default=32)
    options = parser.parse_args(arguments)
    data, (teacher, _) = paragraphs(options.held_out), gpt2()
    config = SFTConfig(
        options.folder,
        num_train_epochs=1,
        max_length=48,
        per_device_train_batch_size=BATCH_SIZE,
        learning_rate=5e-5,
        bf16=False,
        activation_checkpointing=False,
        dataloader_pin_memory=False,
        save_strategy="no",
        report_to="none",
    )
    train = data["train"].select(range(options.steps * BATCH_SIZE))
    trainer = SFTTrainer(
        "distilbert/distilgpt2", config, train_dataset=train, eval_dataset=data["test"]
    )
    held_out = trainer.eval_dataset["input_ids"]
    before = report(trainer.model, teacher, held_out, "Before")
    if options.teacher != "none":
        add_teacher(trainer, teacher, options.teacher, options.folder)
    trainer.train()
    return before, report(trainer.model, teacher, held_out, "After")


if __name__ == "__main__":
    main()
