"""The callbacks that capture, dump and monitor, in Hugging Face's trainer and in Lightning's."""

import gc

import lightning as L
import pytest
import pytorch_lightning
import torch
import torch.distributed as dist
from support.ranks import on_ranks
from support.tiny_llm import ONE_PLAIN_STEP, collate, dataset, llama, padded, sequences
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader
from transformers import Trainer, TrainerCallback, TrainingArguments

import accessmix as am
from accessmix.integrations import lightning, transformers

pytestmark = pytest.mark.filterwarnings("ignore")
SITE = "model.layers.0"
TWO_STEPS = {
    **ONE_PLAIN_STEP,
    "max_steps": 2,
    "learning_rate": 0.1,
    "per_device_eval_batch_size": 4,
}


def trainer_with(callbacks, folder, eval_dataset=None, **options):
    arguments = TrainingArguments(folder, **{**TWO_STEPS, **options})
    return Trainer(
        llama(), arguments, collate, dataset(), eval_dataset or dataset(), callbacks=callbacks
    )


def states(model, size=4):
    batches = [padded(sequences()[start : start + size]) for start in range(0, 8, size)]
    return [model(**each, output_hidden_states=True).hidden_states[1].detach() for each in batches]


def test_each_evaluation_of_a_run_is_captured_and_dumped(tmp_path):
    captured = transformers.CaptureCallback(sites=SITE)
    dumped = transformers.DumpCallback(folder=tmp_path / "acts", sites=SITE)
    trainer = trainer_with([captured], tmp_path, eval_strategy="steps", eval_steps=1)
    transformers.add_aux_losses(trainer, {"l2": am.Term(SITE, am.losses.L2())})
    trainer.add_callback(dumped)
    first = states(trainer.model)
    trainer.evaluate()
    assert_close(am.load(tmp_path / "acts").calls(SITE), first)
    trainer.train()
    trainer.evaluate()
    assert [each.name for each in dumped.folders] == [
        "eval-step0",
        "eval-step1",
        "eval-step2",
        "eval-step2-2",
    ]
    assert_close(am.load(dumped.folders[0]).calls(SITE), first)
    assert_close(am.load(dumped.folders[2]).calls(SITE), states(trainer.model))
    assert_close(captured.capture.calls(SITE), states(trainer.model))
    with pytest.raises(am.AccessError, match="one of those inside it: 'eval-step0'"):
        am.load(tmp_path / "acts")


def test_each_dataset_and_a_prediction_have_dumps_of_their_own(tmp_path):
    dumped = transformers.DumpCallback(tmp_path / "acts", SITE)
    trainer = trainer_with([dumped], tmp_path, {"a/b": dataset(), "c": dataset().select(range(4))})
    trainer.evaluate()
    trainer.predict(dataset())
    found = {each.name: len(am.load(each).calls(SITE)) for each in dumped.folders}
    assert found == {"eval_a_b-step0": 2, "eval_c-step0": 1, "test-step0": 2}


@on_ranks(2)
def test_a_dump_is_whole_on_every_rank_when_the_evaluation_returns():
    trainer = trainer_with([transformers.DumpCallback("acts", SITE)], "run", ddp_backend="gloo")
    trainer.evaluate()
    assert_close(am.load("acts").calls(SITE), states(trainer.model))
    dist.barrier()


def test_a_failed_evaluation_leaves_no_whole_dump_and_no_open_scope(tmp_path):
    class Fails(TrainerCallback):
        def on_prediction_step(self, *_, **__):
            raise KeyboardInterrupt

    captured = transformers.CaptureCallback(SITE)
    trainer = trainer_with(
        [transformers.DumpCallback(tmp_path / "acts", SITE), captured, Fails()], tmp_path
    )
    with pytest.raises(KeyboardInterrupt):
        trainer.evaluate()
    states(trainer.model)
    assert len(captured.capture.calls(SITE)) == 1
    with pytest.raises(am.AccessError, match="not whole"):
        am.load(tmp_path / "acts")


