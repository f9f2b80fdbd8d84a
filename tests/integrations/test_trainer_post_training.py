"""Trainers that generate, join or repeat their batches. Each is exact or refused."""

import collections
import copy
import itertools
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import tiny_llm
from support.ranks import on_ranks
from support.tiny_llm import (
    ONE_PLAIN_STEP,
    Reference,
    allow_fsdp_on_the_cpu,
    collate,
    dataset,
    llama,
    padded,
    sequences,
)
from support.trl_trainers import (
    assert_adds_its_terms,
    by_hand,
    make_trainer,
    student,
    terms,
    watch_passes,
    weights,
)
from support.versions import is_before, skip_before
from torch import nn
from torch.testing import assert_close
from transformers import (
    GPT2Config,
    GPT2LMHeadModel,
    LlamaForSequenceClassification,
    T5Config,
    T5ForConditionalGeneration,
    Trainer,
    TrainingArguments,
)

import accessmix as am
from accessmix.integrations.transformers import MonitorCallback, add_aux_losses

CHIEF = ["GRPO", "RLOO", "Distillation", "ORPO", "CPO"]
OTHERS = ["DPO", "KTO", "GKD", "GMPO", "GOLD", "IWOPD", "SDFT", "SDPO"]


@pytest.mark.parametrize("name", CHIEF + OTHERS)
def test_a_step_gains_the_gradient_of_the_mean_over_its_tokens(name, tmp_path):
    if name == "GKD":
        skip_before("trl", "1", "the labels that GKD generates include the prompt.")
    if name == "DPO" and is_before("trl", "0.29"):
        with pytest.raises(am.AccessError, match=r"needs trl 0\.29 or later"):
            assert_adds_its_terms(name, tmp_path)
        return
    assert_adds_its_terms(name, tmp_path)


@pytest.mark.parametrize("name", CHIEF)
def test_lora_with_checkpointing(name, tmp_path):
    assert_adds_its_terms(name, tmp_path, lora=True, activation_checkpointing=True)


@pytest.mark.parametrize("name", ["GRPO", "RLOO"])
@pytest.mark.parametrize(("steps_per_generation", "accumulation"), [(1, 3), (2, 3), (4, 2)])
def test_any_steps_per_generation(name, steps_per_generation, accumulation, tmp_path):
    options = {"steps_per_generation": steps_per_generation, "per_device_train_batch_size": 4}
    assert_adds_its_terms(name, tmp_path, gradient_accumulation_steps=accumulation, **options)


@pytest.mark.parametrize("name", ["ORPO", "CPO"])
def test_a_short_last_batch(name, tmp_path):
    assert_adds_its_terms(name, tmp_path, per_device_train_batch_size=3)


@on_ranks(2)
@pytest.mark.parametrize("name", CHIEF)
def test_on_two_ranks(name):
    assert_adds_its_terms(name, "run", gradient_accumulation_steps=2, ddp_backend="gloo")


@on_ranks(2, setup=allow_fsdp_on_the_cpu)
@pytest.mark.parametrize("name", ["GRPO", "Distillation", "ORPO", "DPO"])
def test_under_fsdp2(name):
    if name == "DPO":
        skip_before("trl", "0.29", "its batches have no labels for the terms.")
    assert_adds_its_terms(
        name, "run", gradient_accumulation_steps=2, ddp_backend="gloo", **tiny_llm.fsdp()
    )


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("GRPO", {"steps_per_generation": 2, "num_iterations": 2}),
        ("GRPO", {"steps_per_generation": 1}),
        ("Distillation", {}),
        ("GOLD", {}),
        ("ORPO", {}),
    ],
)
def test_terms_of_no_weight_leave_a_run_and_its_logs_as_they_were(name, options, tmp_path):
    options = {**options, "max_steps": 4, "gradient_accumulation_steps": 3, "learning_rate": 0.1}
    runs = []
    for has_terms in (False, True):
        model, generated = student(), []
        trainer = make_trainer(name, model, tmp_path, **options)
        model.model.embed_tokens.register_forward_pre_hook(
            lambda *_, to=generated, of=trainer: to.extend([1] * (of.state.global_step > 0))
        )
        if has_terms:
            add_aux_losses(trainer, {"l2": am.Term("model.layers.1", am.losses.L2(), 0.0)})
        trainer.train()
        runs.append((weights(model), trainer.state.log_history[:4], len(generated)))
    (plain, plain_logs, plain_calls), (made, logs, calls) = runs
    assert_close(made, plain)
    for own, with_terms in zip(plain_logs, logs, strict=True):
        own = {
            k: v for k, v in own.items() if "time" not in k and "per_s" not in k and "perf" not in k
        }
        assert {key: with_terms[key] for key in own} == pytest.approx(
            own, rel=1e-4, abs=1e-4, nan_ok=True
        )
    assert calls == plain_calls  # After the first step, nothing is generated or computed twice.


