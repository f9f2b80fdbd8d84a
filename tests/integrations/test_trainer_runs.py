"""What a user of a trainer expects around the step: logs, checkpoints, and clear refusals."""

import copy
import pickle

import pytest
import torch
from datasets import Dataset
from omegaconf import OmegaConf
from peft import PeftModel
from safetensors.torch import load_file
from support import tiny_llm
from support.tiny_llm import ONE_PLAIN_STEP, Reference, collate, dataset, llama, padded, sequences
from torch import nn
from torch.testing import assert_close
from transformers import (
    AutoModelForCausalLM,
    DataCollatorForSeq2Seq,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

import accessmix as am
from accessmix.integrations.transformers import add_aux_losses

TERMS = """
probes:
  sites: model.layers.{0,1}
  head: {_target_: torch.nn.LazyLinear, out_features: 32}
  per_site: true
  loss: {_target_: accessmix.losses.DeepSupervision, shift: 1}
  inputs: [labels]
  schedule: {warmup: 3}
follow:
  sites: model.layers.1
  loss: {_target_: accessmix.losses.Cosine}
  inputs: [{teacher: model.layers.-1}, attention_mask]
  gradient_share: 0.2
"""


def make_trainer(model, folder, cls=Trainer, **options):
    arguments = TrainingArguments(folder, **{**ONE_PLAIN_STEP, **options})
    return cls(model, arguments, collate, dataset(), dataset())


def long_run(folder, lora, seed=0, **options):
    settings = {"max_steps": 5, "optim": "adamw_torch", "learning_rate": 0.02, "save_steps": 1}
    settings |= {"gradient_accumulation_steps": 2, "save_strategy": "steps"}
    # The plain trainer, too, shuffles differently when it resumes in the middle of an epoch.
    settings["train_sampling_strategy"] = "sequential"
    trainer = make_trainer(llama(lora, attention_dropout=0.1), folder, **{**settings, **options})
    torch.manual_seed(seed)
    return trainer, add_aux_losses(trainer, OmegaConf.create(TERMS), {"ema": 0.5})


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
def test_resuming_is_exact(lora, tmp_path):
    whole, whole_aux = long_run(tmp_path, lora)
    whole.train()
    resumed, aux = long_run(tmp_path / "again", lora, seed=9)
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-3"))
    assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)
    assert_close(aux.state_dict(), whole_aux.state_dict(), rtol=0, atol=0)
    assert resumed.state.log_history[4] == whole.state.log_history[4]
    assert 0 < resumed.state.log_history[4]["aux/follow/grad_ratio"] < 1
    first, last = (load_file(tmp_path / f"checkpoint-{n}/aux_losses.safetensors") for n in (1, 5))
    key = "terms.probes.heads.@model,layers,0.weight"
    assert not torch.equal(first[key], last[key])
    assert last["step"] == 5


def test_the_best_checkpoint_restores_the_heads(tmp_path):
    best = {"eval_strategy": "steps", "load_best_model_at_end": True, "greater_is_better": True}
    with pytest.raises(am.AccessError, match="Set greater_is_better=False"):
        long_run(tmp_path, False, metric_for_best_model="eval_aux/probes", **best)
    trainer, aux = long_run(tmp_path, False, metric_for_best_model="eval_loss", **best)
    trainer.train()
    assert not trainer.state.best_model_checkpoint.endswith("-5")
    saved = load_file(f"{trainer.state.best_model_checkpoint}/aux_losses.safetensors")
    assert_close(aux.state_dict(), saved)
    at_best = next(
        x for x in trainer.state.log_history if x.get("eval_loss") == trainer.state.best_metric
    )
    assert trainer.evaluate()["eval_aux/probes"] == pytest.approx(at_best["eval_aux/probes"])


