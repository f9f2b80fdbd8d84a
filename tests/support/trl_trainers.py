"""Each trainer of TRL on a tiny Llama, and what terms have to add to its step, by hand."""

import copy
import importlib

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import trl
from datasets import Dataset
from tokenizers import decoders
from torch.testing import assert_close

import accessmix as am
from accessmix.integrations.transformers import add_aux_losses
from support import tiny_llm
from support.tiny_llm import ONE_PLAIN_STEP, llama, sequences

PROMPTS = [
    [3 + index, *range(20, 20 + length)] for index, length in enumerate((1, 4, 0, 2, 6, 3, 1, 5))
]
"""Each starts with a token of its own, so a row shows where its completion begins."""


def text(tokens):
    return " ".join(f"w{token}" for token in tokens)


def reward(completions, **_):
    return [float(len(str(each)) % 7) for each in completions]


def classes(name):
    """A trainer's class and its config's. TRL moves them in and out of `experimental`."""
    folder = {"OnlineDPO": "online_dpo", "IWOPD": "iw_opd"}.get(name, name.lower())
    for module in ("trl", f"trl.experimental.{folder}"):
        try:
            found = importlib.import_module(module)
            return getattr(found, f"{name}Trainer"), getattr(found, f"{name}Config")
        except (AttributeError, ModuleNotFoundError):
            continue
    pytest.skip(f"TRL {trl.__version__} has no {name}Trainer")


def student(lora=False):
    """A model that ends its completions after a few tokens, so that they differ in length."""
    model = llama(lora, eos_token_id=2)
    with torch.no_grad():
        model.get_output_embeddings().weight.mul_(0.3)[2] *= 8
    return model


def _data(name):
    prompts = [text(each) for each in PROMPTS]
    answers = [" " + text(each) for each in sequences()]
    if name in ("DPO", "ORPO", "CPO", "Reward"):
        return {
            "prompt": prompts,
            "chosen": answers,
            "rejected": [a[:3] + " w9 w4" * (i % 3) for i, a in enumerate(answers)],
        }
    if name == "KTO":
        return {"prompt": prompts, "completion": answers, "label": [True, False] * 4}
    if name in ("GKD", "GOLD", "IWOPD"):
        roles = ("user", "assistant")
        pairs = zip(prompts, answers, strict=True)
        return {
            "messages": [
                [{"role": r, "content": c} for r, c in zip(roles, p, strict=True)] for p in pairs
            ]
        }
    return {"prompt": prompts, **({"privileged_context": answers} if name == "SDFT" else {})}


def make_trainer(name, model, folder, **options):
    trainer_class, config_class = classes(name)
    fields, tokenizer = config_class.__dataclass_fields__, tiny_llm.tokenizer()
    if name == "GOLD":  # It reads the bytes behind each token, which takes such a decoder.
        tokenizer.backend_tokenizer.decoder = decoders.ByteLevel()
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }} {% endfor %}"
    wanted = {"max_completion_length": 12, "max_new_tokens": 12, "num_generations": 2}
    wanted |= {"remove_unused_columns": False} if name in ("ORPO", "CPO", "KTO") else {}
    wanted |= {"max_prompt_length": 32, "max_length": 64}
    wanted |= {"beta": 0.0} if name in ("GRPO", "RLOO", "GMPO") else {}
    wanted |= {"teacher_model_kind": "live", "distillation_topk": 8}
    options = {**ONE_PLAIN_STEP, **{k: v for k, v in wanted.items() if k in fields}, **options}
    data = Dataset.from_dict(_data(name))
    further = (
        {"reward_funcs": reward} if name in ("GRPO", "RLOO", "GMPO", "SDPO", "OnlineDPO") else {}
    )
    if name in ("Distillation", "GKD", "GOLD", "IWOPD"):
        further["teacher_model"] = llama(seed=3, eos_token_id=2)
    if name == "IWOPD":  # It compares the teacher's tokenizer with the student's.
        further["teacher_model"].config._name_or_path = tokenizer.save_pretrained(folder)[
            0
        ].rpartition("/")[0]
    if name in ("DPO", "KTO", "OnlineDPO") and not hasattr(model, "peft_config"):
        further["ref_model"] = llama(seed=3)
    return trainer_class(
        model=model,
        args=config_class(str(folder), **options),
        train_dataset=data,
        eval_dataset=data,
        processing_class=tokenizer,
        **further,
    )


