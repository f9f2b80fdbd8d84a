"""Draft heads, learning rates, metrics and the logs of sites and parts, in each trainer."""

import copy

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from datasets import Dataset
from support import tiny_llm
from support.drafts import ROWS, mtp_losses, option
from support.ranks import on_ranks
from support.tiny_llm import ONE_PLAIN_STEP, allow_fsdp_on_the_cpu
from support.vocabulary import language_model, next_token_loss, padded
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader
from torchmetrics.classification import MulticlassAUROC
from transformers import Trainer, TrainingArguments
from trl import SFTConfig, SFTTrainer

import accessmix as am
from accessmix.integrations import lightning as in_lightning
from accessmix.integrations.pipelining import CarryAuxLosses, with_aux_loss
from accessmix.integrations.transformers import add_aux_losses

pytestmark = pytest.mark.filterwarnings("ignore")


def mtp_step(folder, **options):
    model, data = (
        language_model(classes=50, rms_norm_eps=1e-6),
        Dataset.from_dict({"input_ids": [r.tolist() for r in ROWS]}),
    )
    twin, options = (
        copy.deepcopy(model),
        ONE_PLAIN_STEP | {"gradient_accumulation_steps": 2} | options,
    )
    trainer = SFTTrainer(
        model,
        SFTConfig(folder, **options),
        train_dataset=data,
        processing_class=tiny_llm.tokenizer(),
    )
    aux = add_aux_losses(trainer, option("mtp", depth=2, lr=0.5))
    modules = copy.deepcopy(nn.ModuleList([aux.terms.mtp1.head[0], aux.terms.mtp2.head[0]]))
    trainer.train()
    parts, batch = mtp_losses(twin, modules, ROWS), padded(ROWS)
    (next_token_loss(twin(**batch).logits, batch) + 0.15 * sum(parts)).backward()
    expected = [p - p.grad for p in twin.parameters()] + [
        p - 0.5 * p.grad for p in modules.parameters()
    ]
    found = [p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters()]
    assert_close(found, expected, rtol=1e-3, atol=1e-4)
    assert trainer.state.log_history[0]["aux/mtp2"] == pytest.approx(parts[1].item(), rel=1e-4)


@pytest.mark.parametrize("options", [{}, {"padding_free": True, "max_length": None}], ids=str)
def test_mtp_under_sft(options, tmp_path):
    mtp_step(tmp_path, **options)


@on_ranks(2, setup=allow_fsdp_on_the_cpu)
@pytest.mark.parametrize("options", [{}, {"fsdp": True, "fsdp_config": {"version": 2}}], ids=str)
def test_mtp_under_sft_on_two_ranks(options):
    mtp_step("run", per_device_train_batch_size=1, ddp_backend="gloo", **options)


def test_a_view_in_a_counting_pass_under_sft(tmp_path):
    model, data = tiny_llm.llama(), tiny_llm.dataset()
    states = [
        model(torch.tensor([row]), output_hidden_states=True).hidden_states
        for row in data["input_ids"]
    ]
    expected = torch.cat([(each[1][0, :-1] - each[2][0, 1:]).square() for each in states]).mean()
    trainer = SFTTrainer(
        model,
        SFTConfig(tmp_path, **ONE_PLAIN_STEP),
        train_dataset=data,
        processing_class=tiny_llm.tokenizer(),
    )
    term = am.Term(
        "model.layers.0",
        am.losses.Hint(),
        inputs=[{"teacher": "model.layers.1", "shift": 1}],
        optional=True,
    )
    add_aux_losses(trainer, {"t": term}, am.View())
    trainer.train()
    assert trainer.state.log_history[0]["aux/t"] == pytest.approx(expected.item(), rel=1e-4)


def test_the_highest_accuracy_may_be_the_best(tmp_path):
    def add(key):
        arguments = TrainingArguments(tmp_path, metric_for_best_model=key, **ONE_PLAIN_STEP)
        arguments.greater_is_better = True
        add_aux_losses(Trainer(tiny_llm.llama(), arguments), option("medusa"))

    add("eval_aux/medusa1/accuracy")
    with pytest.raises(am.AccessError, match="greater_is_better=False"):
        add("eval_aux/medusa1")