def test_a_checkpoint_without_the_heads_is_refused(tmp_path):
    make_trainer(llama(), tmp_path, save_strategy="steps").train()
    trainer, _ = long_run(tmp_path, False)
    with pytest.raises(am.AccessError, match=r"aux_losses\.safetensors' is missing"):
        trainer.train(resume_from_checkpoint=True)


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
def test_the_model_stays_itself(lora, tmp_path):
    model, ids = llama(lora), torch.tensor([[5, 6, 7]])
    keys, cls = list(model.state_dict()), type(model)
    trainer = make_trainer(model, tmp_path, learning_rate=0.01)
    aux = add_aux_losses(trainer, tiny_llm.terms(tiny_llm.head()))
    trainer.train()
    trainer.save_model()
    assert ([k for k in model.state_dict() if "_aux_losses" not in k], type(model)) == (keys, cls)
    model.load_state_dict(model.state_dict(), strict=True)
    if lora:
        loaded = PeftModel.from_pretrained(llama(), tmp_path)
        assert all("lora" in key for key in load_file(tmp_path / "adapter_model.safetensors"))
    else:
        loaded = AutoModelForCausalLM.from_pretrained(tmp_path)
        assert sorted(load_file(tmp_path / "model.safetensors")) == sorted(keys)
    expected = loaded.generate(ids, max_new_tokens=4)
    assert torch.equal(model.generate(ids, max_new_tokens=4), expected)
    if lora:
        merged = model.merge_and_unload()
        assert_close(merged(ids).logits, loaded(ids).logits, rtol=1e-4, atol=1e-4)
        assert len(list(merged.parameters())) == len(list(llama().parameters()))
    other = am.attach(llama(), tiny_llm.terms(nn.Linear(16, 32)))
    other.load(tmp_path / "aux_losses.safetensors")
    assert_close(other.state_dict(), aux.state_dict())


def test_evaluation_reports_the_terms_beside_the_main_loss(tmp_path):
    model, probe = llama(), tiny_llm.head()
    _, parts = Reference(model, probe).backward()
    trainer = make_trainer(model, tmp_path, per_device_eval_batch_size=3)
    plain = trainer.evaluate()["eval_loss"]
    aux = add_aux_losses(trainer, tiny_llm.terms(probe))
    metrics = trainer.evaluate()
    assert metrics["eval_loss"] == plain
    assert_close({name: metrics[f"eval_aux/{name}"] for name in parts}, parts, rtol=1e-5, atol=0)
    assert "eval_aux/exit" in trainer.state.log_history[-1]
    assert "eval_b_aux/l2" in trainer.evaluate({"a": dataset(), "b": dataset()})

    aux.terms.l2.training_only = True
    trainer.data_collator = lambda rows: {"input_ids": collate(rows)["input_ids"], "labels": None}
    predicted = trainer.predict(Dataset.from_dict({"input_ids": [[3, 4], [5, 6]]}))
    assert predicted.predictions.shape == (2, 2, 32)
    assert not any("aux" in key for key in predicted.metrics)


def test_logs_are_means_over_the_interval_and_schedules_count_optimiser_steps(tmp_path):
    def run(logging_steps):
        options = {"max_steps": 4, "gradient_accumulation_steps": 2, "learning_rate": 0.01}
        trainer = make_trainer(llama(), tmp_path, logging_steps=logging_steps, **options)
        term = am.Term(
            "model.layers.1", am.losses.L2(), inputs=["attention_mask"], schedule={"warmup": 4}
        )
        add_aux_losses(trainer, {"l2": term})
        trainer.train()
        return trainer.state.log_history[:-1]

    each = run(1)
    factors = [(logs["loss"] - logs["main_loss"]) / logs["aux/l2"] for logs in each]
    assert factors == pytest.approx([0, 0.25, 0.5, 0.75], abs=1e-5)
    means = [(a["aux/l2"] + b["aux/l2"]) / 2 for a, b in (each[:2], each[2:])]
    assert [logs["aux/l2"] for logs in run(2)] == pytest.approx(means)


