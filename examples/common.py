"""What the short examples share."""

from pathlib import Path
from pydoc_data.topics import topics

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


def paragraphs(held_out):
    """The paragraphs behind Python's `help()`, each once, split into "train" and "test"."""
    from datasets import Dataset

    texts = (" ".join(p.split()) for name in sorted(topics) for p in topics[name].split("\n\n"))
    long = [text for text in dict.fromkeys(texts) if len(text) > 100]
    return Dataset.from_dict({"text": long}).train_test_split(held_out, seed=0)
