"""One optimiser step of each trainer equals one step by hand on all of its examples."""

import copy

import pytest
import torch
import torch.nn.functional as F
from datasets import Dataset
from support import tiny_llm
from support.tiny_llm import ONE_PLAIN_STEP, Reference, collate, dataset, llama, padded, sequences
from support.versions import OLD_TRANSFORMERS, skip_before
from torch import nn
from torch.testing import assert_close
from transformers import (
    DataCollatorForSeq2Seq,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
    T5Config,
    T5ForConditionalGeneration,
    Trainer,
    TrainingArguments,
)
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

import accessmix as am
from accessmix.integrations.transformers import add_aux_losses

pytestmark = pytest.mark.filterwarnings("error:.*(micro-batches|The terms)")


def plain_trainer(model, folder, cls=Trainer, **options):
    arguments = TrainingArguments(folder, **{**ONE_PLAIN_STEP, **options})
    return cls(model, arguments, train_dataset=dataset(), data_collator=collate)


def sft_trainer(model, folder, data=None, **options):
    arguments = SFTConfig(folder, **{**ONE_PLAIN_STEP, **options})
    data = dataset() if data is None else data
    return SFTTrainer(model, arguments, train_dataset=data, processing_class=tiny_llm.tokenizer())


def trained(make_trainer, folder, lora=False, **options):
    model, probe = llama(lora), tiny_llm.head()
    reference = Reference(model, probe)
    trainer = make_trainer(model, folder, **options)
    add_aux_losses(trainer, tiny_llm.terms(probe))
    trainer.train()
    return trainer, probe, reference


@pytest.mark.parametrize("make_trainer", [plain_trainer, sft_trainer])
@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 5},
        {"activation_checkpointing": True},
        {
            "activation_checkpointing": True,
            "activation_checkpointing_kwargs": {"use_reentrant": True},
        },
    ],
    ids=["plain", "short last step", "checkpointing", "reentrant"],
)
def test_a_step_is_that_of_the_big_batch(make_trainer, lora, options, tmp_path):
    if lora and make_trainer is plain_trainer and "activation_checkpointing_kwargs" in options:
        skip_before("transformers", "5", "LoRA gets no gradient through a reentrant checkpoint.")
    trainer, probe, reference = trained(make_trainer, tmp_path, lora, **options)
    main, parts = reference.backward()
    reference.assert_stepped(trainer.model, probe)
    logs = trainer.state.log_history[0]
    assert_close({name: logs[f"aux/{name}"] for name in parts}, parts, rtol=1e-5, atol=0)
    totals = [main, main + tiny_llm.weighted(parts)]
    assert_close([logs["main_loss"], logs["loss"]], totals, rtol=1e-5, atol=0)


@pytest.mark.parametrize(
    "options",
    [
        {"padding_free": True, "max_length": None},
        {"packing": True, "max_length": 14, "per_device_train_batch_size": 1},
        {"packing": True, "max_length": 14, "per_device_train_batch_size": 3},
        {"padding_free": True, "max_length": None, "pad_to_multiple_of": 16},
    ],
    ids=["padding-free", "packed", "packed rows with padding", "one padded row"],
)
def test_sequences_in_one_row(options, tmp_path):
    options = {**options, "gradient_accumulation_steps": 8}
    trainer, probe, reference = trained(sft_trainer, tmp_path, **options)
    reference.backward()
    reference.assert_stepped(trainer.model, probe)


@pytest.mark.parametrize("make_trainer", [plain_trainer, sft_trainer])
def test_torch_compile(make_trainer, tmp_path):
    torch.compiler.reset()
    options = {"torch_compile": True, "torch_compile_backend": "aot_eager"}
    sizes = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}
    trainer, probe, reference = trained(make_trainer, tmp_path, **options, **sizes)
    assert type(trainer.model_wrapped).__name__ == "OptimizedModule"
    reference.backward()
    reference.assert_stepped(trainer.model, probe)


