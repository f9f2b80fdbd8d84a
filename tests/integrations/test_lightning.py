"""`MonitorCallback` in real Lightning trainers."""

import copy
import csv
import os
import pickle
import sys
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.loggers import CSVLogger
from support.helpers import ROOT, run_python
from torch import nn
from torch.utils.data import DataLoader

from accessmix.integrations.lightning import MonitorCallback

QUIET = {
    "accelerator": "cpu",
    "enable_checkpointing": False,
    "enable_model_summary": False,
    "enable_progress_bar": False,
}


class Task(L.LightningModule):
    """The mean at the site "number" is the number of the batch."""

    def __init__(self):
        super().__init__()
        self.number = nn.Identity()
        self.linear = nn.Linear(1, 1)

    def training_step(self, x):
        self.log("number", x.mean())
        return self.linear(self.number(x)).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


class TwoOptimisers(Task):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, x):
        self.manual_backward(super().training_step(x))
        for optimiser in self.optimizers():
            optimiser.step()
            optimiser.zero_grad()

    def configure_optimizers(self):
        return [torch.optim.SGD([parameter], lr=0.01) for parameter in self.parameters()]


def loader():
    return DataLoader(torch.arange(6.0)[:, None])


def means(callback):
    return callback.monitor.series("number", "mean").tolist()


@pytest.mark.parametrize(("task", "accumulate"), [(Task, 1), (Task, 4), (TwoOptimisers, 1)])
def test_it_logs_at_the_step_of_self_log(task, accumulate, tmp_path):
    logger = CSVLogger(tmp_path)
    L.Trainer(
        logger=logger,
        callbacks=[MonitorCallback("number")],
        max_epochs=2,
        log_every_n_steps=1,
        accumulate_grad_batches=accumulate,
        **QUIET,
    ).fit(task(), loader())
    rows = list(csv.DictReader(Path(logger.log_dir, "metrics.csv").read_text().splitlines()))
    theirs, ours = (
        [(int(row["step"]), float(row[key])) for row in rows if row[key]]
        for key in ("number", "monitor/mean/number")
    )
    assert [step for step, _ in ours] == [step for step, _ in theirs]
    # Lightning logs only the last of the batches of a step, and the monitor pools them.
    assert ours == (theirs if accumulate == 1 else [(0, 1.5), (1, 4.5), (2, 1.5), (3, 4.5)])


def fit(*callbacks, **options):
    trainer = L.Trainer(logger=False, callbacks=list(callbacks), max_epochs=1, **QUIET, **options)
    trainer.fit(Task(), loader())


def test_it_pickles_before_during_and_after_fit():
    callback, copies = MonitorCallback("number"), []

    class Copy(L.Callback):
        def on_train_batch_end(self, *_):
            copies.append(pickle.loads(pickle.dumps(callback)))

    before = pickle.loads(pickle.dumps(callback))
    fit(callback, Copy())
    after = pickle.loads(pickle.dumps(callback))
    assert before.monitor is None
    assert means(copies[2]) == [0, 1, 2]
    assert means(callback) == means(after) == [0, 1, 2, 3, 4, 5]
    for other in (before, copies[2], after):
        fit(other, limit_train_batches=2)
        assert means(other) == [0, 1]
    assert len(means(callback)) == 6


@pytest.mark.parametrize("strategy", ["ddp_spawn", "ddp_fork"])
def test_the_monitor_comes_back_from_worker_processes(strategy, tmp_path):
    if strategy == "ddp_fork" and sys.platform != "linux":
        pytest.skip("Forking is safe on Linux only.")
    env = {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests")]), "TMPDIR": str(tmp_path)}
    result = run_python(Path(__file__), strategy, cwd=tmp_path, env=env)
    assert result.stdout.splitlines()[-1] == "None [0.0, 1.0, 2.0, 3.0, 4.0, 5.0] [0.0, 2.0, 4.0]"
    assert not list(tmp_path.glob("accessmix-result-*"))


if __name__ == "__main__":
    original, sparse = MonitorCallback("number"), MonitorCallback("number", every=2)
    copied, never_read = copy.deepcopy(original), MonitorCallback()
    fit(copied, sparse, never_read, strategy=sys.argv[1], devices=2, use_distributed_sampler=False)
    print(original.monitor, means(copied), means(sparse))