@pytest.mark.parametrize("name", CHIEF)
def test_evaluation(name, tmp_path):
    model, probe = student(), tiny_llm.head()
    start, in_loss = copy.deepcopy(model), []
    rows = watch_passes(model, lambda: bool(in_loss))
    trainer = make_trainer(name, model, tmp_path, per_device_eval_batch_size=4)
    method = "get_batch_loss_metrics" if name in ("ORPO", "CPO") else "compute_loss"
    loss = getattr(trainer, method)

    def noting(*args, **kwargs):
        in_loss.append(True)
        result = loss(*args, **kwargs)
        in_loss.clear()
        return result

    add_aux_losses(trainer, terms(probe))
    setattr(trainer, method, noting)
    logs = trainer.evaluate()
    parts = {key: each.item() for key, each in by_hand(start, probe, rows).items()}
    assert {key: logs[f"eval_aux/{key}"] for key in parts} == pytest.approx(parts, rel=1e-5)


@pytest.mark.parametrize("name", ["GRPO", "Distillation", "ORPO"])
def test_lazy_heads_get_their_sizes(name, tmp_path):
    trainer = make_trainer(name, student(), tmp_path)
    aux = add_aux_losses(trainer, terms(nn.LazyLinear(32)))
    before = aux.terms.probe.head.weight.clone()
    trainer.train()
    assert before.shape == (32, 16)
    assert not torch.equal(before, aux.terms.probe.head.weight)


@pytest.mark.parametrize(
    ("name", "lora"),
    [("Distillation", False), ("GKD", False), ("DPO", False), ("DPO", True), ("GRPO", True)],
)
def test_the_trainers_own_teacher(name, lora, tmp_path):
    model = student(lora)
    start, rows = copy.deepcopy(model), watch_passes(model)
    trainer = make_trainer(name, model, tmp_path, **({"beta": 0.1} if name == "GRPO" else {}))
    teacher = llama(seed=3) if not lora else student("ref" in model.peft_config)
    with torch.no_grad():  # The student moves on from any copy that the trainer has made of it.
        for each in (model, start):
            for key, parameter in each.named_parameters():
                parameter.mul_(2 if "lora_B.default" in key else 1)
    term = am.Term("", am.losses.SoftTargets(), inputs=[{"teacher": ""}])
    add_aux_losses(trainer, {"soft": term}, teacher="trainer")
    trained = [p.requires_grad for p in model.parameters()]
    trainer.train()

    own, target = (
        torch.cat([row.through(each).logits[0] for row in rows]).log_softmax(-1)
        for each in (start, teacher)
    )
    expected = F.kl_div(own, target, reduction="batchmean", log_target=True).item()
    assert trainer.state.log_history[0]["aux/soft"] == pytest.approx(expected, rel=1e-4)
    assert trained == [p.requires_grad for p in model.parameters()]


def test_a_reward_model(tmp_path):
    model = LlamaForSequenceClassification(llama(num_labels=1).config)
    start, rows = copy.deepcopy(model), watch_passes(model)
    plain = copy.deepcopy(start)
    skip_before("trl", "0.24", "RewardTrainer has another format of data.")
    make_trainer("Reward", plain, tmp_path).train()
    trainer = make_trainer("Reward", model, tmp_path)
    add_aux_losses(trainer, {"l2": am.Term("model.layers.1", am.losses.L2())})
    trainer.train()
    squares_by_hand(start, rows).backward()
    expected = {key: p.grad for key, p in start.named_parameters() if p.grad is not None}
    without, made = weights(plain), weights(model)
    assert_close(
        {key: without[key] - made[key] for key in expected}, expected, rtol=2e-4, atol=2e-5
    )