@pytest.mark.parametrize("make_trainer", [plain_trainer, sft_trainer])
def test_bf16(make_trainer, tmp_path):
    model, probe, seen = llama(), tiny_llm.head(), []
    reference = Reference(model, probe)
    probe.register_forward_hook(lambda _, __, out: seen.append(out.dtype))
    trainer = make_trainer(model, tmp_path, bf16=True)
    add_aux_losses(trainer, tiny_llm.terms(probe))
    trainer.train()
    with torch.autocast("cpu", torch.bfloat16):
        main, parts = tiny_llm.losses_by_hand(reference.model, reference.probe, padded(sequences()))
    (main + tiny_llm.weighted(parts)).backward()
    made, expected = (
        torch.cat([*map(torch.flatten, s.values())]) for s in reference.steps(model, probe)
    )
    assert (made - expected).norm() < 0.03 * expected.norm()
    assert set(seen) == {torch.bfloat16}


def test_a_model_that_is_loaded_in_bf16_takes_a_new_head(tmp_path):
    probe = tiny_llm.head()
    trainer = plain_trainer(llama().bfloat16(), tmp_path)
    add_aux_losses(trainer, tiny_llm.terms(probe))
    trainer.train()
    _, parts = Reference(llama(), tiny_llm.head()).backward()
    assert trainer.state.log_history[0]["aux/probe"] == pytest.approx(parts["probe"], rel=0.02)
    assert probe.weight.dtype == torch.float32


@pytest.mark.parametrize("divides", [True, False], ids=["trainer divides", "loss divides"])
def test_a_subclass_with_its_own_compute_loss(divides, tmp_path):
    """Its main loss is a mean over examples, and it runs a pass without gradients too."""
    if divides:
        skip_before("transformers", "5", "a trainer can't say how its loss is scaled.")

    def main_loss(model, batch):
        return model(batch["input_ids"], batch["attention_mask"]).logits[:, 0].square().mean()

    class Own(Trainer):
        loss_is_scaled_for_ga = not divides

        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            inputs.pop("labels")
            model.generate(inputs["input_ids"][:1, :2], max_new_tokens=2)
            return main_loss(model, inputs) / (1 if divides else 4)

    trainer, probe, reference = trained(plain_trainer, tmp_path, cls=Own)
    batch = padded(sequences())
    _, parts = tiny_llm.losses_by_hand(reference.model, reference.probe, batch)
    (main_loss(reference.model, batch) + tiny_llm.weighted(parts)).backward()
    reference.assert_stepped(trainer.model, probe)


