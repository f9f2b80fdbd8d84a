"""Trainers and Accelerate on ZeRO, on two ranks."""

import contextlib
import copy
import json
import re
from itertools import product
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from accelerate import Accelerator, DeepSpeedPlugin
from accelerate.state import AcceleratorState, DistributedType, PartialState
from datasets import Dataset
from safetensors.torch import load_file
from support import tiny_llm
from support import zero_runs as runs
from support.helpers import ROOT
from support.ranks import on_ranks
from support.sft_distillation import check_one_step
from support.tiny_llm import ONE_PLAIN_STEP, Reference, collate, dataset, llama
from support.trl_trainers import assert_adds_its_terms
from torch import nn
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, LlamaForCausalLM, Trainer, TrainingArguments
from transformers.integrations.deepspeed import unset_hf_deepspeed_config
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

import accessmix as am
from accessmix.integrations.transformers import add_aux_losses

STAGES = (2, 3)
both_stages = pytest.mark.parametrize("stage", STAGES)


def allow_deepspeed_on_the_cpu():
    """Accelerate knows no backend for DeepSpeed without a GPU. All its other code runs on gloo."""
    PartialState._prepare_backend = lambda *_: ("gloo", DistributedType.MULTI_CPU)
    runs.start()


pytestmark = [runs.needs_deepspeed, on_ranks(2, setup=allow_deepspeed_on_the_cpu)]


