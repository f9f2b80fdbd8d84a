"""`add_aux_losses` for Lightning."""

import copy

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import ModelCheckpoint, StochasticWeightAveraging
from lightning.pytorch.tuner import Tuner
from packaging.version import Version
from support.helpers import QUIET_LIGHTNING as QUIET
from support.helpers import WIDTH, Net, by_hand
from support.ranks import on_ranks
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, IterableDataset, StackDataset, default_collate

import accessmix as am
from accessmix.integrations.lightning import add_aux_losses

pytestmark = pytest.mark.filterwarnings("ignore")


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


class Stream(IterableDataset):
    def __iter__(self):
        return iter(loader().dataset)


@pytest.mark.parametrize("accumulation", [4, 6], ids=["whole step", "short last step"])
@pytest.mark.parametrize("stream", [False, True])
def test_a_step_is_that_of_the_big_batch(accumulation, stream):
    data = DataLoader(Stream(), 2) if stream else loader()
    one_step(data, accumulate_grad_batches=accumulation)


def test_tuples_as_batches_and_evaluation():
    class OnTuples(Task):
        def training_step(self, batch):
            return {"loss": super().training_step(dict(zip(keys, batch, strict=True)), 0)}

        def validation_step(self, batch, batch_idx, dataloader_idx=0):
            self.net(batch[0])

        test_step = validation_step

    keys, task, head = ("x", "mask", "y"), OnTuples(), nn.Linear(6, 2)
    value, expected = step_by_hand(task.net, head)
    data = DataLoader([tuple(row[key] for key in keys) for row in loader().dataset], 3)
    trainer = L.Trainer(max_steps=1, accumulate_grad_batches=3, **QUIET)
    aux = add_aux_losses(trainer, task.net, terms(head), keys=keys, main_count="examples")
    assert trainer.validate(task, data, verbose=False) == [{"val_aux/l2": pytest.approx(value)}]
    if Version(L.__version__) < Version("2.5.3"):
        with pytest.raises(am.AccessError, match=r"needs lightning 2\.5\.3 or later"):
            trainer.test(task, [data, data], verbose=False)
    else:
        both = trainer.test(task, [data, data], verbose=False)
        assert both[1]["test_aux/l2/dataloader_idx_1"] == pytest.approx(value)
    trainer.fit(task, data)
    assert_close(list(task.parameters()), expected)
    assert "training_step" not in vars(task)
    aux.remove()
    assert not any("Aux" in type(callback).__name__ for callback in trainer.callbacks)


def test_resuming_is_exact(tmp_path):
    def run(seed, resume=None):
        torch.manual_seed(seed)
        task = Task(lr=0.05)
        saving = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, monitor="val_aux/hint")
        options = {**QUIET, "enable_checkpointing": True, "callbacks": [saving]}
        trainer = L.Trainer(max_epochs=2, accumulate_grad_batches=2, **options)
        inputs = [{"teacher": "blocks.2"}, "mask"]
        settings = {"gradient_share": 0.5, "schedule": {"warmup": 2}, "head": nn.LazyLinear(6)}
        hint = am.Term("blocks.0", am.losses.Hint(), inputs=inputs, **settings)
        aux = add_aux_losses(trainer, task.net, {"hint": hint}, {"ema": 0.5})
        first = next(iter(loader()))
        aux.materialize(first["x"], aux_inputs=first)
        trainer.fit(task, loader(), loader(), ckpt_path=resume)
        assert {"aux/hint/grad_ratio", "aux/hint/weight"} < set(trainer.callback_metrics)
        return task.state_dict(), aux.state_dict()

    whole = run(0)
    assert whole[1]["step"] == 4
    assert_close(run(1, tmp_path / "step=2.ckpt"), whole, rtol=0, atol=0)
    plain = Task.load_from_checkpoint(tmp_path / "step=4.ckpt", strict=False).state_dict()
    assert_close(plain, {key: whole[0][key] for key in plain})


def test_a_training_step_may_skip_its_batch():
    class Skips(Task):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) if batch_idx else None

    task, trainer = Skips(lr=0.1), L.Trainer(max_epochs=1, accumulate_grad_batches=2, **QUIET)
    aux = add_aux_losses(trainer, task.net, terms(None))
    trainer.fit(task, loader())
    assert aux.step == 2


class Forgets(Task):
    def configure_optimizers(self):
        return torch.optim.SGD(self.net.blocks.parameters(), lr=1.0)


class CallsAnother(Task):
    def training_step(self, batch, batch_idx):
        return copy.deepcopy(Net())(batch["x"]).sum()