def test_a_subclass_that_calls_the_backbone_alone(tmp_path):
    class Backbone(Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            hidden = model.model(inputs["input_ids"], inputs["attention_mask"]).last_hidden_state
            count = (inputs["labels"][:, 1:] != -100).sum() / num_items_in_batch
            return tiny_llm.next_token_loss(model.lm_head(hidden), inputs["labels"]) * count

    trainer, probe, reference = trained(plain_trainer, tmp_path, cls=Backbone)
    reference.backward()
    reference.assert_stepped(trainer.model, probe)


def test_main_weight_and_takes_from_main(tmp_path):
    model, probe = llama(), tiny_llm.head()
    reference = Reference(model, probe)
    trainer = plain_trainer(model, tmp_path)
    aux = add_aux_losses(trainer, tiny_llm.terms(probe), main_weight=0.8)
    aux.terms.exit.takes_from_main = True
    trainer.train()
    main, parts = tiny_llm.losses_by_hand(reference.model, reference.probe, padded(sequences()))
    (0.5 * main + tiny_llm.weighted(parts)).backward()
    reference.assert_stepped(model, probe)


@pytest.mark.parametrize("lora", [False, True], ids=["reference model", "adapters off"])
def test_dpo(lora, tmp_path):
    """The reference pass adds nothing, in training and in evaluation."""
    skip_before("trl", "0.29", "DPO's batches have no completion_mask.")
    rows = ["".join(f"w{token} " for token in row) for row in sequences()]
    data = {"prompt": ["w5 w6 "] * 4, "chosen": rows[:4], "rejected": rows[4:]}
    model, probe = llama(lora), tiny_llm.head()
    reference, frozen = Reference(model, probe), llama(seed=0 if lora else 5)
    options = {**ONE_PLAIN_STEP, "per_device_train_batch_size": 1, "beta": 0.1}
    options |= {} if lora else {"sync_ref_model": True, "ref_model_sync_steps": 1}
    trainer = DPOTrainer(
        model,
        None if lora else copy.deepcopy(frozen),
        DPOConfig(tmp_path, **options),
        train_dataset=Dataset.from_dict(data),
        eval_dataset=Dataset.from_dict(data),
        processing_class=tiny_llm.tokenizer(),
    )
    if lora:  # TRL copies the adapter as it is now, and takes that as the reference.
        frozen = copy.deepcopy(reference.model)
    term = am.Term("model.layers.1", am.losses.L2(), 0.1, head=probe, inputs=["completion_mask"])
    add_aux_losses(trainer, {"l2": term})
    before = trainer.evaluate()
    trainer.train()

    batch = padded([[5, 6, *row, 2] for row in sequences()])
    completion = batch["attention_mask"].bool() & (torch.arange(batch["input_ids"].shape[1]) >= 2)

    def log_probabilities(logits):
        each = logits[:, :-1].log_softmax(-1).gather(-1, batch["input_ids"][:, 1:, None])[..., 0]
        return (each * completion[:, 1:]).sum(1)

    arguments = (batch["input_ids"], batch["attention_mask"])
    output = reference.model(*arguments, output_hidden_states=True)
    ratios = log_probabilities(output.logits) - log_probabilities(
        frozen(*arguments).logits.detach()
    )
    l2 = reference.probe(output.hidden_states[2])[completion].square().mean()
    (-F.logsigmoid(0.1 * (ratios[:4] - ratios[4:])).mean() + 0.1 * l2).backward()
    reference.assert_stepped(model, probe)
    assert before["eval_aux/l2"] == pytest.approx(l2.item(), rel=1e-5)


def test_seq2seq(tmp_path):
    """Generation in evaluation adds nothing."""
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 2, "num_heads": 2}
    config = T5Config(vocab_size=32, **sizes, dropout_rate=0.0, decoder_start_token_id=0)
    model, probe = T5ForConditionalGeneration(config), nn.Linear(16, 32)
    reference = Reference(model, probe)
    rows = sequences()
    data = Dataset.from_dict({"input_ids": rows, "labels": rows[::-1]})
    options = {"predict_with_generate": True, "per_device_eval_batch_size": 3}
    options["train_sampling_strategy"] = "sequential"
    collator = DataCollatorForSeq2Seq(tiny_llm.tokenizer(), model)
    arguments = Seq2SeqTrainingArguments(tmp_path, **ONE_PLAIN_STEP, **options)
    trainer = Seq2SeqTrainer(
        model, arguments, collator, data, data, compute_metrics=lambda _: {"made": 1}
    )
    deep = am.Term("decoder.block.0", am.losses.DeepSupervision(), head=probe, inputs=["labels"])
    l1 = am.Term("encoder.block.0", am.losses.L1(), inputs=["attention_mask"])
    add_aux_losses(trainer, {"deep": deep, "l1": l1})
    before = trainer.evaluate(max_new_tokens=3)
    trainer.train()

    batch = {**padded(rows), "labels": padded(rows[::-1])["labels"]}
    output = reference.model(**batch, output_hidden_states=True)
    logits = reference.probe(output.decoder_hidden_states[1])
    deep = F.cross_entropy(logits.flatten(0, 1), batch["labels"].flatten())
    l1 = output.encoder_hidden_states[1][batch["attention_mask"].bool()].abs().mean()
    # T5 takes a mean in each micro-batch, which an old trainer averages and a new one adds up.
    pairs = [{key: value[i : i + 2] for key, value in batch.items()} for i in range(0, 8, 2)]
    main = sum(reference.model(**pair).loss for pair in pairs) / (4 if OLD_TRANSFORMERS else 1)
    (main + deep + l1).backward()
    expected = {name: p.grad for name, p in reference.model.named_parameters()}
    made = {n: p.detach() - model.get_parameter(n) for n, p in reference.model.named_parameters()}
    assert_close(made, expected, rtol=2e-4, atol=2e-5)
    evaluated = [before["eval_aux/deep"], before["eval_aux/l1"]]
    assert_close(evaluated, [deep.item(), l1.item()], rtol=1e-5, atol=0)


