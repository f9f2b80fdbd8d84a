"""Losses over a vocabulary, beside those of torch, Liger and TRL, for docs/performance.md.

Each contender goes from a last hidden state through the output layer to the loss, and back.
"""

import argparse
import functools
import tempfile
import time

import torch
import torch.nn.functional as F
from run import shown
from timing import interleave, peak_bytes, ratios
from torch.testing import assert_close
from transformers import LlamaConfig, LlamaForCausalLM

import accessmix as am

CLASSES, TOKENS = 32_000, 2048


def bare_llama(width, classes=CLASSES):
    """Its one block is tiny, so that the output layer is nearly all of the work."""
    sizes = {"hidden_size": width, "num_attention_heads": 1, "num_hidden_layers": 1}
    sizes |= {"intermediate_size": 1, "head_dim": 2, "use_cache": False}
    config = LlamaConfig(vocab_size=classes, initializer_range=2 / width**0.5, **sizes)
    return LlamaForCausalLM(config)


class Setup:
    def __init__(self, width, tokens=TOKENS):
        self.student, self.teacher = bare_llama(width), bare_llama(width).requires_grad_(False)
        self.weight = self.student.lm_head.weight
        self.x = torch.randn(tokens // 64, 64, width, requires_grad=True)
        self.y = torch.randint(CLASSES, self.x.shape[:2])

    def with_backward(self, loss):
        def run():
            self.x.grad = self.weight.grad = None
            value = loss()
            value.backward()
            found = value.detach(), self.x.grad, self.weight.grad
            self.x.grad = self.weight.grad = None
            return found

        return run

    def hidden(self):
        return self.student.model(inputs_embeds=self.x)[0].flatten(0, 1)

    def teachers_hidden(self):
        return self.teacher.model(inputs_embeds=self.x.detach())[0].flatten(0, 1)

    def ours(self, term, teacher=None):
        aux = am.attach(self.student, {"term": term}, teacher)

        def total():
            with aux.collect(y=self.y, x=self.x.detach()) as losses:
                self.student.model(inputs_embeds=self.x)
            return losses.total

        return total


def cross_entropies(setup):
    weight, y = setup.weight, setup.y.flatten()
    options = torch.nn.LinearCrossEntropyOptions()
    return {
        "accessmix": setup.ours(am.Term("", am.losses.DeepSupervision(), inputs=["y"])),
        "Plain torch": lambda: F.cross_entropy(F.linear(setup.hidden(), weight), y),
        "`linear_cross_entropy`": lambda: F.linear_cross_entropy(
            setup.hidden(), weight, y, options=options
        ),
    }


def our_divergence(setup, **options):
    term = am.Term("", am.losses.SoftTargets(**options), inputs=[{"teacher": ""}])
    return setup.ours(term, am.Teacher(setup.teacher, inputs={"inputs_embeds": "x"}))


def divergences(setup):
    from liger_kernel.chunked_loss import LigerFusedLinearJSDLoss
    from trl.trainer.distillation_trainer import _chunked_divergence_loss

    weight, theirs, y = setup.weight, setup.teacher.lm_head.weight, setup.y.flatten()
    liger = functools.partial(LigerFusedLinearJSDLoss, 0.0, 1.0, beta=0.0, compiled=False)

    def plain():
        log_q = F.linear(setup.hidden(), weight).log_softmax(-1)
        log_p = F.linear(setup.teachers_hidden(), theirs).log_softmax(-1)
        return F.kl_div(log_q, log_p, reduction="batchmean", log_target=True)

    def of_liger(loss):
        return lambda: loss(setup.hidden(), weight, setup.teachers_hidden(), theirs, y)

    def trl():
        both = setup.hidden()[None], setup.teachers_hidden()[None]
        return _chunked_divergence_loss(*both, weight, theirs, torch.ones_like(y), 0.0)[0]

    return {
        "accessmix": our_divergence(setup),
        "Plain torch": plain,
        "Liger": of_liger(liger()),
        "Liger, chunks of 64": of_liger(liger(chunk_size=64)),
        "TRL": trl,
    }


def compare(title, contenders_of, width, rounds):
    setup = Setup(width)
    runs = {name: setup.with_backward(each) for name, each in contenders_of(setup).items()}
    expected, memory = runs["Plain torch"](), {}
    for name, run in runs.items():
        for found, wanted in zip(run(), expected, strict=True):
            assert_close(found, wanted, rtol=0, atol=1e-3 * wanted.abs().max().item(), msg=name)
        memory[name] = peak_bytes(run) / (4 * TOKENS * CLASSES)
    seconds = interleave(runs, rounds, warmups=0, clock=time.process_time)
    for name in runs:
        against = shown(ratios(seconds[name], seconds["Plain torch"]))
        print(f"| {title} | {width:,} | {name} | {memory[name]:.2f} | {against} |", flush=True)


def growth(rounds):
    setups = {tokens: Setup(64, tokens) for tokens in (TOKENS // 2, 5 * TOKENS)}
    runs = {tokens: each.with_backward(our_divergence(each)) for tokens, each in setups.items()}
    few, many = interleave(runs, rounds, warmups=1, clock=time.process_time).values()
    memory = " and ".join(f"{peak_bytes(run) / 2**20:.0f}" for run in runs.values())
    print(f"Ten times the tokens take {shown(ratios(many, few))} times as long, in {memory} MiB.")


def lookups(rounds):
    model, runs = bare_llama(8, 2000), {}
    term = am.Term("norm", am.losses.Hint(), inputs=[{"teacher": "model.norm"}])
    with tempfile.TemporaryDirectory() as folder:
        for count in (1000, 100_000):
            ids = torch.randint(2000, (count, 16))
            loader = [{"input_ids": each} for each in ids.split(500)]
            stored = am.dump_teacher(
                model, loader, f"{folder}/{count}", "model.norm", progress=False
            )
            wrapper = am.WithAuxLosses(model.model, {"hint": term}, teacher=stored)
            runs[count] = lambda w=wrapper, ids=ids: w(ids[torch.randint(len(ids), (32,))])
        few, many = interleave(runs, 5 * rounds, 10, clock=time.process_time).values()
    print(f"A pass on a dump of 100 times the documents takes {shown(ratios(many, few))} times.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--widths", type=int, nargs="*", default=[64, 1024])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    print("| Loss | Width | Contender | Peak memory | Time |\n|---|---|---|---|---|")
    for width in options.widths:
        compare("Cross entropy", cross_entropies, width, options.rounds)
        compare("KL", divergences, width, options.rounds)
    growth(options.rounds)
    lookups(options.rounds)