@contextlib.contextmanager
def claiming_bf16():
    """Transformers would ask a GPU whether it has bfloat16."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("transformers.training_args.is_torch_bf16_gpu_available", lambda: True)
        yield


def arguments(stage, folder="run", cls=TrainingArguments, zero=None, **options):
    """At stage 3, `from_pretrained` partitions each model that is loaded after this."""
    config = runs.config(stage, "auto", bf16={"enabled": "auto"})
    config["train_micro_batch_size_per_gpu"] = "auto"
    config["zero_optimization"]["stage3_gather_16bit_weights_on_model_save"] = True
    settings = {**ONE_PLAIN_STEP, "gradient_accumulation_steps": 2, "use_cpu": False}
    settings["train_sampling_strategy"] = "sequential"
    with claiming_bf16():
        return cls(folder, deepspeed=config | (zero or {}), **settings | options)


def saved(name, **options):
    """A plain model, and a folder to load it from."""
    unset_hf_deepspeed_config()
    model = llama(**options)
    model.save_pretrained(name)
    dist.barrier()
    return model


def state_of(*modules):
    state = {}
    for module in modules:
        names = [name for name, _ in module.named_parameters() if "_aux_losses" not in name]
        state |= dict(zip(names, runs.values(module), strict=True))
    return state


def assert_stepped(reference, model, probe, is_bf16=False):
    before, now = dict(reference.model.named_parameters()), state_of(model, probe)
    before |= dict(reference.probe.named_parameters())
    expected = {name: p.grad for name, p in before.items() if p.grad is not None}
    assert any("layers.0" in name for name in expected)
    moved = {name: before[name].detach() - now[name].float() for name in expected}
    if is_bf16:  # With its 8 bits, single entries may be far off, but no tensor as a whole.
        errors = {
            name: (moved[name] - grad).norm() / grad.norm() for name, grad in expected.items()
        }
        assert max(errors.values()) < 0.1, errors
    else:
        assert_close(moved, expected, rtol=2e-4, atol=2e-5)


class Dividing(Trainer):
    """As subclasses do that were written before `Trainer` told DeepSpeed not to divide."""

    def training_step(self, model, inputs, num_items_in_batch=None):
        model.train()
        loss = self.compute_loss(model, inputs, num_items_in_batch=num_items_in_batch)
        self.accelerator.backward(loss * self.args.gradient_accumulation_steps)
        return loss.detach()


@pytest.mark.parametrize(
    ("stage", "variant"),
    [
        *product(STAGES, ["loaded", "tied", "recompute", "bf16", "dividing", "sft", "sft,lora"]),
        (3, "built"),
    ],
)
def test_one_step(stage, variant):
    plain, probe = saved("model", tie_word_embeddings=variant == "tied"), tiny_llm.head()
    plain = llama(lora=True) if variant == "sft,lora" else plain
    reference, is_sft = Reference(plain, probe), variant.startswith("sft")
    options = {"bf16": variant == "bf16", "activation_checkpointing": variant == "recompute"}
    settings = arguments(stage, cls=SFTConfig if is_sft else TrainingArguments, **options)
    model = plain if variant in ("built", "sft,lora") else LlamaForCausalLM.from_pretrained("model")
    assert hasattr(model.lm_head.weight, "ds_id") == (stage == 3 and model is not plain)
    if is_sft:
        data = {"train_dataset": dataset(), "processing_class": tiny_llm.tokenizer()}
        trainer = SFTTrainer(model, settings, **data)
    else:
        trainer = (Dividing if variant == "dividing" else Trainer)(
            model, settings, collate, dataset()
        )
    terms = tiny_llm.terms(probe)
    for term in terms.values():
        term.recompute = variant == "recompute"
    add_aux_losses(trainer, terms)
    trainer.train()
    assert trainer.model_wrapped.zero_optimization_stage() == stage
    if variant == "bf16":
        for parameter in (*reference.model.parameters(), *reference.probe.parameters()):
            parameter.data = parameter.data.bfloat16()
    main, parts = reference.backward()
    assert_stepped(reference, model, probe, variant == "bf16")
    logs, rtol = trainer.state.log_history[0], 0.03 if variant == "bf16" else 1e-5
    assert_close({name: logs[f"aux/{name}"] for name in parts}, parts, rtol=rtol, atol=0)
    if variant != "dividing":
        assert logs["main_loss"] == pytest.approx(main, rel=rtol)


@both_stages
def test_distilling(stage):
    """The teacher comes from `from_pretrained` too, and a lazy head has to be sized."""
    student, teacher = saved("student"), saved("teacher", seed=1)
    settings = arguments(stage)
    model, loaded = map(LlamaForCausalLM.from_pretrained, ("student", "teacher"))
    trainer, head = Trainer(model, settings, collate, dataset()), nn.LazyLinear(tiny_llm.WIDTH)
    inputs = [{"teacher": "model.layers.1"}, "attention_mask"]
    torch.manual_seed(0)
    term = am.Term("model.layers.0", am.losses.Hint(), 0.1, head=head, inputs=inputs)
    aux = add_aux_losses(trainer, {"hint": term}, loaded)
    reference = Reference(student, head)
    trainer.train()
    batch = tiny_llm.padded(tiny_llm.sequences())
    own, taught = (m(**batch, output_hidden_states=True) for m in (reference.model, teacher))
    error = reference.probe(own.hidden_states[1]) - taught.hidden_states[2].detach()
    (own.loss + 0.1 * error[batch["attention_mask"].bool()].square().mean()).backward()
    assert_stepped(reference, model, head)

    trainer.save_model("distilled")
    dist.barrier()
    assert_close(load_file("distilled/model.safetensors"), state_of(model), rtol=0, atol=0)
    heads = load_file("distilled/aux_losses.safetensors")
    assert_close(heads["terms.hint.head.weight"], state_of(head)["weight"], rtol=0, atol=0)
    aux.remove()
    with pytest.raises(am.AccessError, match="wrapped its model already"):
        add_aux_losses(trainer, {"hint": term}, loaded)


@both_stages
def test_learning_from_the_model_under_its_adapters(stage):
    """The teacher's pass goes through the student's modules, between its forward and backward."""
    unset_hf_deepspeed_config()
    model, batch = llama(lora=True), tiny_llm.padded(tiny_llm.sequences())
    reference = runs.Reference(model)
    settings = arguments(stage, max_steps=runs.STEPS, learning_rate=runs.RATE)
    trainer = Trainer(model, settings, collate, dataset())
    inputs = [{"teacher": "model.layers.1"}, "attention_mask"]
    term = am.Term("model.layers.1", am.losses.Hint(), 0.1, inputs=inputs)
    add_aux_losses(trainer, {"hint": term}, am.Teacher(adapters=False))
    trainer.train()
    (plain,) = reference.modules
    for _ in range(runs.STEPS):
        with torch.no_grad(), plain.disable_adapter():
            taught = plain(**batch, output_hidden_states=True).hidden_states[2]
        own = plain(**batch, output_hidden_states=True)
        error = (own.hidden_states[2] - taught)[batch["attention_mask"].bool()]
        reference.step(own.loss + 0.1 * error.square().mean())
    reference.assert_same(model, tolerance=1e-3)


@both_stages
@pytest.mark.parametrize("precision", ["float32", "bf16"])
def test_resuming(stage, precision):
    folder = "resumed"

    def run(seed, resume=None, **options):
        saved("model")
        options = {"max_steps": 4, "optim": "adamw_torch", "learning_rate": 0.02, **options}
        options |= {"save_strategy": "steps", "save_steps": 3, "eval_strategy": "steps"}
        settings = arguments(stage, folder, bf16=precision == "bf16", eval_steps=3, **options)
        model = LlamaForCausalLM.from_pretrained("model")
        trainer = Trainer(model, settings, collate, dataset(), dataset())
        torch.manual_seed(seed + dist.get_rank())
        inputs, head = [{"teacher": "model.layers.2"}, "attention_mask"], nn.LazyLinear(16)
        term = am.Term(
            "model.layers.0", am.losses.Hint(), head=head, inputs=inputs, gradient_share=0.5
        )
        aux = add_aux_losses(trainer, {"hint": term}, {"ema": 0.5})
        trainer.train(resume_from_checkpoint=resume)
        assert resume or any("eval_aux/hint" in logs for logs in trainer.state.log_history)
        return copy.deepcopy((state_of(model), aux.state_dict())), trainer

    expected, _ = run(0)
    dist.barrier()
    assert_close(run(5, f"{folder}/checkpoint-3")[0], expected, rtol=0, atol=0)
    on_ranks = [None, None]
    dist.all_gather_object(on_ranks, expected)
    assert_close(*on_ranks, rtol=0, atol=0)
    if precision == "float32":
        # The third step has the highest evaluation loss, so its checkpoint is loaded at the end.
        best = {"metric_for_best_model": "loss", "greater_is_better": True}
        (_, state), trainer = run(0, load_best_model_at_end=True, **best)
        assert Path(trainer.state.best_model_checkpoint).name == "checkpoint-3"
        assert_close(state, load_file(f"{folder}/checkpoint-3/aux_losses.safetensors"))


@both_stages
def test_preferences(stage):
    """DPO's reference model has an engine of its own, whose pass adds nothing to the term."""
    rows = ["".join(f"w{token} " for token in row) for row in tiny_llm.sequences()]
    data = Dataset.from_dict({"prompt": ["w5 w6 "] * 4, "chosen": rows[:4], "rejected": rows[4:]})
    plain, frozen, probe = saved("policy"), saved("frozen", seed=5), tiny_llm.head()
    reference = Reference(plain, probe)
    settings = arguments(stage, cls=DPOConfig, per_device_train_batch_size=1, beta=0.1)
    model, loaded = map(LlamaForCausalLM.from_pretrained, ("policy", "frozen"))
    trainer = DPOTrainer(
        model, loaded, settings, train_dataset=data, processing_class=tiny_llm.tokenizer()
    )
    term = am.Term("model.layers.1", am.losses.L2(), 0.1, head=probe, inputs=["completion_mask"])
    add_aux_losses(trainer, {"l2": term})
    trainer.train()
    assert trainer.model_wrapped.zero_optimization_stage() == stage

    batch = tiny_llm.padded([[5, 6, *row, 2] for row in tiny_llm.sequences()])
    ids, mask = batch["input_ids"], batch["attention_mask"]
    completion = mask.bool() & (torch.arange(ids.shape[1]) >= 2)
    output = reference.model(ids, mask, output_hidden_states=True)
    ratios = output.logits.log_softmax(-1) - frozen(ids, mask).logits.log_softmax(-1).detach()
    ratios = (ratios[:, :-1].gather(-1, ids[:, 1:, None])[..., 0] * completion[:, 1:]).sum(1)
    l2 = reference.probe(output.hidden_states[2])[completion].square().mean()
    (-F.logsigmoid(0.1 * (ratios[:4] - ratios[4:])).mean() + 0.1 * l2).backward()
    assert_stepped(reference, model, probe)