@pytest.mark.parametrize(
    ("task", "head", "message"),
    [
        (Forgets, nn.Linear(6, 2), "in no optimiser"),
        (CallsAnother, nn.Linear(6, 2), "no pass of the model ran"),
    ],
)
def test_what_cannot_be_served(task, head, message):
    task, trainer = task(), L.Trainer(max_steps=1, **QUIET)
    add_aux_losses(trainer, task.net, terms(head))
    with pytest.raises(am.AccessError, match=message):
        trainer.fit(task, loader())


class Labelled(nn.Sequential):
    def forward(self, x, y=None):
        return super().forward(x)


@pytest.mark.parametrize("way", ["written into a dict", "written into a list", "passed"])
def test_labels_that_the_step_has_mixed(way):
    class Mixes(Task):
        def training_step(self, batch, batch_idx):
            x, y = ("x", "y") if isinstance(batch, dict) else (0, 1)
            mixed = batch[y].flip(0)
            if way != "passed":
                batch[y] = mixed
            return 0 * self.net(batch[x], mixed if way == "passed" else None).sum()

    task, x, y = Mixes(), torch.randn(4, 3), torch.tensor([0, 1, 2, 2])
    task.net = Labelled(nn.Linear(3, 3))
    expected = F.cross_entropy(task.net(x), y.flip(0)).item()
    rows = [
        [*row] if "list" in way else dict(zip("xy", row, strict=True))
        for row in zip(x, y, strict=True)
    ]
    trainer = L.Trainer(max_steps=1, **QUIET)
    add_aux_losses(
        trainer, task.net, {"t": am.Term("0", F.cross_entropy, inputs=["y"])}, keys=["x", "y"]
    )
    trainer.fit(task, DataLoader(rows, 4))
    assert trainer.callback_metrics["aux/t"].item() == pytest.approx(expected)


def test_terms_that_are_added_in_setup():
    class InSetup(Task):
        def setup(self, stage):
            add_aux_losses(self.trainer, self.net, terms(head), main_count="examples")

    task, head = InSetup(), nn.Linear(6, 2)
    expected = step_by_hand(task.net, head)[1]
    trainer = L.Trainer(max_steps=1, accumulate_grad_batches=4, **QUIET)
    trainer.fit(task, loader())
    assert "val_aux/l2" in trainer.validate(task, loader(), verbose=False)[0]
    assert_close(list(task.parameters()), expected)


def test_an_epoch_that_is_cut_short_within_a_step():
    class Cuts(Task):
        def on_train_batch_start(self, batch, batch_idx):
            return -1 if batch_idx == 3 else None

    task, trainer = Cuts(lr=0.1), L.Trainer(max_epochs=2, accumulate_grad_batches=2, **QUIET)
    aux = add_aux_losses(trainer, task.net, terms(None))
    trainer.fit(task, loader())
    assert aux.step == trainer.global_step == 2


def test_removing_after_a_search_for_the_learning_rate(tmp_path):
    task, trainer = Task(), L.Trainer(max_epochs=1, default_root_dir=tmp_path, **QUIET)
    aux = add_aux_losses(trainer, task.net, terms(nn.Linear(6, 2)))
    Tuner(trainer).lr_find(task, loader(), num_training=3, update_attr=False)
    aux.remove()
    assert not any("Aux" in type(callback).__name__ for callback in trainer.callbacks)


def test_the_other_name_of_lightning():
    import pytorch_lightning as pl

    class Other(pl.LightningModule):
        training_step = Task.training_step

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=1.0)

    task, head = Other(), nn.Linear(6, 2)
    task.net = Net()
    expected = step_by_hand(task.net, head)[1]
    trainer = pl.Trainer(max_steps=1, accumulate_grad_batches=4, **QUIET)
    add_aux_losses(trainer, task.net, terms(head), main_count="examples")
    trainer.fit(task, loader())
    assert_close(list(task.parameters()), expected)


def test_the_epoch_in_which_swa_gathers_statistics_fetches_nothing_ahead():
    fetched, ahead = [], []

    class WithNorm(Task):
        def on_train_batch_end(self, *_):
            ahead.append(len(fetched) - len(ahead) - 1)

    task = WithNorm(lr=0.1)
    task.norm = nn.BatchNorm1d(2)
    swa = StochasticWeightAveraging(0.1, swa_epoch_start=1, device="cpu")
    trainer = L.Trainer(max_epochs=2, callbacks=[swa], **QUIET)
    add_aux_losses(trainer, task.net, terms(nn.Linear(6, 2)))
    rows = loader().dataset
    trainer.fit(
        task, DataLoader(rows, 2, collate_fn=lambda r: fetched.append(1) or default_collate(r))
    )
    assert (len(ahead), max(ahead)) == (3 * len(loader()), 0)


@on_ranks(2, fresh=True)
def test_two_ranks():
    """The terms are added before Lightning starts the process group."""
    options = {"devices": 2, "strategy": "ddp_find_unused_parameters_true"}
    assert one_step(loader(), accumulate_grad_batches=2, **options).world_size == 2
