"""The app's data and its model."""

import lightning as L
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split


class DigitsData(L.LightningDataModule):
    def __init__(self, batch_size):
        super().__init__()
        self.batch_size = batch_size

    def setup(self, stage):
        x, y = load_digits(return_X_y=True)
        data = TensorDataset(torch.tensor(x, dtype=torch.float32) / 16, torch.tensor(y))
        self.sets = random_split(data, [0.6, 0.2, 0.2], torch.Generator().manual_seed(0))

    def train_dataloader(self):
        return DataLoader(self.sets[0], self.batch_size, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.sets[1], self.batch_size)

    def test_dataloader(self):
        return DataLoader(self.sets[2], self.batch_size)


class Net(nn.Module):
    def __init__(self, depth, width):
        super().__init__()
        layers = [nn.Linear(width if index else 64, width) for index in range(depth)]
        self.blocks = nn.Sequential(*(nn.Sequential(layer, nn.ReLU()) for layer in layers))
        self.classifier = nn.Linear(width, 10)

    def forward(self, x):
        return self.classifier(self.blocks(x))


class DigitsModule(L.LightningModule):
    def __init__(self, net, optimizer):
        super().__init__()
        self.net, self.make_optimizer = net, optimizer

    def step(self, batch, stage):
        x, y = batch
        logits = self.net(x)
        self.log(f"{stage}/accuracy", (logits.argmax(-1) == y).float().mean())
        return F.cross_entropy(logits, y)

    def training_step(self, batch, batch_idx):
        return self.step(batch, "train")

    def validation_step(self, batch, batch_idx):
        self.step(batch, "val")

    def test_step(self, batch, batch_idx):
        self.step(batch, "test")

    def configure_optimizers(self):
        return self.make_optimizer(params=self.parameters())
