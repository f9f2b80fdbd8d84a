"""Activation patching: where does GPT-2 keep the name that it is about to say?"""

import torch
from common import DEVICE, gpt2, save
from matplotlib.figure import Figure

import accessmix as am

torch.set_grad_enabled(False)
model, tokenizer = gpt2()
prompt = "When John and Mary went to the store, {} gave a drink to"
clean, corrupt = (
    torch.tensor([tokenizer.encode(prompt.format(n))], device=DEVICE) for n in ("John", "Mary")
)
mary, john = tokenizer.encode(" Mary John")
length = clean.shape[1]
# Row i of the batch gets the clean activation at position i.
patched_here = torch.eye(length, dtype=torch.bool, device=DEVICE)[..., None]


def preference(ids):
    logits = model(ids, logits_to_keep=1).logits[:, -1]
    return logits[:, mary] - logits[:, john]


rows = []
with am.capture(model, "transformer.h.*") as run:
    best = preference(clean)
for site, value in run.items():
    with am.edit(model, {site: lambda h, value=value: value.where(patched_here, h)}):
        rows.append(preference(corrupt.expand(length, -1)))

worst = preference(corrupt)
restored = ((torch.stack(rows) - worst) / (best - worst)).cpu()
tokens = [tokenizer.decode(token).strip() for token in clean[0]]
for layer in (0, len(restored) - 1):
    share, position = restored[layer].max(0)
    print(f"Layer {layer}: patching position {position} restores {share:.0%}")

figure = Figure((8, 4.5), layout="constrained")
axes = figure.subplots()
figure.colorbar(
    axes.imshow(restored, cmap="RdBu", vmin=-1, vmax=1, aspect="auto"),
    label="share of the answer restored",
)
axes.set_xticks(range(length), tokens, rotation=45)
axes.set(ylabel="layer", title="Patching the clean run into one where Mary gives the drink")
save(figure, "patching.png")
