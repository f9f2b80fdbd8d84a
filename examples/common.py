"""What the short examples share."""

from pathlib import Path

import torch

DEVICE = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else "cpu"


def save(figure, name):
    path = Path("outputs") / name
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path, dpi=100)
    print(f"Saved {path}")


def gpt2():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "openai-community/gpt2"
    model = AutoModelForCausalLM.from_pretrained(name).to(DEVICE).eval()
    return model, AutoTokenizer.from_pretrained(name)
