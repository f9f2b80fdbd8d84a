"""`AuxLossesCallback`, as Hydra builds it, against steps that are written by hand."""

import copy
import os
import sys
from pathlib import Path

import lightning as L
import pytest
import pytorch_lightning
import torch
import torch.distributed as dist
import torch.nn.functional as F
from hydra.utils import instantiate
from lightning.pytorch.strategies import ModelParallelStrategy
from omegaconf import OmegaConf
from support.helpers import QUIET_LIGHTNING, ROOT, run_python
from support.ranks import on_ranks
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import accessmix as am
from accessmix.integrations.lightning import (
    AuxLossesCallback,
    CaptureCallback,
    DumpCallback,
    MonitorCallback,
    add_aux_losses,
)

pytestmark = pytest.mark.filterwarnings("ignore")
QUIET = {**QUIET_LIGHTNING, "num_sanity_val_steps": 0}
CONFIG = """
aux_loss:
  deep:
    sites: "1"
    loss: torch.nn.functional.cross_entropy
    head: {_target_: torch.nn.LazyLinear, out_features: 3}
    inputs: [y]
    weight: 0.5
callback:
  _target_: accessmix.integrations.lightning.AuxLossesCallback
  terms: ${aux_loss}
  keys: [x, y]
"""
X = torch.randn(8, 4, generator=torch.Generator().manual_seed(0))
Y = torch.tensor([0, -100, 1, 2, -100, -100, 2, 1])
"""The batches of two examples have 1, 2, 0 and 2 labels."""


def new_net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2))


def new_head():
    torch.manual_seed(1)
    return nn.Linear(6, 3)


def terms(head):
    return {"deep": am.Term("1", F.cross_entropy, 0.5, head=head, inputs=["y"])}


def loader():
    return DataLoader(TensorDataset(X, Y), 2)


class Steps:
    def __init__(self):
        super().__init__()
        self.net = new_net()

    def training_step(self, batch, batch_idx):
        self.log("batch", float(batch_idx))
        return self.net(batch[0]).square().mean()

    def test_step(self, batch):
        self.net(batch[0])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1.0)


class Task(Steps, L.LightningModule):
    pass


class OldNameTask(Steps, pytorch_lightning.LightningModule):
    pass


class BuiltInSetup(Task):
    def __init__(self):
        L.LightningModule.__init__(self)

    def setup(self, stage):
        self.net = new_net()


class BuiltInConfigure(BuiltInSetup):
    def setup(self, stage):
        pass

    def configure_model(self):
        self.net = new_net()


def by_hand(head, targets=Y):
    """The parameters of the network and the head after one step on all examples."""
    both = nn.ModuleList([new_net(), copy.deepcopy(head)])
    hidden = both[0][:2](X)
    value = F.cross_entropy(both[1](hidden), targets)
    (both[0][2](hidden).square().mean() + 0.5 * value).backward()
    return [(each - each.grad).detach() for each in both.parameters()], value.item()


def whole(parameters):
    return [each.full_tensor() if hasattr(each, "full_tensor") else each for each in parameters]


def keeping_first_head(package, callback, kept):
    class Keep(package.Callback):
        def on_train_start(self, *_):
            kept.append(nn.Linear(6, 3))
            for own, made in zip(
                kept[0].parameters(), whole(callback.aux.terms.parameters()), strict=True
            ):
                own.data.copy_(made)

    return Keep()


def assert_one_step(task, package=L, accumulate=4, **options):
    callback, heads = instantiate(OmegaConf.create(CONFIG).callback), []
    callbacks = [callback, keeping_first_head(package, callback, heads)]
    options = {**QUIET, "accumulate_grad_batches": accumulate, **options}
    trainer = package.Trainer(max_steps=1, callbacks=callbacks, **options)
    trainer.fit(task, loader())
    expected, value = by_hand(heads[0])
    made = [
        *task.net[0].parameters(),
        *task.net[2].parameters(recurse=False),
        *callback.aux.terms.parameters(),
    ]
    assert_close(whole(made), expected)
    assert trainer.callback_metrics["aux/deep"].item() == pytest.approx(value, rel=1e-5)
    return trainer, callback