def test_the_monitor_pools_a_steps_micro_batches_and_skips_evaluation(tmp_path):
    reported, seen = [], []

    class Reporter(TrainerCallback):
        def on_log(self, args, state, control, logs, **_):
            reported.extend([state.global_step] * (f"monitor/rms/{SITE}" in logs))

    watch = transformers.MonitorCallback(SITE, every=2)
    options = {"max_steps": 3, "eval_strategy": "steps", "eval_steps": 1}
    trainer = trainer_with([watch, Reporter()], tmp_path, **options)
    trainer.model.model.layers[1].register_forward_pre_hook(
        lambda module, args: seen.extend([args[0].detach().flatten()] * module.training)
    )
    trainer.train()
    expected = [
        torch.cat(seen[start : start + 4]).square().mean().sqrt().item() for start in (0, 8)
    ]
    history = trainer.state.log_history
    assert watch.monitor.steps(SITE) == [0, 2]
    assert watch.monitor.series(SITE).tolist() == pytest.approx(expected, rel=1e-5)
    assert [
        e[f"monitor/rms/{SITE}"] for e in history if f"monitor/rms/{SITE}" in e
    ] == pytest.approx(expected, rel=1e-5)
    assert (reported, sum("loss" in each for each in history)) == ([1, 3], 3)


def test_the_trainers_class_is_as_it_was_once_the_callbacks_are_gone():
    gc.collect()
    before, callback = Trainer.evaluate, transformers.CaptureCallback(SITE)
    assert Trainer.evaluate is not before
    del callback
    assert Trainer.evaluate is before


def task_of(package):
    class Task(package.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.Linear(1, 2), nn.Tanh())

        def training_step(self, batch):
            return self.net(batch).sum()

        validation_step = test_step = predict_step = training_step

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    return Task()


NUMBERS = torch.arange(6.0)[:, None]


def lightning_trainer(package, callbacks):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    return package.Trainer(
        max_epochs=2, accelerator="cpu", callbacks=callbacks, enable_model_summary=False, **quiet
    )


@pytest.mark.parametrize("package", [L, pytorch_lightning])
def test_lightning(package, tmp_path):
    captured = lightning.CaptureCallback(sites="0", module="net")
    dumped = lightning.DumpCallback(folder=tmp_path, sites="net.0")
    watches = [lightning.MonitorCallback("net.0"), lightning.MonitorCallback("net.1")]
    task, loader = task_of(package), DataLoader(NUMBERS, 2)
    trainer = lightning_trainer(package, [captured, dumped, *watches])
    trainer.fit(task, loader, loader)
    assert_close(captured.capture.cat("0", 0), task.net[0](NUMBERS))
    trainer.test(task, DataLoader(-NUMBERS, 2), verbose=False)
    trainer.predict(task, loader)
    names = ["validation-step3", "validation-step6", "test-step6", "predict-step6"]
    assert dumped.folders == [tmp_path / name for name in names]
    assert_close(am.load(dumped.folders[2]).cat("net.0", 0), task.net[0](-NUMBERS))
    assert watches[1].monitor.steps("net.1") == [*range(6)]


def run(front, callback, folder):
    if front is transformers:
        trainer = trainer_with([callback], folder)
        trainer.train()
        trainer.evaluate()
    else:
        lightning_trainer(L, [callback]).fit(task_of(L), *[DataLoader(NUMBERS, 2)] * 2)


@pytest.mark.parametrize("front", [transformers, lightning])
@pytest.mark.parametrize("name", ["Capture", "Dump", "Monitor"])
def test_mistakes_and_the_switch(front, name, tmp_path, monkeypatch):
    cls, folder = getattr(front, f"{name}Callback"), tmp_path / "acts"
    options = {"folder": folder} if name == "Dump" else {}
    with pytest.raises(am.AccessError, match="Nearest: 'strict'"):
        cls(sites="*", strikt=False, **options)
    with pytest.raises(am.AccessError, match="strict must be true or false"):
        cls(sites="*", strict="no", **options)
    run(front, cls(sites="nothing", enabled=False, **options), tmp_path)
    assert not folder.exists()
    monkeypatch.setattr(torch.Tensor, "backward", lambda *_, **__: pytest.fail("It has trained."))
    with pytest.raises(am.AccessError, match="'nothing' matches no module"):
        run(front, cls(sites="nothing", **options), tmp_path)
