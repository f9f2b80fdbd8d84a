"""Terms in a trainer, recomputed exits and measured gradients, each against the same by hand."""

import copy
import functools
import tempfile
import time

import torch
import torch.nn.functional as F
from timing import interleave, peak_bytes, ratios
from torch.testing import assert_close

import accessmix as am

HEAD = am.heads.ModelHead()


def llama(layers, width, vocabulary):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_attention_heads": 4}
    config = LlamaConfig(vocab_size=vocabulary, num_hidden_layers=layers, use_cache=False, **sizes)
    return LlamaForCausalLM(config)


def exits(sites, **options):
    loss = am.losses.DeepSupervision()
    return {"exit": am.Term(sites, loss, 0.3, head=HEAD, inputs=["labels"], **options)}


def trainer_step():
    """Whole calls of `train`, of two optimiser steps on two micro-batches each."""
    from transformers import PrinterCallback, Trainer, TrainingArguments

    from accessmix.integrations.transformers import add_aux_losses

    class ByHand(Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            output = model(
                **inputs, num_items_in_batch=num_items_in_batch, output_hidden_states=True
            )
            logits = model.lm_head(model.model.norm(output.hidden_states[2]))
            labels = F.pad(inputs["labels"][:, 1:], (0, 1), value=-100)
            early = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")
            return output.loss + 0.3 * early / num_items_in_batch

    model = llama(4, 256, 8000)
    data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(8000, (8, 128))]
    sizes = {"max_steps": 2, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    quiet = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True, "use_cpu": True}
    with tempfile.TemporaryDirectory() as folder:
        trainers = {}
        for name, cls in (("plain", ByHand), ("ours", Trainer)):
            options = {
                "optim": "sgd",
                "learning_rate": 0.1,
                "train_sampling_strategy": "sequential",
            }
            arguments = TrainingArguments(folder, **sizes, **quiet, **options)
            trainers[name] = cls(copy.deepcopy(model), arguments, train_dataset=data)
            trainers[name].remove_callback(PrinterCallback)
        add_aux_losses(trainers["ours"], exits("model.layers.1"))
        seconds = interleave({name: each.train for name, each in trainers.items()}, rounds=20)
        assert_close(*(each.model.state_dict() for each in trainers.values()), rtol=1e-3, atol=1e-4)
        memory = peak_bytes(trainers["ours"].train) / peak_bytes(trainers["plain"].train)
    return {"time": ratios(seconds["ours"], seconds["plain"]), "memory": [memory]}