@both_stages
def test_accelerates_own_loop(stage):
    """Each step runs in a new engine, which has loaded the state of the last one."""
    unset_hf_deepspeed_config()
    reference, folder = runs.Reference(runs.Net(), runs.linear()), "state"
    for step in range(3):
        AcceleratorState._reset_state(reset_partial_state=True)
        plugin = DeepSpeedPlugin(hf_ds_config=runs.config(stage), zero3_init_flag=False)
        accelerator = Accelerator(deepspeed_plugin=plugin, gradient_accumulation_steps=2)
        net, head = runs.Net(step), runs.linear()
        options = {"head": head, "inputs": ["y"], "schedule": am.Schedule(warmup=2)}
        terms = {"probe": am.Term("blocks.1", F.cross_entropy, **options)}
        aux = am.attach(net, terms, main_count="examples")
        engine, optimizer = accelerator.prepare(net, torch.optim.SGD(net.parameters(), runs.RATE))
        assert engine.zero_optimization_stage() == stage
        accelerator.register_for_checkpointing(aux)
        if step:
            accelerator.load_state(folder)
        parts = runs.micro_batches(step, dist.get_rank())
        aux.begin_step(parts)
        for part in parts:
            with accelerator.accumulate(engine):
                with aux.collect(**part) as losses:
                    main = F.cross_entropy(engine(part["x"]), part["y"])
                accelerator.backward(losses.combine(main))
                optimizer.step()
        aux.after_optimizer_step()
        accelerator.save_state(folder)
        dist.barrier()
        x, y = runs.whole_batch(step)
        out, sites = runs.by_hand(reference.modules[0], x)
        probe = F.cross_entropy(reference.modules[1](sites["blocks.1"]), y)
        reference.step(F.cross_entropy(out, y) + step / 2 * probe)
    reference.assert_same(net, head)