def terms(probe):
    next_token = am.losses.DeepSupervision()
    return {
        "all": am.Term("model.layers.1", am.losses.L2(), 0.1),
        "answer": am.Term("model.layers.0", am.losses.L1(), 0.3, mask="labels"),
        "probe": am.Term("model.layers.1", next_token, 0.2, head=probe, inputs=["labels"]),
    }


class Row(list):
    """A row's real tokens. A trainer may mask one that it has sampled, which leaves a gap."""

    def __init__(self, ids=(), mask=None):
        super().__init__(() if mask is None else ids[mask].tolist())
        self.positions = None if mask is None else mask.nonzero().T

    def through(self, model):
        ids = torch.tensor([self])
        return model(
            ids,
            attention_mask=torch.ones_like(ids),
            position_ids=self.positions,
            output_hidden_states=True,
        )


def watch_passes(model, has_gradients=torch.is_grad_enabled):
    """A list that gets the real tokens of each row in the model's passes with gradients."""
    rows = []

    def note(_, args, kwargs):
        ids = args[0] if args else kwargs["input_ids"]
        if has_gradients():
            masks = kwargs["attention_mask"].bool()
            rows.extend(Row(*pair) for pair in zip(ids, masks, strict=True))

    base = model.get_base_model() if hasattr(model, "peft_config") else model
    base.model.register_forward_pre_hook(note, with_kwargs=True)
    return rows


def of_all_ranks(rows):
    if not dist.is_initialized():
        return rows
    gathered = [None] * dist.get_world_size()
    dist.all_gather_object(gathered, rows)
    return [row for each in gathered for row in each]


def by_hand(model, probe, rows):
    """The terms' values, from one pass for each row, so that there is no padding."""
    squares, answers, surprises = [], [], []
    for row in filter(None, rows):
        ids, start = torch.tensor([row]), len(PROMPTS[row[0] - 3])
        _, first, second, _ = row.through(model).hidden_states
        squares.append(second[0].square().mean(-1))
        answers.append(first[0, start - 1 : -1].abs().mean(-1))
        logits = probe(second[0, start - 1 : -1])
        surprises.append(F.cross_entropy(logits, ids[0, start:], reduction="none"))
    values = {"all": squares, "answer": answers, "probe": surprises}
    return {name: torch.cat(each).mean() for name, each in values.items()}


def weights(*modules):
    state = {key: each for module in modules for key, each in module.state_dict().items()}
    return {
        k: t.full_tensor() if hasattr(t, "full_tensor") else t.clone() for k, t in state.items()
    }


def assert_adds_its_terms(name, folder, lora=False, weights=weights, **options):
    """A step with terms is the trainer's own step, plus the gradient of their means."""
    plain = student(lora)
    make_trainer(name, plain, folder, **options).train()
    own_step = weights(plain)

    model, probe = student(lora), tiny_llm.head()
    start, start_probe = copy.deepcopy(model), copy.deepcopy(probe)
    rows, trainer = watch_passes(model), make_trainer(name, model, folder, **options)
    add_aux_losses(trainer, terms(probe))
    trainer.train()

    rows = of_all_ranks(rows)
    assert len({len(row) for row in rows}) > 3
    parts = by_hand(start, start_probe, rows)
    (0.1 * parts["all"] + 0.3 * parts["answer"] + 0.2 * parts["probe"]).backward()
    without, made = own_step | weights(start_probe), weights(model, probe)
    before = dict((*start.named_parameters(), *start_probe.named_parameters()))
    expected = {key: p.grad for key, p in before.items() if p.grad is not None}
    assert_close(
        {key: without[key] - made[key] for key in expected}, expected, rtol=2e-4, atol=2e-5
    )
    logs = trainer.state.log_history[0]
    assert_close(
        {n: logs[f"aux/{n}"] for n in parts},
        {n: v.item() for n, v in parts.items()},
        rtol=1e-5,
        atol=0,
    )
    return trainer
