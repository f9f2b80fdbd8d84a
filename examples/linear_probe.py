"""Dump a trained network's layers, then fit a linear probe to each from the disk."""

import tempfile

import torch
import torch.nn.functional as F
from data import digits
from models import DeepMLP
from torch.utils.data import DataLoader, StackDataset

import accessmix as am


def fit(model, dataset, epochs, lr):
    optimizer = torch.optim.Adam(model.parameters(), lr=lr)
    for _ in range(epochs):
        for batch in DataLoader(dataset, 64, shuffle=True):
            optimizer.zero_grad()
            F.cross_entropy(model(batch["x"]), batch["target"]).backward()
            optimizer.step()
    return model


def dumped(net, dataset, folder):
    loader = DataLoader(dataset, 256)  # Not shuffled, so the rows stay in the labels' order.
    return am.dump_batches(net, loader, folder, "blocks.*", forward=lambda m, batch: m(batch["x"]))


torch.manual_seed(0)
train, _, test = digits()
net = fit(DeepMLP(depth=4, width=64), train, epochs=20, lr=3e-3)
with tempfile.TemporaryDirectory() as folder:
    seen, unseen = dumped(net, train, f"{folder}/train"), dumped(net, test, f"{folder}/test")
    for site in seen:
        rows = StackDataset(x=seen.dataset(site), target=train[:]["target"])
        probe = fit(torch.nn.Linear(64, 10), rows, epochs=8, lr=1e-2)
        guesses = probe(torch.cat(unseen.calls(site))).argmax(-1)
        print(f"{site}: probe accuracy {(guesses == test[:]['target']).float().mean():.3f}")