@pytest.mark.parametrize(
    ("task", "package"),
    [(Task, L), (OldNameTask, pytorch_lightning), (BuiltInSetup, L), (BuiltInConfigure, L)],
)
def test_hydra_builds_it_and_it_sizes_its_heads(task, package):
    assert_one_step(task(), package)


@on_ranks(2, fresh=True)
def test_two_ranks():
    assert_one_step(Task(), accumulate=2, devices=2, strategy="ddp")


def test_sizing_leaves_the_order_of_the_batches_as_it_is():
    orders = []
    for head in (new_head(), nn.LazyLinear(3)):
        task, seen = Task(), []
        task.net.register_forward_pre_hook(
            lambda m, a, to=seen: to.extend([a[0]] * torch.is_grad_enabled())
        )
        data = DataLoader(
            TensorDataset(X, Y), 2, shuffle=True, generator=torch.Generator().manual_seed(0)
        )
        callback = AuxLossesCallback(terms(head), keys=["x", "y"])
        L.Trainer(max_epochs=1, callbacks=[callback], **QUIET).fit(task, data)
        orders.append(torch.cat(seen))
    assert_close(*orders)


def test_a_resumed_run_and_a_later_test_have_the_trained_heads(tmp_path):
    def run(epochs, **fit):
        callback, task = instantiate(OmegaConf.create(CONFIG).callback), Task()
        trainer = L.Trainer(
            max_epochs=epochs, callbacks=[callback], accumulate_grad_batches=4, **QUIET
        )
        trainer.fit(task, loader(), **fit)
        return trainer, task, callback

    run(1)[0].save_checkpoint(tmp_path / "one.ckpt")
    (trainer, resumed, callback), (_, straight, _) = run(2, ckpt_path=tmp_path / "one.ckpt"), run(2)
    assert_close(resumed.state_dict(), straight.state_dict())
    value = F.cross_entropy(callback.aux.terms.deep.head(resumed.net[:2](X)), Y).item()
    assert trainer.test(resumed, loader(), verbose=False)[0]["test_aux/deep"] == pytest.approx(
        value
    )
    with pytest.raises(am.AccessError, match="on another model"):
        trainer.test(Task(), loader())


@pytest.mark.parametrize("is_first", [True, False], ids=["before the call", "after it"])
def test_give(is_first):
    class Giving(Task):
        def training_step(self, batch):
            output = None if is_first else self.net(batch[0])
            callback.aux.give(y=torch.where(batch[1] < 0, batch[1], 2 - batch[1]))
            return (self.net(batch[0]) if is_first else output).square().mean()

    task, head = Giving(), new_head()
    expected, _ = by_hand(head, torch.where(Y < 0, Y, 2 - Y))
    callback = AuxLossesCallback(terms(head), keys=["x", "y"])
    L.Trainer(max_steps=1, callbacks=[callback], accumulate_grad_batches=4, **QUIET).fit(
        task, loader()
    )
    assert_close(list(task.parameters()), expected)


class Manual(Task):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers()
        self.manual_backward(self.net(batch[0]).square().mean() / self.batches)
        if (batch_idx + 1) % self.batches == 0:
            optimizer.step()
            optimizer.zero_grad()

    batches = 4


def assert_manual_step(task, **options):
    callback = AuxLossesCallback(terms(nn.LazyLinear(3)), keys=["x", "y"], accumulate=task.batches)
    heads = []
    callbacks = [callback, keeping_first_head(L, callback, heads)]
    trainer = L.Trainer(max_epochs=1, callbacks=callbacks, **{**QUIET, **options})
    trainer.fit(task, loader())
    expected, value = by_hand(heads[0])
    assert_close(list(task.parameters()), expected)
    assert trainer.callback_metrics["aux/deep"].item() == pytest.approx(value, rel=1e-5)
    assert callback.aux.step == 1


def test_manual_optimisation_with_accumulation():
    assert_manual_step(Manual())


