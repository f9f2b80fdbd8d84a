"""`python write_attached.py FOLDER` wrote the samples of attached terms, with each release."""

import sys
from pathlib import Path

import lightning as L
import torch
import torch.distributed.checkpoint as dcp
import transformers as hf
from torch import nn

import accessmix as am
from accessmix.integrations import lightning, transformers

X = torch.linspace(-1, 1, 20).view(5, 4)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 3))

    def forward(self, x):
        return {"loss": self.layers(x).square().mean()}


def terms(prefix="layers."):
    options = {
        "head": nn.Linear(4, 4),
        "inputs": [{"teacher": f"{prefix}1"}],
        "schedule": {"warmup": 5},
    }
    return {
        "hint": am.Term(f"{prefix}0", am.losses.Hint(), **options),
        "share": am.Term(f"{prefix}1", am.losses.L2(), gradient_share=0.3),
    }


def attached():
    net = Net().layers
    return net, am.attach(net, terms(""), am.Teacher(ema=0.5))


def train(net, aux, steps):
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    for _ in range(steps):
        with aux.collect() as losses:
            main = net(X).square().mean()
        optimizer.zero_grad()
        losses.combine(main).backward()
        optimizer.step()
        aux.after_optimizer_step()
    return [parameter.detach() for parameter in net.parameters()]


def under_trainer(folder, resume=None):
    options = {
        "optim": "sgd",
        "learning_rate": 0.1,
        "lr_scheduler_type": "constant",
        "use_cpu": True,
    }
    arguments = hf.TrainingArguments(folder, max_steps=5, save_steps=3, report_to="none", **options)
    trainer = hf.Trainer(Net(), arguments, train_dataset=[{"x": X}])
    transformers.add_aux_losses(trainer, terms(), am.Teacher(ema=0.5))
    trainer.train(resume_from_checkpoint=resume)
    return [parameter.detach() for parameter in trainer.model.parameters()]


class Task(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Net()

    def training_step(self, x):
        return self.net(x)["loss"]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def under_lightning(epochs, resume=None, save=None):
    task, quiet = Task(), {"logger": False, "enable_checkpointing": False, "accelerator": "cpu"}
    trainer = L.Trainer(max_epochs=epochs, **quiet)
    lightning.add_aux_losses(trainer, task.net, terms(), am.Teacher(ema=0.5))
    trainer.fit(task, torch.utils.data.DataLoader([X]), ckpt_path=resume)
    if save is not None:
        trainer.save_checkpoint(save)
    return [parameter.detach() for parameter in task.parameters()]


if __name__ == "__main__":
    import shutil
    import tempfile

    folder, later = Path(sys.argv[1]), {}
    folder.mkdir()
    torch.manual_seed(0)
    net, aux = attached()
    train(net, aux, 3)
    torch.save((net, aux), folder / "whole.pt")
    torch.save(net.state_dict(), folder / "state_dict.pt")
    aux.save(folder / "aux.safetensors")
    dcp.save({"model": net.state_dict(), "aux": aux}, checkpoint_id=folder / "distributed")
    later["loop"] = train(net, aux, 2)
    with tempfile.TemporaryDirectory() as run:
        later["trainer"] = under_trainer(run)
        left_out = shutil.ignore_patterns("training_args.bin", "rng_state.pth")
        shutil.copytree(Path(run, "checkpoint-3"), folder / "trainer", ignore=left_out)
    under_lightning(3, save=folder / "lightning.ckpt")
    later["lightning"] = under_lightning(5, resume=folder / "lightning.ckpt")
    torch.save(later, folder / "two_steps_later.pt")