def grpo_step():
    """Whole calls of `train`, of one step that generates and then has four micro-batches."""
    from datasets import Dataset
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast, PrinterCallback
    from trl import GRPOConfig, GRPOTrainer

    from accessmix.integrations.transformers import add_aux_losses

    class ByHand(GRPOTrainer):
        """It reads the step's tokens from TRL's buffer, which holds exactly one step here."""

        def compute_loss(self, model, inputs, **_):
            kept, keys = [], ("prompt_mask", "completion_mask")
            with model.model.layers[1].register_forward_hook(lambda *call: kept.append(call[2])):
                loss = super().compute_loss(model, inputs)
            real = torch.cat([inputs[key] for key in keys], 1).bool()
            tokens = sum(batch[key].sum() for batch in self._buffered_inputs for key in keys)
            return loss + 0.1 * kept[0][real].square().mean(-1).sum() / tokens

    words = Tokenizer(models.WordLevel({f"w{index}": index for index in range(8000)}, "w2"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", eos_token="w1")
    prompts = [torch.randint(3, 8000, (length,)).tolist() for length in (20, 32, 27, 14)]
    data = Dataset.from_dict({"prompt": [" ".join(f"w{i}" for i in each) for each in prompts]})
    sizes = {
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 4,
        "num_generations": 2,
    }
    options = {"max_steps": 1, "max_completion_length": 32, "optim": "sgd", "learning_rate": 0.1}
    quiet = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True, "use_cpu": True}
    model, trainers = llama(4, 256, 8000), {}
    with tempfile.TemporaryDirectory() as folder:
        for name, cls in (("plain", ByHand), ("ours", GRPOTrainer)):
            arguments = GRPOConfig(
                folder, **sizes, **options, **quiet, bf16=False, activation_checkpointing=False
            )
            trainers[name] = cls(
                copy.deepcopy(model), _length, arguments, data, processing_class=tokenizer
            )
            trainers[name].remove_callback(PrinterCallback)
        add_aux_losses(trainers["ours"], {"l2": am.Term("model.layers.1", am.losses.L2(), 0.1)})

        def one_step(trainer):
            torch.manual_seed(0)
            trainer.train()

        runs = {name: functools.partial(one_step, each) for name, each in trainers.items()}
        for run in runs.values():
            run()
        assert_close(*(each.model.state_dict() for each in trainers.values()), rtol=1e-3, atol=1e-5)
        seconds = interleave(runs, rounds=30, clock=time.process_time)
    return {"time": ratios(seconds["ours"], seconds["plain"])}


def _length(completions, **_):
    return [float(len(each)) for each in completions]


def _step(model, aux, ids):
    model.zero_grad()
    with aux.collect(labels=ids) as losses:
        main = model(ids, labels=ids).loss
    losses.combine(main).backward()
    aux.after_optimizer_step()


def recomputed_exits():
    model, ids = llama(13, 64, 32_000), torch.randint(32_000, (4, 128))

    def peak(sites, recompute):
        aux = am.attach(model, exits(sites, recompute=recompute))
        model.zero_grad()
        result = peak_bytes(lambda: _step(model, aux, ids))
        aux.remove()
        return result, model.lm_head.weight.grad

    one = peak("model.layers.5", True)[0]
    (twelve, gradient), (_, expected) = (peak("model.layers.{0..11}", r) for r in (True, False))
    assert_close(gradient, expected)
    return {"memory": [twelve / one]}


def mtp():
    """Both sides get the model's own loss from whole logits, and have the same new layers."""
    ours, ids = llama(4, 256, 8000), torch.randint(8000, (4, 128))
    plain, aux = copy.deepcopy(ours), am.attach(ours, {"mtp": am.drafts.MTP()})
    new = copy.deepcopy(aux.terms.mtp1.head[0])

    def by_hand():
        plain.zero_grad(), new.zero_grad()
        output = plain(ids, labels=ids, output_hidden_states=True)
        tokens, hidden = output.hidden_states[0][:, 1:-1], output.hidden_states[-1][:, :-2]
        joined = new.eh_proj(torch.cat([new.enorm(tokens), new.hnorm(hidden)], -1))
        logits = plain.lm_head(new.block.decoder(inputs_embeds=joined)[0])
        loss = output.loss + 0.3 * F.cross_entropy(logits.flatten(0, 1), ids[:, 2:].flatten())
        del output, logits
        loss.backward()

    runs = {"plain": by_hand, "ours": lambda: _step(ours, aux, ids)}
    seconds = interleave(runs, rounds=20, clock=time.process_time)
    expected = [each.grad for module in (plain, new) for each in module.parameters()]
    assert_close([each.grad for each in ours.parameters()], expected)
    for module in (ours, plain, new):
        module.zero_grad()
    memory = peak_bytes(runs["ours"]) / peak_bytes(by_hand)
    return {"time": ratios(seconds["ours"], seconds["plain"]), "memory": [memory]}


def measured_gradients():
    """The term is cheap and stands on twelve sites, so that the measuring weighs most."""
    plain, ids = llama(13, 128, 1000), torch.randint(1000, (4, 128))
    ours = copy.deepcopy(plain)
    runs = {}
    for name, model in (("plain", plain), ("ours", ours)):
        term = am.Term("model.layers.{0..11}", am.losses.L2(), 0.1)
        aux = am.attach(model, {"l2": term}, measure_gradients=model is ours)
        runs[name] = lambda model=model, aux=aux: _step(model, aux, ids)
    seconds = interleave(runs, rounds=60)
    assert_close(*([p.grad for p in model.parameters()] for model in (plain, ours)))
    assert aux.gradient_stats()["l2"].ratio > 0
    return {"time": ratios(seconds["ours"], seconds["plain"])}