def test_a_trainer_with_no_teacher_of_its_own(tmp_path):
    term = am.Term("", am.losses.SoftTargets(), inputs=[{"teacher": ""}])
    with pytest.raises(am.AccessError, match="GRPOTrainer holds none"):
        add_aux_losses(make_trainer("GRPO", student(), tmp_path), {"soft": term}, "trainer")
    with pytest.raises(am.AccessError, match="only add_aux_losses"):
        am.attach(student(), {"soft": term}, {"model": "trainer"})


def test_a_trainer_without_compute_loss_is_refused_before_any_update(tmp_path):
    model = student()
    before, trainer = weights(model), make_trainer("OnlineDPO", model, tmp_path)
    add_aux_losses(trainer, {"l2": am.Term("model.layers.1", am.losses.L2())})
    with pytest.raises(am.AccessError, match="no compute_loss called the model"):
        trainer.train()
    assert_close(weights(model), before)


def squares_by_hand(model, rows):
    states = [row.through(model).hidden_states[2][0] for row in rows]
    return torch.cat(states).square().mean()


def _no_main_loss(model, ids, mask):
    return 0 * model(ids, attention_mask=mask).logits.sum()


class TwoLengths(Trainer):
    """It calls the model on the batch, and on its first three tokens."""

    def compute_loss(self, model, inputs, **_):
        ids, mask = inputs["input_ids"], inputs["attention_mask"]
        self.calls = getattr(self, "calls", 0) + 1
        loss = _no_main_loss(model, ids, mask) + _no_main_loss(model, ids[:, :3], mask[:, :3])
        self.log({"calls": self.calls})
        return loss


class RandomCrop(Trainer):
    def compute_loss(self, model, inputs, **_):
        end = random.randint(2, 5) + int(torch.randint(3, ()))
        self.calls = getattr(self, "calls", 0) + 1
        return _no_main_loss(model, inputs["input_ids"][:, :end], inputs["attention_mask"][:, :end])


class Curriculum(Trainer):
    """Each micro-batch is longer than the last, by a count that `training_step` keeps."""

    calls = 0

    def training_step(self, *args):
        loss = super().training_step(*args)
        self.calls += 1
        return loss

    def _prepare_inputs(self, inputs):
        return {key: each[:, : 2 + self.calls] for key, each in inputs.items()}

    def compute_loss(self, model, inputs, **_):
        return _no_main_loss(model, inputs["input_ids"], inputs["attention_mask"])


@pytest.mark.parametrize("cls", [TwoLengths, RandomCrop, Curriculum])
def test_a_trainer_that_the_library_has_never_seen(cls, tmp_path):
    model = llama()
    by_steps, rows = copy.deepcopy(model), watch_passes(model)
    options = {**ONE_PLAIN_STEP, "max_steps": 2, "learning_rate": 0.1}
    trainer = cls(model, TrainingArguments(tmp_path, **options), collate, dataset())
    add_aux_losses(trainer, {"l2": am.Term("model.layers.1", am.losses.L2())})
    trainer.train()

    rows = rows[2:] if cls is TwoLengths else rows  # Its very first pass is made again.
    optimizer, ends = torch.optim.SGD(by_steps.parameters(), 0.1), len(rows) // 2
    for of_step in (rows[:ends], rows[ends:]):
        optimizer.zero_grad()
        squares_by_hand(by_steps, of_step).backward()
        optimizer.step()
    assert_close(weights(model), weights(by_steps), rtol=2e-4, atol=2e-5)
    assert trainer.calls == 8
    logged = [each["calls"] for each in trainer.state.log_history if "calls" in each]
    assert logged == ([*range(1, 9)] if cls is TwoLengths else [])


class Meter:
    total = 0.0


class WithState(Trainer):
    """Its loss depends on state of many kinds, which each call changes."""

    crop, shared = None, 0

    def __init__(self, *args):
        super().__init__(*args)
        self.scale, self.generator = torch.ones(()), torch.Generator().manual_seed(0)
        self.numbers, self.counts, self.meter = itertools.count(1), collections.Counter(), Meter()
        self.array, self.draws = np.zeros(1), np.random.default_rng(0)

    def compute_loss(self, model, inputs, **_):
        ids, mask = (inputs[key][:, : self.crop] for key in ("input_ids", "attention_mask"))
        loss = model(ids, attention_mask=mask).logits.square().mean()
        if self.crop is None:  # No rehearsal without gradients could do this.
            loss.register_hook(lambda gradient: 2 * gradient)
        self.scale.mul_(0.9)
        self.array += 1
        WithState.shared += 1
        self.counts["calls"] += 1
        self.meter.total += 1
        noise = torch.rand((), generator=self.generator) + self.draws.random()
        sums = next(self.numbers) + self.counts["calls"] + self.meter.total + self.array[0]
        sums += WithState.shared
        return 0.01 * loss * (self.scale + noise + sums)