def test_an_optimiser_that_exists_gets_the_heads(tmp_path):
    model, probe = llama(), tiny_llm.head()
    reference = Reference(model, probe)
    idle = {"params": [nn.Parameter(torch.ones(1))], "lr": 0.0}
    optimizers = (torch.optim.SGD([idle, {"params": model.parameters()}], lr=1.0), None)
    arguments = TrainingArguments(tmp_path, **ONE_PLAIN_STEP)
    trainer = Trainer(model, arguments, collate, dataset(), optimizers=optimizers)
    add_aux_losses(trainer, tiny_llm.terms(probe))
    trainer.train()
    reference.backward()
    reference.assert_stepped(model, probe)


def test_remove_gives_the_plain_trainer_back(tmp_path):
    model, plain = llama(), llama()
    trainer = make_trainer(model, tmp_path, train_sampling_strategy="sequential")
    before = (set(vars(trainer)), list(trainer.callback_handler.callbacks))
    add_aux_losses(trainer, tiny_llm.terms(tiny_llm.head())).remove()
    assert (set(vars(trainer)), trainer.callback_handler.callbacks) == before
    trainer.train()
    make_trainer(plain, tmp_path, train_sampling_strategy="sequential").train()
    assert_close(list(model.parameters()), list(plain.parameters()), rtol=0, atol=0)


def test_the_collator_can_go_to_a_worker(tmp_path):
    trainer = make_trainer(llama(), tmp_path)
    trainer.train_dataset = dataset(score=list(range(8)))
    add_aux_losses(trainer, {"t": am.Term("model.norm", torch.add, inputs=["score"])})
    collator = pickle.loads(pickle.dumps(trainer.data_collator))
    assert collator([trainer.train_dataset[i] for i in (1, 5)])["score"].tolist() == [1, 5]


def collated(folder, collator, rows, **columns):
    trainer = make_trainer(llama(), folder)
    trainer.train_dataset, trainer.data_collator = dataset(**columns), collator
    add_aux_losses(
        trainer, {"t": am.Term("model.norm", torch.add, inputs=list(columns.keys() - {"labels"}))}
    )
    return trainer.data_collator([trainer.train_dataset[row] for row in rows])


def test_how_columns_are_laid_out(tmp_path):
    rows, collator = sequences(), DataCollatorForSeq2Seq(tiny_llm.tokenizer(), pad_to_multiple_of=6)
    columns = {"vector": [[1, 2, 3]] * 8, "own_mask": [[1] * len(row) for row in rows]}
    batch = collated(tmp_path, collator, [0], labels=rows[::-1], tags=rows[::-1], **columns)
    assert batch["vector"].tolist() == [[1, 2, 3]]  # The example has three tokens, too.
    assert torch.equal(batch["own_mask"], batch["attention_mask"])
    assert torch.equal(batch["tags"], batch["labels"])


def test_a_column_is_not_added_behind_a_collator_that_sorts(tmp_path):
    def sorting(examples):
        return collate(sorted(examples, key=lambda example: -len(example["input_ids"])))

    with pytest.raises(am.AccessError, match="drops the column 'score'"):
        collated(tmp_path, sorting, [0, 1], score=list(range(8)))


def test_sizing_a_head_takes_nothing_from_a_stream(tmp_path):
    class Once(torch.utils.data.IterableDataset):
        def __init__(self):
            self.rows = iter([{"input_ids": row} for row in sequences()])

        def __iter__(self):
            return self.rows

    trainer = make_trainer(llama(), tmp_path)
    trainer.train_dataset = Once()
    aux = add_aux_losses(trainer, {"t": am.Term("model.norm", torch.sum, head=nn.LazyLinear(1))})
    assert (aux.terms.t.head.in_features, len(list(trainer.train_dataset))) == (16, 8)