@on_ranks(2, fresh=True)
def test_manual_optimisation_on_two_ranks():
    task = Manual()
    task.batches = 2
    assert_manual_step(task, devices=2, strategy="ddp")


class InHalves(Manual):
    def training_step(self, batch):
        for half in batch[0].chunk(2):
            self.manual_backward(self.net(half).square().mean() / 2)
        self.optimizers().step()


def test_several_backward_calls_in_a_batch():
    task, expected = InHalves(), new_net()
    callback = AuxLossesCallback({"l2": am.Term("1", am.losses.L2())}, backward_calls=2)
    L.Trainer(max_steps=1, callbacks=[callback], **QUIET).fit(task, loader())
    (expected(X[:2]).square().mean() + expected[:2](X[:2]).square().mean()).backward()
    assert_close(list(task.parameters()), [p - p.grad for p in expected.parameters()])


def test_calls_whose_gradients_dont_add_up_count_as_one():
    class Sharp(Manual):
        def training_step(self, batch):
            for _ in range(2):
                self.optimizers().zero_grad()
                self.manual_backward(self.net(batch[0]).square().mean())
            self.optimizers().step()

    callback = AuxLossesCallback({"l2": am.Term("1", am.losses.L2())}, backward_calls=2)
    with pytest.raises(am.AccessError, match="Set backward_calls="):
        L.Trainer(max_steps=1, callbacks=[callback], **QUIET).fit(Sharp(), loader())


def test_a_closure_that_is_called_several_times():
    class WithClosure(Manual):
        weight = 0.0

        def training_step(self, batch):
            def closure():
                self.optimizers().zero_grad()
                hidden = self.weight and self.net[:2](batch[0]).square().mean()
                loss = self.net(batch[0]).square().mean()
                self.manual_backward(loss + hidden)
                return loss

            self.optimizers().step(closure)

        def configure_optimizers(self):
            return torch.optim.LBFGS(self.parameters(), lr=0.1, max_iter=3)

    task, expected = WithClosure(), WithClosure()
    expected.weight = 1.0
    callback = AuxLossesCallback({"l2": am.Term("1", am.losses.L2())})
    L.Trainer(max_steps=1, callbacks=[callback], **QUIET).fit(task, loader())
    L.Trainer(max_steps=1, **QUIET).fit(expected, loader())
    assert_close(list(task.parameters()), list(expected.parameters()))


def test_give_leaves_an_earlier_pass_its_own_input():
    class TwoTargets(Manual):
        def training_step(self, batch):
            first = self.net(batch[0]).sum()
            callback.aux.give(y=2 - batch[1])
            for loss in (first, self.net(batch[0]).sum()):
                self.manual_backward(0 * loss)
            self.optimizers().step()

    x, y, head = X[2:4], Y[2:4], new_head()
    logits = head(new_net()[:2](x))
    expected = (F.cross_entropy(logits, y) + F.cross_entropy(logits, 2 - y)).item() / 2
    callback = AuxLossesCallback(terms(head), keys=["x", "y"], backward_calls=2)
    trainer = L.Trainer(max_steps=1, callbacks=[callback], **QUIET)
    trainer.fit(TwoTargets(), DataLoader(TensorDataset(x, y), 2))
    assert trainer.callback_metrics["aux/deep"].item() == pytest.approx(expected)


def test_give_under_manual_optimisation():
    class Giving(Manual):
        def training_step(self, batch, batch_idx):
            callback.aux.give(y=torch.where(batch[1] < 0, batch[1], 2 - batch[1]))
            super().training_step(batch, batch_idx)

    task, callback = Giving(), AuxLossesCallback(terms(new_head()), keys=["x", "y"], accumulate=4)
    L.Trainer(max_epochs=1, callbacks=[callback], **QUIET).fit(task, loader())
    assert_close(list(task.parameters()), by_hand(new_head(), torch.where(Y < 0, Y, 2 - Y))[0])