@pytest.mark.parametrize("crop", [None, 4], ids=["direct", "rehearsed"])
def test_the_state_of_a_trainer_moves_as_it_would_without_terms(crop, tmp_path):
    runs = []
    for has_terms in (False, True):
        arguments = TrainingArguments(
            tmp_path, **{**ONE_PLAIN_STEP, "max_steps": 3, "learning_rate": 0.01}
        )
        trainer = WithState(llama(), arguments, collate, dataset())
        trainer.crop, WithState.shared = crop, 0
        if has_terms:
            add_aux_losses(trainer, {"l2": am.Term("model.layers.1", am.losses.L2(), 0.0)})
        trainer.train()
        runs.append(weights(trainer.model))
    assert_close(*runs)


class MeanTeacher(Trainer):
    """After each micro-batch it reads a gradient, and moves a copy of the model in place."""

    crops_in_step = False

    def training_step(self, model, inputs, *args):
        if self.crops_in_step:
            inputs = {key: each[:, :3] for key, each in inputs.items()}
        loss = super().training_step(model, inputs, *args)
        if not self.crops_in_step:
            type(self).norm = model.lm_head.weight.grad.norm()
        for own, students in zip(self.average.parameters(), model.parameters(), strict=True):
            own.data.lerp_(students.data, 0.5)
        return loss

    def compute_loss(self, model, inputs, **_):
        if self.state.global_step:
            self.average.lm_head.weight.data.mul_(0.9)
        ids, mask = inputs["input_ids"][:, :2], inputs["attention_mask"][:, :2]
        return F.mse_loss(model(ids, mask).logits, self.average(ids, mask).logits.detach())


@pytest.mark.parametrize("crops_in_step", [False, True])
def test_weights_that_a_step_changes_in_place_change_once(crops_in_step, tmp_path):
    runs = []
    for has_terms in (False, True):
        arguments = TrainingArguments(tmp_path, **{**ONE_PLAIN_STEP, "max_steps": 3})
        trainer = MeanTeacher(llama(), arguments, collate, dataset())
        trainer.average, trainer.crops_in_step = llama(seed=3).eval(), crops_in_step
        if has_terms:
            add_aux_losses(trainer, {"l2": am.Term("model.layers.1", am.losses.L2(), 0.0)})
        trainer.train()
        runs.append([weights(trainer.model), weights(trainer.average)])
    assert_close(*runs)


def test_a_shorter_pass_that_begins_in_a_later_step_is_refused(tmp_path):
    class Later(TwoLengths):
        def compute_loss(self, model, inputs, **options):
            cls = TwoLengths if self.state.global_step else Trainer
            return cls.compute_loss(self, model, inputs, **options)

    options = {**ONE_PLAIN_STEP, "max_steps": 2, "gradient_accumulation_steps": 1}
    trainer = Later(llama(), TrainingArguments(tmp_path, **options), collate, dataset())
    add_aux_losses(trainer, {"l2": am.Term("model.layers.1", am.losses.L2())})
    with pytest.raises(am.AccessError, match="rehearse=True"):
        trainer.train()
    assert trainer.state.global_step == 1


class SometimesTwice(Trainer):
    def compute_loss(self, model, inputs, **_):
        ids, mask = inputs["input_ids"], inputs["attention_mask"]
        return sum(
            _no_main_loss(model, ids, mask) for _ in range(1 + self.accelerator.sync_gradients)
        )


def test_a_change_after_the_first_micro_batch_needs_an_argument(tmp_path):
    def train(model, **options):
        trainer = SometimesTwice(
            model, TrainingArguments(tmp_path, **ONE_PLAIN_STEP), collate, dataset()
        )
        add_aux_losses(trainer, {"l2": am.Term("model.layers.1", am.losses.L2())}, **options)
        trainer.train()

    with pytest.raises(am.AccessError, match="rehearse=True"):
        train(llama())
    model, start = llama(), llama()
    rows = watch_passes(model)
    train(model, rehearse=True)
    assert len(rows) == 10
    squares_by_hand(start, rows).backward()
    torch.optim.SGD(start.parameters(), 1.0).step()
    assert_close(weights(model), weights(start), rtol=2e-4, atol=2e-5)


