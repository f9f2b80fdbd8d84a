"""A tiny Llama with three terms, and one optimiser step on them written by hand."""

import copy

import torch
import torch.nn.functional as F
from accelerate.state import AcceleratorState, DistributedType, PartialState
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.testing import assert_close
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

import accessmix as am
from support import versions  # noqa: F401

VOCABULARY, WIDTH = 32, 16
LENGTHS = (3, 12, 4, 9, 11, 2, 5, 7)
ONE_PLAIN_STEP = {
    "max_steps": 1,
    "optim": "sgd",
    "learning_rate": 1.0,
    "lr_scheduler_type": "constant",
    "max_grad_norm": 0.0,
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 4,
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
    "use_cpu": True,
    "bf16": False,
    "activation_checkpointing": False,
    "dataloader_pin_memory": False,
}


def fsdp(**config):
    return {"fsdp": True, "fsdp_config": {"version": 2, **config}}


def allow_fsdp_on_the_cpu():
    """Accelerate turns FSDP on only for GPUs. From there on, its own code runs on gloo too."""
    initialise = AcceleratorState.__init__

    def with_fsdp(state, *args, fsdp_plugin=None, **kwargs):
        initialise(state, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin is not None:
            state.fsdp_plugin = fsdp_plugin
            state.distributed_type = PartialState().distributed_type = DistributedType.FSDP

    AcceleratorState.__init__ = with_fsdp


def llama(lora=False, seed=0, **config):
    torch.manual_seed(seed)
    sizes = {"vocab_size": VOCABULARY, "hidden_size": WIDTH, "intermediate_size": 24}
    config = LlamaConfig(
        **sizes,
        num_hidden_layers=3,
        num_attention_heads=2,
        initializer_range=0.3,
        use_cache=False,
        pad_token_id=0,
        **config,
    )
    model = LlamaForCausalLM(config)
    if not lora:
        return model
    options = {"target_modules": ["q_proj", "down_proj"], "init_lora_weights": False}
    return get_peft_model(model, LoraConfig(r=2, task_type="CAUSAL_LM", **options))


def tokenizer():
    names = ["<pad>", "<unk>", "<eos>", *(f"w{index}" for index in range(3, VOCABULARY))]
    words = Tokenizer(models.WordLevel({name: i for i, name in enumerate(names)}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(
        tokenizer_object=words,
        pad_token="<pad>",
        eos_token="<eos>",
        model_input_names=["input_ids", "attention_mask"],
    )


def sequences(lengths=LENGTHS):
    generator = torch.Generator().manual_seed(1)
    return [torch.randint(3, VOCABULARY, (n,), generator=generator).tolist() for n in lengths]


def dataset(**columns):
    return Dataset.from_dict({"input_ids": sequences(), **columns})


def padded(rows):
    ids = pad_sequence([torch.as_tensor(row) for row in rows], batch_first=True)
    labels = ids.masked_fill(ids == 0, -100)
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": labels}


def collate(examples):
    return padded([example["input_ids"] for example in examples])


def head():
    torch.manual_seed(2)
    return nn.Linear(WIDTH, VOCABULARY)


def terms(probe):
    next_token = am.losses.DeepSupervision(shift=1)
    mask = {"given": "attention_mask", "optional": True}
    own_head = ["model.norm", "lm_head"]
    return {
        "exit": am.Term("model.layers.0", next_token, 0.3, head=own_head, inputs=["labels"]),
        "probe": am.Term("model.layers.1", next_token, 0.2, head=probe, inputs=["labels"]),
        "l2": am.Term("model.layers.1", am.losses.L2(), 0.01, inputs=[mask]),
    }


def next_token_loss(logits, labels):
    return F.cross_entropy(logits[:, :-1].flatten(0, 1).float(), labels[:, 1:].flatten())


def losses_by_hand(model, probe, batch):
    """The main loss and the terms' values on one big batch."""
    output = model(batch["input_ids"], batch["attention_mask"], output_hidden_states=True)
    base = model.get_base_model() if hasattr(model, "peft_config") else model
    first, second = output.hidden_states[1:3]
    return next_token_loss(output.logits, batch["labels"]), {
        "exit": next_token_loss(base.lm_head(base.model.norm(first)), batch["labels"]),
        "probe": next_token_loss(probe(second), batch["labels"]),
        "l2": second[batch["attention_mask"].bool()].square().mean(),
    }


def weighted(parts):
    return 0.3 * parts["exit"] + 0.2 * parts["probe"] + 0.01 * parts["l2"]


class Reference:
    """Copies of a model and a head, from before a trainer has touched them."""

    def __init__(self, model, probe):
        self.model, self.probe = copy.deepcopy(model), copy.deepcopy(probe)

    def backward(self, batch=None):
        main, parts = losses_by_hand(self.model, self.probe, batch or padded(sequences()))
        (main + weighted(parts)).backward()
        return main.item(), {name: value.item() for name, value in parts.items()}

    def steps(self, model, probe):
        """What one step of SGD at rate 1 did to each parameter, and what it should have done."""
        now = {**model.state_dict(), **dict(probe.state_dict())}
        now = {k: v.full_tensor() if hasattr(v, "full_tensor") else v for k, v in now.items()}
        before = dict((*self.model.named_parameters(), *self.probe.named_parameters()))
        expected = {name: p.grad for name, p in before.items() if p.grad is not None}
        assert any("layers.0" in name for name in expected)
        return {name: before[name].detach() - now[name] for name in expected}, expected

    def assert_stepped(self, model, probe):
        assert_close(*self.steps(model, probe), rtol=2e-4, atol=2e-5)
