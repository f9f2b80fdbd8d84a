"""A LightningModule with one term, and its step by hand. As a script, it runs on two ranks."""

import copy
import sys
from pathlib import Path

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from support.helpers import WIDTH, Net, by_hand
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, StackDataset

import accessmix as am
from accessmix.integrations.lightning import add_aux_losses

QUIET = {
    "accelerator": "cpu",
    "devices": 1,
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


class Task(L.LightningModule):
    def __init__(self, lr=1.0):
        super().__init__()
        self.net, self.lr = Net(), lr

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self.net(batch["x"])[:, 0], batch["y"])

    def validation_step(self, batch):
        self.net(batch["x"])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.lr)


def loader():
    x = torch.randn(8, 4, WIDTH, generator=torch.Generator().manual_seed(0))
    mask = torch.arange(4) < torch.tensor([1, 4, 1, 2, 3, 4, 1, 4])[:, None]
    return DataLoader(StackDataset(x=x, mask=mask, y=torch.arange(8) % 3), 2)


def terms(head):
    return {"l2": am.Term("blocks.1", am.losses.L2(), 0.5, head=head, inputs=["mask"])}


def step_by_hand(net, head):
    """The term's value, and all parameters after one step of SGD at rate 1."""
    both, whole = copy.deepcopy(nn.ModuleList([net, head])), loader().dataset[:]
    out, sites = by_hand(both[0], whole["x"])
    value = both[1](sites["blocks.1"])[whole["mask"]].square().mean()
    (F.cross_entropy(out[:, 0], whole["y"]) + 0.5 * value).backward()
    return value.item(), [parameter - parameter.grad for parameter in both.parameters()]


def one_step(data, **options):
    torch.manual_seed(0)
    task, head = Task(), nn.Linear(WIDTH, 2)
    value, expected = step_by_hand(task.net, head)
    trainer = L.Trainer(max_steps=1, **{**QUIET, **options})
    add_aux_losses(trainer, task.net, terms(head), main_count="examples")
    trainer.fit(task, data)
    assert_close(list(task.parameters()), expected)
    assert trainer.callback_metrics["aux/l2"].item() == pytest.approx(value)
    return trainer


if __name__ == "__main__":
    options = {"devices": 2, "strategy": "ddp_find_unused_parameters_true"}
    rank = one_step(loader(), accumulate_grad_batches=2, **options).global_rank
    Path(sys.argv[1], f"{rank}.done").touch()
    torch.distributed.barrier()