@pytest.mark.parametrize("name", ["ORPO", "CPO"])
def test_a_decoder_gets_the_completions_as_its_mask(name, tmp_path):
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 2, "num_heads": 2}
    model = T5ForConditionalGeneration(
        T5Config(vocab_size=32, **sizes, dropout_rate=0.0, decoder_start_token_id=0)
    )
    trainer, kept, labels = make_trainer(name, model, tmp_path), [], []
    model.decoder.block[0].register_forward_hook(
        lambda *call: kept.extend([call[2][0]] * torch.is_grad_enabled())
    )
    score = trainer.get_batch_logps

    def noting(logits, own, **options):
        labels.extend([own.clone()] * torch.is_grad_enabled())
        return score(logits, own, **options)

    trainer.get_batch_logps = noting
    add_aux_losses(trainer, {"l2": am.Term("decoder.block.0", am.losses.L2())})
    trainer.train()
    assert any((each == -100).any() for each in labels)
    expected = (
        torch.cat([h[own != -100] for h, own in zip(kept, labels, strict=True)]).square().mean()
    )
    assert trainer.state.log_history[0]["aux/l2"] == pytest.approx(expected.item(), rel=1e-5)


def test_distillation_of_a_model_whose_third_argument_is_its_mask(tmp_path):
    """The trainer swaps `forward`, and passes its number of tokens in that place."""
    config = GPT2Config(
        vocab_size=32, n_embd=16, n_layer=2, n_head=2, eos_token_id=2, bos_token_id=2
    )
    model, kept = GPT2LMHeadModel(config), []

    def keep(_, args, kwargs, output):
        if torch.is_grad_enabled():
            kept.append(output[0][kwargs["attention_mask"].bool()])

    model.transformer.register_forward_hook(keep, with_kwargs=True)
    trainer = make_trainer("Distillation", model, tmp_path)
    add_aux_losses(trainer, {"l1": am.Term("transformer.ln_f", am.losses.L1())})
    trainer.train()
    assert trainer.state.log_history[0]["aux/l1"] == pytest.approx(
        torch.cat(kept).abs().mean().item(), rel=1e-5
    )


def test_the_monitor_leaves_generation_out(tmp_path):
    model, watch, kept = student(), MonitorCallback("model.norm"), []
    model.model.norm.register_forward_hook(
        lambda *call: kept.extend([call[2].flatten()] * torch.is_grad_enabled())
    )
    trainer = make_trainer("GRPO", model, tmp_path)
    trainer.add_callback(watch)
    trainer.train()
    assert watch.monitor.series("model.norm", "mean").item() == pytest.approx(
        torch.cat(kept).mean().item(), rel=1e-4
    )


@pytest.mark.parametrize("when", ["in training_step", "before the call", "after the call"])
def test_give(when, tmp_path):
    def give(now, inputs):
        if now == when:
            labels = inputs["labels"]
            aux.give(labels=torch.where(labels == -100, labels, 31 - labels))

    class Giving(Trainer):
        def training_step(self, model, inputs, *args):
            give("in training_step", inputs)
            return super().training_step(model, inputs, *args)

        def compute_loss(self, model, inputs, **_):
            give("before the call", inputs)
            loss = _no_main_loss(model, inputs["input_ids"], inputs["attention_mask"])
            give("after the call", inputs)
            return loss

    model, probe = llama(), tiny_llm.head()
    reference = Reference(model, probe)
    trainer = Giving(model, TrainingArguments(tmp_path, **ONE_PLAIN_STEP), collate, dataset())
    aux = add_aux_losses(trainer, {"probe": tiny_llm.terms(probe)["probe"]})
    trainer.train()

    batch = padded(sequences())
    batch["labels"] = torch.where(batch["labels"] == -100, -100, 31 - batch["labels"])
    (0.2 * tiny_llm.losses_by_hand(reference.model, reference.probe, batch)[1]["probe"]).backward()
    reference.assert_stepped(model, probe)
