"""Steer GPT-2's `generate` with the difference between two prompts' activations."""

import torch
from common import DEVICE, gpt2

import accessmix as am

torch.set_grad_enabled(False)
model, tokenizer = gpt2()
SITE = "transformer.h.6"


def encode(text):
    return tokenizer(text, return_tensors="pt").to(DEVICE)


def write():
    options = {
        "max_new_tokens": 30,
        "no_repeat_ngram_size": 2,
        "pad_token_id": tokenizer.eos_token_id,
    }
    return " ".join(
        tokenizer.decode(model.generate(**encode("Yesterday I went to"), **options)[0]).split()
    )


with am.capture(model, SITE, reduce=lambda h: h[0, 1:].mean(0)) as run:
    model(**encode("We talk about weddings, the bride, the groom and the wedding ceremony"))
    model(**encode("We talk about things, the time, the place and the other topics"))
wedding, neutral = run.calls(SITE)
with am.edit(model, {SITE: lambda h: h + 2 * (wedding - neutral)}):
    steered = write()

print("Plain:  ", write())
print("Steered:", steered)