@pytest.mark.parametrize("kind", ["separate", "adapters off", "ema"])
def test_a_teacher_under_sft(kind, tmp_path):
    model, probe = llama(lora=True), tiny_llm.head()
    reference = Reference(model, probe)
    by_hand = {"separate": llama(seed=3), "adapters off": llama(), "ema": llama(lora=True)}[kind]
    teacher = {
        "separate": copy.deepcopy(by_hand),
        "adapters off": am.Teacher(adapters=False),
        "ema": am.Teacher(ema=0.5),
    }[kind]
    trainer = sft_trainer(model, tmp_path)
    inputs = [{"teacher": "lm_head"}, "attention_mask"]
    term = am.Term("model.layers.1", am.losses.SoftTargets(), head=probe, inputs=inputs)
    aux = add_aux_losses(trainer, {"soft": term}, teacher)
    trainer.train()

    batch = padded(sequences())
    output, real = reference.model(**batch, output_hidden_states=True), batch["input_ids"] != 0
    student = reference.probe(output.hidden_states[2])[real].log_softmax(-1)
    target = by_hand(**batch).logits[real].detach().softmax(-1)
    (output.loss + F.kl_div(student, target, reduction="batchmean")).backward()
    reference.assert_stepped(model, probe)
    if kind == "separate":
        assert_close(aux.teacher.state_dict(), by_hand.state_dict())
        assert all(parameter.grad is None for parameter in aux.teacher.parameters())
    if kind == "ema":
        halfway = {k: (v + model.state_dict()[k]) / 2 for k, v in by_hand.state_dict().items()}
        assert_close(aux.teacher.state_dict(), halfway)


def test_a_term_inside_attention_under_sft_with_lora_and_checkpointing(tmp_path):
    model, teacher, probe = llama(lora=True), llama(seed=3), tiny_llm.head()
    reference, site = Reference(model, probe), "model.layers.1.self_attn@attention:input.value"
    loss = am.losses.AttentionRelations()
    term = am.Term(site, loss, inputs=[{"teacher": site}, "attention_mask"])
    trainer = sft_trainer(model, tmp_path, activation_checkpointing=True)
    add_aux_losses(trainer, {"relations": term}, copy.deepcopy(teacher))
    trainer.train()

    batch, values = padded(sequences()), []
    for each in (reference.model.get_base_model(), teacher):
        projection = each.model.layers[1].self_attn.v_proj
        projection.register_forward_hook(lambda _, __, out: values.append(out))
    main = reference.model(**batch).loss
    teacher(**batch)
    by_head = [value.unflatten(-1, (2, -1)).transpose(1, 2) for value in values]
    (main + loss(by_head[0], by_head[1].detach(), batch["attention_mask"])).backward()
    reference.assert_stepped(model, probe)


@pytest.mark.parametrize("make_trainer", [plain_trainer, sft_trainer])
@pytest.mark.parametrize("padding_free", [False, True])
def test_columns_that_only_terms_read(make_trainer, padding_free, tmp_path):
    """One has a number for each example, and one has a label for each token."""
    rows = sequences()
    scores, tags = [float(len(row)) for row in rows], [[t % 5 for t in row] for row in rows]
    model, probe, seen = llama(), tiny_llm.head(), set()
    reference = Reference(model, probe)
    model.register_forward_pre_hook(lambda _, __, kwargs: seen.update(kwargs), with_kwargs=True)
    if make_trainer is plain_trainer:
        trainer = plain_trainer(model, tmp_path, remove_unused_columns=not padding_free)
        trainer.train_dataset = dataset(score=scores, tags=tags)
    else:
        options = {"padding_free": padding_free, "max_length": None}
        trainer = sft_trainer(model, tmp_path, dataset(score=scores, tags=tags), **options)
    tagging = am.Term("model.layers.1", am.losses.DeepSupervision(), head=probe, inputs=["tags"])
    scoring = am.Term(
        "model.layers.1",
        lambda hidden, score: score.mean() + 0 * hidden.sum(),
        inputs=["score"],
        count=lambda batch: len(batch["score"]),
    )
    add_aux_losses(trainer, {"tagging": tagging, "scoring": scoring})
    trainer.train()

    batch = padded(rows)
    output = reference.model(**batch, output_hidden_states=True)
    logits = reference.probe(output.hidden_states[2])[batch["input_ids"] != 0]
    flat_tags = torch.tensor([tag for row in tags for tag in row])
    (output.loss + F.cross_entropy(logits, flat_tags)).backward()
    reference.assert_stepped(model, probe)
    assert trainer.state.log_history[0]["aux/scoring"] == pytest.approx(sum(scores) / 8)
    assert seen.isdisjoint({"score", "tags"})