class OwnBackward(Trainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        loss = self.compute_loss(model, inputs)
        loss.backward()
        return loss.detach()


class NoComputeLoss(Trainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        loss = model(**inputs).loss
        self.accelerator.backward(loss)
        return loss.detach()


class TwoSteps(Trainer):
    def training_step(self, *args):
        return super().training_step(*args) + super().training_step(*args)


class OtherModel(Trainer):
    def compute_loss(self, model, inputs, **options):
        return super().compute_loss(copy.deepcopy(model), inputs, **options)


class OwnOptimizer(Trainer):
    def create_optimizer(self, model=None):
        self.optimizer = torch.optim.SGD(self.model.model.parameters(), lr=1.0)


@pytest.mark.parametrize(
    ("cls", "message"),
    [
        (OwnBackward, "ended without accelerator.backward"),
        (NoComputeLoss, "would end without the terms"),
        (TwoSteps, "several losses"),
        (OtherModel, "would end without the terms"),
        (OwnOptimizer, "in no optimiser"),
    ],
)
def test_a_trainer_that_cannot_be_served_takes_no_step(cls, message, tmp_path):
    trainer = make_trainer(llama(), tmp_path, cls)
    aux = add_aux_losses(trainer, tiny_llm.terms(tiny_llm.head()))
    with pytest.raises(am.AccessError, match=message):
        trainer.train()
    aux.remove()
    assert_close(trainer.model.state_dict(), llama().state_dict(), rtol=0, atol=0)


def test_what_is_refused_at_once(tmp_path):
    arguments = TrainingArguments(tmp_path, **ONE_PLAIN_STEP)
    with pytest.raises(am.AccessError, match="model_init"):
        add_aux_losses(Trainer(args=arguments, model_init=lambda: llama()), {})
    with pytest.raises(am.AccessError, match=r"not a LlamaForCausalLM.*am\.attach"):
        add_aux_losses(llama(), {})
    trainer = make_trainer(llama(), tmp_path)
    lazy = am.Term("model.norm", torch.add, head=nn.LazyLinear(1), inputs=["lables"])
    with pytest.raises(am.AccessError, match="Nearest: 'labels'"):
        add_aux_losses(trainer, {"t": lazy})
    add_aux_losses(trainer, {})  # The failure has left nothing behind.
    with pytest.raises(am.AccessError, match="attached to this model already"):
        add_aux_losses(trainer, {})


def test_labels_that_a_subclass_changes_reach_the_terms(tmp_path):
    class Mixes(Trainer):
        def compute_loss(self, model, inputs, **options):
            return super().compute_loss(model, {k: v.flip(0) for k, v in inputs.items()}, **options)

    trainer = make_trainer(llama(), tmp_path, Mixes)
    reference = Reference(trainer.model, probe := tiny_llm.head())
    add_aux_losses(trainer, tiny_llm.terms(probe))
    trainer.train()
    reference.backward()
    reference.assert_stepped(trainer.model, probe)


def test_a_callback_may_end_an_epoch_in_mid_step(tmp_path):
    class Stops(TrainerCallback):
        def on_substep_end(self, args, state, control, **_):
            control.should_epoch_stop = state.epoch == 0 and not hasattr(self, "has_stopped")
            self.has_stopped = True

    trainer = make_trainer(llama(), tmp_path, max_steps=2, learning_rate=0.0)
    trainer.add_callback(Stops())
    aux = add_aux_losses(trainer, tiny_llm.terms(tiny_llm.head()))
    trainer.train()
    assert aux.step == trainer.state.global_step == 1


def test_a_function_of_ones_own_on_padded_batches_needs_a_count(tmp_path):
    trainer = make_trainer(
        llama(), tmp_path, learning_rate=0.0, train_sampling_strategy="sequential"
    )
    aux = add_aux_losses(trainer, {"peak": am.Term("model.norm", torch.max)})
    with pytest.raises(am.AccessError, match=r"'peak'.*Set the term's count"):
        trainer.train()
    aux.remove()
    add_aux_losses(trainer, {"peak": am.Term("model.norm", torch.max, count="examples")})
    trainer.train()
    pairs = [padded(sequences()[start : start + 2]) for start in range(0, 8, 2)]
    peaks = [llama().model(b["input_ids"], b["attention_mask"])[0].max().item() for b in pairs]
    assert trainer.state.log_history[0]["aux/peak"] == pytest.approx(sum(peaks) / 4)