def test_steps_that_call_one_another():
    class Reusing(Task):
        def validation_step(self, batch, batch_idx):
            self.log("val", self.training_step(batch, batch_idx))

        def test_step(self, batch, batch_idx):
            self.validation_step(batch, batch_idx)

    task, head = Reusing(), new_head()
    callbacks = [AuxLossesCallback(terms(head), keys=["x", "y"]), MonitorCallback(module="net")]
    trainer = L.Trainer(max_epochs=1, callbacks=callbacks, **{**QUIET, "num_sanity_val_steps": 2})
    trainer.fit(task, loader(), loader())
    main, term = (
        task.net(X).square().mean().item(),
        F.cross_entropy(head(task.net[:2](X)), Y).item(),
    )
    assert trainer.callback_metrics["val"].item() == pytest.approx(main)
    (logs,) = trainer.test(task, loader(), verbose=False)
    assert [logs["val"], logs["test_aux/deep"]] == pytest.approx([main, term])
    assert callbacks[1].monitor.sites == ["0", "1", "2"]  # The last layer holds the heads.


class OwnBackward(Manual):
    def training_step(self, batch):
        self.net(batch[0]).sum().backward()
        self.optimizers().step()


@pytest.mark.parametrize(
    ("task", "message"),
    [
        (Manual, "Set accumulate="),
        (InHalves, "Set backward_calls="),
        (OwnBackward, "self.manual_backward"),
    ],
)
def test_manual_steps_that_would_be_wrong_are_refused(task, message):
    callback = AuxLossesCallback({"l2": am.Term("1", am.losses.L2())})
    with pytest.raises(am.AccessError, match=message):
        L.Trainer(max_epochs=1, callbacks=[callback], **QUIET).fit(task(), loader())


class Gan(Manual):
    def __init__(self, toggles, extra=None):
        super().__init__()
        self.critic, self.toggles = (
            nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 1)),
            toggles,
        )
        self.extra = extra or (lambda *_: 0)

    def learn(self, optimizer, loss_of):
        if self.toggles:
            self.toggle_optimizer(optimizer)
        if self.toggles and not self.net[0].weight.requires_grad:
            self.net(X)  # Many a step makes its fakes here, while their generator is frozen.
        loss = loss_of()
        optimizer.zero_grad()
        self.manual_backward(loss)
        optimizer.step()
        if self.toggles:
            self.untoggle_optimizer(optimizer)

    def training_step(self, batch):
        of_net, of_critic = self.optimizers()
        fake = self.net(batch[0])
        detached = fake.detach()
        self.learn(
            of_critic, lambda: self.critic(detached).mean() + self.extra(self, "critic", detached)
        )
        self.learn(of_net, lambda: -self.critic(fake).mean() + self.extra(self, "net", batch[0]))

    def configure_optimizers(self):
        return [torch.optim.SGD(each.parameters(), lr=0.1) for each in (self.net, self.critic)]


@pytest.mark.parametrize(("paths", "toggles"), [(["net"], False), (["net", "critic"], True)])
def test_each_loss_of_a_gan_gets_the_terms_of_its_own_passes(paths, toggles):
    def penalty(task, path, x):
        has_begun = path in paths and task.trainer.fit_loop.epoch_loop.batch_idx >= 2
        return task.get_submodule(path)[:2](x).square().mean() * has_begun

    def late():
        return {"l2": am.Term("1", am.losses.L2(), schedule=am.Schedule(start=2))}

    expected, task = Gan(toggles, penalty), Gan(toggles)
    L.Trainer(max_epochs=1, **QUIET).fit(expected, loader())
    callbacks = [AuxLossesCallback(late(), path) for path in paths]
    L.Trainer(max_epochs=1, callbacks=callbacks, **QUIET).fit(task, loader())
    assert_close(list(task.parameters()), list(expected.parameters()))


def test_a_critics_terms_never_train_the_generator_unnoticed():
    callback = AuxLossesCallback({"l2": am.Term("1", am.losses.L2())}, "critic")
    with pytest.raises(am.AccessError, match="toggle_optimizer"):
        L.Trainer(max_epochs=1, callbacks=[callback], **QUIET).fit(Gan(toggles=False), loader())