@both_stages
@pytest.mark.parametrize("is_dumped", [False, True])
def test_soft_targets_under_sft(stage, is_dumped):
    unset_hf_deepspeed_config()
    teacher = check_one_step(lambda: arguments(stage, cls=SFTConfig), is_dumped, runs.values)
    if not is_dumped:
        assert all((each.numel() == 0) == (stage == 3) for each in teacher.parameters())


def test_the_manual():
    """Its blocks need two ranks, so they are marked `py`, which the ordinary test leaves out."""
    import deepspeed

    page = (ROOT / "docs/reference/scale.md").read_text("utf-8")
    with_trainer, *own_loop = re.findall(r"^```py\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
    saved("student"), saved("teacher", seed=1)
    config = runs.config(3, "auto", bf16={"enabled": "auto"}, train_micro_batch_size_per_gpu="auto")
    config["gradient_clipping"] = "auto"
    if dist.get_rank() == 0:
        Path("zero3.json").write_text(json.dumps(config))
    dist.barrier()
    data = [{"input_ids": ids, "labels": ids} for ids in torch.arange(3, 19).view(4, 4)]
    names = {**globals(), "AutoModelForCausalLM": AutoModelForCausalLM, "data": data}
    names |= {"student_name": "student", "teacher_name": "teacher"}
    with claiming_bf16():
        exec(with_trainer, names)
    assert names["aux"].step == 3
    unset_hf_deepspeed_config()

    term = am.Term("blocks.1", F.cross_entropy, head=runs.linear(), inputs=["y"])
    steps = [runs.micro_batches(step, dist.get_rank()) for step in range(2)]
    names |= {"model": runs.Net(), "terms": {"probe": term}, "steps": steps, "F": F}
    names |= {"deepspeed": deepspeed, "config": runs.config(3), "x": torch.ones(1, runs.WIDTH)}
    exec("\n".join(own_loop), names)
    assert names["aux"].step == names["engine"].global_steps == 2


def test_tensor_parallel():
    unset_hf_deepspeed_config()
    settings = arguments(2, zero={"tensor_parallel": {"autotp_size": 2}})
    with pytest.raises(am.AccessError, match="DeepSpeed's tensor parallelism"):
        add_aux_losses(Trainer(llama(), settings, collate, dataset()), {})


@both_stages
@pytest.mark.parametrize("name", ["GRPO", "Distillation", "ORPO"])
def test_a_trainer_whose_steps_are_rehearsed(name, stage):
    config = runs.config(stage, "auto", bf16={"enabled": "auto"})
    config["train_micro_batch_size_per_gpu"] = "auto"
    options = {"deepspeed": config, "gradient_accumulation_steps": 2, "use_cpu": False}
    assert_adds_its_terms(name, "run", weights=state_of, **options)
