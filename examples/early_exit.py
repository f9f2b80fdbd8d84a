"""Teach distilgpt2 to answer after three of its six layers, with LoRA under TRL's SFTTrainer.

python examples/early_exit.py outputs/exit
python examples/early_exit.py outputs/plain --weight 0
"""

import argparse
import math
from pathlib import Path

from common import paragraphs
from omegaconf import OmegaConf
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer

from accessmix.integrations.transformers import add_aux_losses


def perplexities(trainer, when):
    metrics = trainer.evaluate()
    early, last = math.exp(metrics["eval_aux/exit"]), math.exp(metrics["eval_loss"])
    print(f"Perplexity {when}: {early:.0f} at layer 3, {last:.1f} at layer 6")
    return early, last


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--steps", type=int, default=80)
    parser.add_argument("--held-out", type=int, default=64)
    parser.add_argument("--weight", type=float, help="in the place of the one in early_exit.yaml")
    options = parser.parse_args(arguments)
    data = paragraphs(options.held_out)
    config = SFTConfig(
        options.folder,
        max_steps=options.steps,
        max_length=64,
        per_device_train_batch_size=4,
        learning_rate=2e-3,
        bf16=False,
        activation_checkpointing=False,
        dataloader_pin_memory=False,
        report_to="none",
    )
    trainer = SFTTrainer(
        "distilbert/distilgpt2",
        config,
        train_dataset=data["train"],
        eval_dataset=data["test"],
        peft_config=LoraConfig(target_modules="all-linear", fan_in_fan_out=True),
    )
    aux = add_aux_losses(trainer, OmegaConf.load(Path(__file__).with_suffix(".yaml")))
    if options.weight is not None:
        aux.set_weight("exit", options.weight)
    before = perplexities(trainer, "before")
    trainer.train()
    return before, perplexities(trainer, "after")


if __name__ == "__main__":
    main()