class Sharded(Task):
    def __init__(self, how):
        super().__init__()
        self.how = how
        if how == "built and sharded":
            del self.net

    def configure_model(self):
        if self.how == "built and sharded":
            self.net = new_net()
        if self.how == "tensors":
            plan = {"0": ColwiseParallel(use_local_output=False), "2": RowwiseParallel()}
            parallelize_module(self.net, self.device_mesh["tensor_parallel"], plan)
            return
        for module in [self.net[0], *[self.net[2], self.net] * (self.how != "one block")]:
            fully_shard(module, mesh=self.device_mesh["data_parallel"])
        for parameter in self.net[2].parameters(recurse=False) if self.how == "one block" else ():
            parameter.register_post_accumulate_grad_hook(
                lambda p: dist.all_reduce(p.grad, dist.ReduceOp.AVG)
            )


@on_ranks(2, fresh=True)
@pytest.mark.parametrize("how", ["root", "one block", "built and sharded", "tensors"])
def test_model_parallel_strategy(how):
    size = 2 if how == "tensors" else 1
    strategy = ModelParallelStrategy(data_parallel_size=2 // size, tensor_parallel_size=size)
    trainer, _ = assert_one_step(Sharded(how), accumulate=2 * size, devices=2, strategy=strategy)
    trainer.save_checkpoint("saved")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"main_wieght": 0.5}, "Nearest: 'main_weight'"),
        ({"keys": "x,y"}, "keys must be a list"),
        ({"accumulate": "two"}, "accumulate must be"),
        ({"accumulate": 2}, "accumulate_grad_batches"),
        ({"model": "nett"}, "Nearest: 'net'"),
    ],
)
def test_a_mistake_is_named_before_any_step(options, message):
    def fit():
        callback = AuxLossesCallback(terms(new_head()), **options)
        L.Trainer(max_steps=1, callbacks=[callback], **QUIET).fit(task, loader())

    task = Task()
    with pytest.raises(am.AccessError, match=message):
        fit()
    assert_close(task.net[0].weight, new_net()[0].weight)


@pytest.mark.parametrize(
    "arguments",
    [("ddp_spawn", "callback"), ("ddp_spawn", "function"), ("ddp_fork", "callback")],
    ids=" ".join,
)
def test_worker_processes(arguments, tmp_path):
    if arguments[0] == "ddp_fork" and sys.platform != "linux":
        pytest.skip("Forking is safe on Linux only.")
    env = {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests")])}
    assert run_python(Path(__file__), *arguments, cwd=tmp_path, env=env).stdout.endswith("right\n")


def in_workers(strategy, front):
    task, head = Task(), new_head()
    captured, dumped = CaptureCallback("net.1"), DumpCallback("dump", "net.1")
    callback = AuxLossesCallback(terms(head), keys=["x", "y"])
    options = {**QUIET, "devices": 2, "strategy": strategy, "accumulate_grad_batches": 2}
    callbacks = [captured, dumped, *[callback] * (front == "callback")]
    trainer = L.Trainer(max_steps=1, callbacks=callbacks, **options)
    aux = (
        add_aux_losses(trainer, task.net, terms(head), keys=["x", "y"])
        if front == "function"
        else None
    )
    trainer.fit(task, loader())
    trained = (aux or callback.aux).terms.deep.head
    made = [
        *task.net[0].parameters(),
        *task.net[2].parameters(recurse=False),
        *trained.parameters(),
    ]
    if front == "callback":  # A second start of the workers has the trained head too.
        hidden = task.net[:2](X).detach()
        logs = trainer.test(task, loader(), verbose=False)[0]
        assert logs["test_aux/deep"] == pytest.approx(
            F.cross_entropy(trained(hidden), Y).item(), rel=1e-5
        )
        assert_close(captured.capture.cat("net.1", 0), hidden[::2])
        assert_close(
            am.load(dumped.folders[0]).cat("net.1", 0), torch.cat([hidden[::2], hidden[1::2]])
        )
    assert_close(made, by_hand(new_head())[0])
    print("right")


if __name__ == "__main__":
    in_workers(*sys.argv[1:])