def halves(x):
    return {"left": x[..., :8].square().mean(), "right": x[..., 8:].abs().mean()}


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_what_is_logged(reduction, tmp_path):
    model, ids = tiny_llm.llama(), torch.randint(3, 32, (8, 5))
    data = [{"input_ids": row, "labels": row} for row in ids]
    arguments = TrainingArguments(tmp_path, **ONE_PLAIN_STEP, per_device_eval_batch_size=3)
    trainer, output = (
        Trainer(model, arguments, None, data, data),
        model(ids, output_hidden_states=True),
    )
    metrics = {"accuracy": am.metrics.accuracy, "auroc": MulticlassAUROC(32)}
    terms = {
        "size": am.Term("model.layers.{0,1}", halves, reduction=reduction),
        "next": am.Term("", am.losses.DeepSupervision(), inputs=["labels"], metrics=metrics),
    }
    add_aux_losses(trainer, terms)
    parts, divisor = (
        [halves(each) for each in output.hidden_states[1:3]],
        2 if reduction == "mean" else 1,
    )
    logits, target = output.logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten()
    expected = {f"size/model.layers.{n}": sum(parts[n].values()) for n in (0, 1)}
    expected |= {f"size/{key}": (parts[0][key] + parts[1][key]) / divisor for key in parts[0]}
    expected |= {
        "size": expected["size/left"] + expected["size/right"],
        "next": F.cross_entropy(logits, target),
    }
    expected |= {"next/accuracy": (logits.argmax(-1) == target).float().mean()}
    expected |= {"next/auroc": MulticlassAUROC(32)(logits, target)}
    evaluated = trainer.evaluate()
    trainer.train()
    for prefix, logs in (("eval_aux/", evaluated), ("aux/", trainer.state.log_history[0])):
        found = {k.removeprefix(prefix): v for k, v in logs.items() if k.startswith(prefix)}
        assert found == pytest.approx(
            {key: each.item() for key, each in expected.items()}, rel=1e-4
        )


def rate_of(optimizer, parameter):
    (group,) = [g for g in optimizer.param_groups if any(p is parameter for p in g["params"])]
    return group["lr"]


def scheduler_of(kind, optimizer):
    schedulers = torch.optim.lr_scheduler
    if kind == "one cycle":
        return schedulers.OneCycleLR(optimizer, 0.1, total_steps=20)
    halving = schedulers.LambdaLR(optimizer, lambda step: 0.5**step)
    if kind == "lambda":
        return halving
    return schedulers.SequentialLR(
        optimizer, [halving, schedulers.CosineAnnealingLR(optimizer, 9)], [1]
    )


schedulers = pytest.mark.parametrize("kind", ["lambda", "one cycle", "sequential"])


@schedulers
def test_a_rate_in_the_users_optimiser_and_scheduler(kind, tmp_path):
    model, head = tiny_llm.llama(), nn.Linear(tiny_llm.WIDTH, 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    arguments = TrainingArguments(tmp_path, **ONE_PLAIN_STEP | {"max_steps": 3})
    both = optimizer, scheduler_of(kind, optimizer)
    trainer = Trainer(model, arguments, tiny_llm.collate, tiny_llm.dataset(), optimizers=both)
    add_aux_losses(trainer, {"t": am.Term("model.norm", am.losses.L2(), head=head, lr=0.01)})
    trainer.train()
    own = rate_of(optimizer, model.lm_head.weight)
    assert own != 0.1
    assert rate_of(optimizer, head.weight) == pytest.approx(own / 10)


@schedulers
def test_a_rate_under_lightning_through_a_checkpoint(kind, tmp_path):
    class Task(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.Linear(2, 2))

        def training_step(self, batch):
            return self.net(batch).sum()

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), 0.1)
            return [optimizer], [{"scheduler": scheduler_of(kind, optimizer), "interval": "step"}]

    for steps, resumed in ((2, None), (4, tmp_path / "last.ckpt")):
        task, head = Task(), nn.Linear(2, 2)
        trainer = L.Trainer(
            max_steps=steps, logger=False, enable_checkpointing=False, accelerator="cpu"
        )
        in_lightning.add_aux_losses(
            trainer, task.net, {"t": am.Term("0", am.losses.L2(), head=head, lr=0.01)}
        )
        trainer.fit(task, DataLoader(torch.ones(2, 2)), ckpt_path=resumed)
        trainer.save_checkpoint(tmp_path / "last.ckpt")
        own = rate_of(trainer.optimizers[0], task.net[0].weight)
        assert own != 0.1
        assert rate_of(trainer.optimizers[0], head.weight) == pytest.approx(own / 10)


def test_one_term_reads_another_in_a_pipelines_stage():
    whole, x = nn.Sequential(*(nn.Linear(3, 3) for _ in range(4))), torch.randn(2, 3)
    first = {"module": "torch.mul", "inputs": [{"site": "3"}]}
    terms = {
        "a": am.Term("2", am.losses.L2(), head=[first, "3"]),
        "b": am.Term({"term": "a", "stage": 0}, am.losses.L1()),
    }
    stages = [CarryAuxLosses(whole[n : n + 2], terms, first=n == 0, whole=whole) for n in (0, 2)]
    total = with_aux_loss(lambda output, _: 0 * output.sum())(stages[1](*stages[0](x)), None)
    product = whole[:3](x) * whole(x)
    assert_close(total, whole[3](product).square().mean() + product.abs().mean())
    with pytest.raises(am.AccessError, match="several stages"):
        CarryAuxLosses(
            whole[:2],
            {"a": am.Term({"site": "{0,3}", "reduction": "cat"}, am.losses.L2())},
            first=True,
            whole=whole,
        )
