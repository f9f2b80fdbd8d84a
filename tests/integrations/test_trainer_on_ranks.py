"""Trainers on two ranks, under DDP and under FSDP2."""

import pytest
import torch
import torch.distributed as dist
from support import tiny_llm
from support.helpers import fresh_state
from support.ranks import on_ranks
from support.tiny_llm import (
    ONE_PLAIN_STEP,
    Reference,
    allow_fsdp_on_the_cpu,
    collate,
    dataset,
    fsdp,
    llama,
)
from support.versions import skip_before
from torch.testing import assert_close
from transformers import Trainer, TrainingArguments
from trl import SFTConfig, SFTTrainer

import accessmix as am
from accessmix.integrations.transformers import add_aux_losses

TWO_RANKS = {**ONE_PLAIN_STEP, "gradient_accumulation_steps": 2, "ddp_backend": "gloo"}
TWO_RANKS["train_sampling_strategy"] = "sequential"
COMPILE = {"torch_compile": True, "torch_compile_backend": "aot_eager"}


def collate_to_one_length(examples):
    longest = {"input_ids": [0] * max(tiny_llm.LENGTHS)}
    return {key: rows[:-1] for key, rows in collate([*examples, longest]).items()}


def make_trainer(model, sft=False, collate=collate, **options):
    options = {**TWO_RANKS, **options}
    if not sft:
        arguments = TrainingArguments("run", **options)
        return Trainer(model, arguments, collate, dataset(), dataset())
    data = {"train_dataset": dataset(), "eval_dataset": dataset()}
    arguments = SFTConfig("run", **options)
    return SFTTrainer(model, arguments, processing_class=tiny_llm.tokenizer(), **data)


def one_step(wrapper, sft=False, lora=False, tied=False, recompute=False, **options):
    model, probe = llama(lora, tie_word_embeddings=tied), tiny_llm.head()
    reference = Reference(model, probe)
    trainer = make_trainer(model, sft, **options)
    terms = tiny_llm.terms(probe)
    for term in terms.values():
        term.recompute = recompute
    add_aux_losses(trainer, terms)
    trainer.train()
    assert any(wrapper in type(module).__name__ for module in trainer.model_wrapped.modules())
    _, parts = reference.backward()
    reference.assert_stepped(model, probe)
    logs = trainer.state.log_history[0]
    assert_close({name: logs[f"aux/{name}"] for name in parts}, parts, rtol=1e-5, atol=0)


@on_ranks(2)
def test_evaluation_leaves_out_the_examples_that_fill_the_last_batch():
    model, probe = llama(), tiny_llm.head()
    _, parts = Reference(model, probe).backward(tiny_llm.padded(tiny_llm.sequences()[:6]))
    trainer = make_trainer(model)
    trainer.args.per_device_eval_batch_size = 2
    add_aux_losses(trainer, tiny_llm.terms(probe))
    metrics = trainer.evaluate(dataset().select(range(6)))
    assert_close({name: metrics[f"eval_aux/{name}"] for name in parts}, parts, rtol=1e-5, atol=0)


def whole(state):
    return {k: v.full_tensor() if hasattr(v, "full_tensor") else v for k, v in state.items()}


def resuming(lora=False, **options):
    if "fsdp" in options:
        skip_before("transformers", "5", "a run under FSDP2 resumes inexactly, with no terms too.")

    def run(seed, resume=None):
        settings = {"max_steps": 3, "optim": "adamw_torch", "learning_rate": 0.02}
        settings |= {"save_strategy": "steps", "save_steps": 2, "eval_strategy": "steps"}
        trainer = make_trainer(llama(lora), **settings, **options)
        torch.manual_seed(seed + dist.get_rank())
        inputs = [{"teacher": "model.layers.2"}, "attention_mask"]
        head = torch.nn.LazyLinear(tiny_llm.WIDTH)
        term = am.Term(
            "model.layers.0", am.losses.Hint(), head=head, inputs=inputs, gradient_share=0.5
        )
        aux = add_aux_losses(
            trainer, {"hint": term}, am.Teacher(adapters=False) if lora else {"ema": 0.5}
        )
        trainer.train(resume_from_checkpoint=resume)
        return whole({**trainer.model.state_dict(), **aux.state_dict()})

    with fresh_state():  # The second run begins as the first did.
        expected = run(0)
    dist.barrier()
    assert_close(run(5, "run/checkpoint-2"), expected)
    on_ranks = [None, None]
    dist.all_gather_object(on_ranks, expected)
    assert_close(*on_ranks, rtol=0, atol=0)


@on_ranks(2)
@pytest.mark.parametrize("unused", [True, False])
def test_ddp(unused):
    one_step("DistributedDataParallel", ddp_find_unused_parameters=unused)


@on_ranks(2)
@pytest.mark.parametrize("unused", [True, False])
def test_ddp_with_sft_lora_and_checkpoints(unused):
    options = {"ddp_find_unused_parameters": unused, "activation_checkpointing": True}
    one_step("DistributedDataParallel", sft=True, lora=True, **options)


@on_ranks(2)
def test_ddp_with_recomputed_terms():
    one_step("DistributedDataParallel", ddp_find_unused_parameters=True, recompute=True)


@on_ranks(2)
def test_ddp_compiled():
    one_step("OptimizedModule", ddp_find_unused_parameters=True, **COMPILE)


@on_ranks(2)
@pytest.mark.parametrize("lora", [False, True])
def test_resuming_under_ddp(lora):
    resuming(lora)


FSDP_STEPS = {
    "plain": fsdp(),
    "efficient loading": {"tied": True, **fsdp(cpu_ram_efficient_loading=True)},
    "recomputed": {"tied": True, "recompute": True, **fsdp(activation_checkpointing=True)},
    "sft": {"sft": True, "tied": True, **fsdp()},
    "sft, lora": {"sft": True, "lora": True, **fsdp()},
}


@on_ranks(2, setup=allow_fsdp_on_the_cpu)
@pytest.mark.parametrize("variant", FSDP_STEPS)
def test_fsdp2(variant):
    one_step("FSDP", **FSDP_STEPS[variant])


@on_ranks(2, setup=allow_fsdp_on_the_cpu)
@pytest.mark.parametrize("lora", [False, True])
def test_resuming_under_fsdp2(lora):
    resuming(lora, **fsdp())


@on_ranks(2, setup=allow_fsdp_on_the_cpu)
def test_resuming_under_fsdp2_compiled():
    """All batches have one shape, as symbolic sizes are slow to trace. DDP's test has those."""
    resuming(collate=collate_to_one_length, per_device_eval_batch_size=2, **fsdp(), **COMPILE)
