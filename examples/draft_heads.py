"""Train Medusa's heads and an EAGLE-3 model to draft for a frozen distilgpt2, and decode with them.

python examples/draft_heads.py outputs/drafts
"""

import argparse
from pathlib import Path

import torch
from common import DEVICE, paragraphs
from transformers import AutoModelForCausalLM, AutoTokenizer, get_linear_schedule_with_warmup

import accessmix as am

MODEL = "distilbert/distilgpt2"
PROMPT, NEW, DEPTH = 8, 24, 2
TERMS = {
    "medusa": [f"medusa{k}" for k in range(1, DEPTH + 1)],
    "eagle3": [f"eagle3_{k}" for k in range(1, DEPTH + 1)],
}


def continued(model, texts, count):
    """Texts' first tokens, and the model's greedy continuations, which drafts have to guess."""
    tokenizer, found = AutoTokenizer.from_pretrained(MODEL), []
    options = {"max_new_tokens": NEW, "eos_token_id": None, "pad_token_id": 0}
    for start in range(0, len(texts), 2 * count):
        prompts = tokenizer(texts[start : start + 2 * count], max_length=PROMPT, truncation=True)
        ids = torch.tensor(prompts["input_ids"], device=DEVICE)
        ids = model.generate(ids, attention_mask=torch.ones_like(ids), **options)
        # distilgpt2 often gets stuck on one token, which any head would guess.
        found += ids[(ids.unfold(1, 3, 1).diff() != 0).any(-1).all(-1)]
        if len(found) >= count:
            break
    return torch.stack(found[:count])


@torch.no_grad()
def tokens_per_step(aux, texts):
    """A step gives the model's own token, and each draft up to the first wrong one."""
    guesses = {name: logits.argmax(-1).tolist() for name, logits in aux.predict(texts).items()}
    rates = {}
    for method, names in TERMS.items():
        steps = 0
        for row, text in enumerate(texts.tolist()):
            last = PROMPT - 1  # The model has read up to here, and knows the next token.
            while last + 1 < len(text):
                pairs = zip(names, text[last + 2 :], strict=False)
                are_right = [guesses[name][row][last] == token for name, token in pairs]
                last, steps = last + 1 + [*are_right, False].index(False), steps + 1
        rates[method] = len(texts) * NEW / steps
    return rates


@torch.no_grad()
def decode(model, aux, names, prompt):
    """Speculative greedy decoding. It has no cache, so it shows the result and not the speed."""
    ids = torch.cat([prompt, model(prompt[None]).logits[0, -1:].argmax(-1)])
    while len(ids) < PROMPT + NEW:
        last = len(ids) - 2
        for name in names:
            ids = torch.cat([ids, aux.predict(ids[None])[name][0, last, None].argmax(-1)])
        own = model(ids[None]).logits[0, last + 1 :].argmax(-1)
        accepted = int((own[:-1] == ids[last + 2 :]).cumprod(0).sum())
        ids = torch.cat([ids[: last + 2], own[: accepted + 1]])
    return ids[: PROMPT + NEW]


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--held-out", type=int, default=16)
    options = parser.parse_args(arguments)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(MODEL).to(DEVICE).requires_grad_(False).eval()
    data = paragraphs(100)
    train = continued(model, data["train"]["text"][:], 4 * options.steps)
    held_out = continued(model, data["test"]["text"][:], options.held_out)

    drafts = {
        "medusa": am.drafts.Medusa(DEPTH, lr=2e-3),
        "eagle3": am.drafts.Eagle3(DEPTH, lr=5e-4),
    }
    aux = am.attach(model, drafts)
    optimizer = torch.optim.AdamW(aux.param_groups())
    scheduler = get_linear_schedule_with_warmup(optimizer, options.steps // 10, options.steps)
    before = tokens_per_step(aux, held_out)
    for step, ids in enumerate(train.split(4), 1):
        labels = ids.index_fill(1, torch.arange(PROMPT, device=DEVICE), -100)
        with aux.collect(labels=labels) as losses:
            model.transformer(ids)  # The terms need no logits of the model.
        losses.total.backward()
        optimizer.step(), scheduler.step(), optimizer.zero_grad()
        if step % 10 == 0:
            print(step, {k: round(v.item(), 2) for k, v in losses.parts.items() if "/" in k})
    after = tokens_per_step(aux, held_out)

    for method, names in TERMS.items():
        is_same = torch.equal(decode(model, aux, names, held_out[0, :PROMPT]), held_out[0])
        print(
            f"{method}: {before[method]:.2f} tokens a step before, {after[method]:.2f} after. "
            f"The greedy output is {'unchanged' if is_same else 'DIFFERENT'}."
        )
        am.drafts.export(aux, method, Path(options.folder) / method)
    return before, after


if __name__ == "__main__":
    main()
