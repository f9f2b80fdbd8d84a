"""Random optimiser steps, and their gradients by hand.

The reference runs each example alone, with no padding and no mask, and joins their positions. So it
knows nothing of masks, packing or micro-batches.
"""

import contextlib
import copy
import random
from typing import NamedTuple

import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.testing import assert_close

import accessmix as am
from accessmix.integrations.pipelining import CarryAuxLosses, with_aux_loss

WIDTH, CLASSES = 8, 11
L = am.losses


class Peak(L.TokenLoss):
    def per_token(self, x):
        return x.abs().amax(-1)


def joined(examples, key, cut=slice(None)):
    return torch.cat([each[key][cut] for each in examples])


def on_any_site(site, **dim):
    """Terms that need only their site, each with its formula. `dim` is None where it is read."""

    def of(formula):
        return lambda examples, _: formula(joined(examples, site))

    hint, teacher = nn.Linear(WIDTH, WIDTH), {"teacher": site}

    def taught(formula):
        return lambda e, _: formula(joined(e, site), joined(e, f"teacher {site}"))

    def soft_targets(own, other):
        return 4 * F.kl_div(
            (own / 2).log_softmax(-1), (other / 2).softmax(-1), reduction="batchmean"
        )

    found = [
        (am.Term(site, L.L2()), of(lambda h: h.square().mean())),
        (am.Term(site, Peak(**dim), recompute=True), of(lambda h: h.abs().amax(-1).mean())),
        (am.Term(site, F.mse_loss, inputs=[teacher]), taught(F.mse_loss)),
        (
            am.Term(site, nn.L1Loss(reduction="sum"), inputs=[teacher]),
            taught(lambda own, other: (own - other).abs().sum()),
        ),
        (
            am.Term(site, L.Cosine(**dim), inputs=[teacher]),
            taught(lambda own, other: 1 - F.cosine_similarity(own, other).mean()),
        ),
        (am.Term(site, L.SoftTargets(2.0, **dim), inputs=[teacher]), taught(soft_targets)),
    ]
    with_head = am.Term(site, L.Hint(), head=hint, inputs=[teacher])
    return found, (with_head, taught(lambda own, other: F.mse_loss(hint(own), other)))


def on_tokens(site):
    plain, with_head = on_any_site(site)
    return [*plain, with_head]


def padded(rows, value=0, side="right"):
    return pad_sequence(list(rows), batch_first=True, padding_value=value, padding_side=side)


def real(rows, side="right"):
    return padded([torch.ones(len(row), dtype=torch.long) for row in rows], side=side)


def with_prompt(ids, rng):
    """Labels, of which the first few, and sometimes all, are ignored."""
    return ids.masked_fill(torch.arange(len(ids)) < rng.randint(1, len(ids)), -100)


class Decoder:
    SITES = ("model.layers.0", "model.layers.1", "lm_head")

    def __init__(self, rng):
        self.layout = rng.choice(["right", "left", "packed", "square mask", "packed by mask"])

    def model(self):
        sizes = {"hidden_size": WIDTH, "intermediate_size": 12, "num_attention_heads": 2}
        config = hf.LlamaConfig(
            vocab_size=CLASSES, num_hidden_layers=2, initializer_range=0.3, use_cache=False, **sizes
        )
        return hf.LlamaForCausalLM(config)

    def example(self, rng):
        ids = torch.randint(1, CLASSES, (rng.randint(1, 7),))
        return {"input_ids": ids, "labels": with_prompt(ids, rng)}

    def alone(self, model, example):
        model(example["input_ids"][None])

    def rows(self, output):
        return output[0]

    def batch(self, examples):
        ids, labels = ([each[key] for each in examples] for key in ("input_ids", "labels"))
        if self.layout.startswith("packed"):
            places = torch.cat([torch.arange(len(row)) for row in ids])[None]
            batch = {"input_ids": torch.cat(ids)[None], "labels": torch.cat(labels)[None]}
            if self.layout == "packed":
                return batch | {"position_ids": places}
            blocks = torch.block_diag(*[torch.ones(len(r), len(r)).tril() for r in ids]).bool()
            return batch | {"attention_mask": blocks[None, None]}
        side = "left" if self.layout == "left" else "right"
        mask = real(ids, side)
        if self.layout == "square mask":
            attends = torch.ones(mask.shape[1], mask.shape[1]).tril() * mask[:, None, None]
            mask = (1 - attends) * torch.finfo(torch.float32).min
        rows = {"input_ids": padded(ids, 0, side), "labels": padded(labels, -100, side)}
        return rows | {"attention_mask": mask}

    def call(self, batch):
        return (), batch

    def terms(self):
        first, second, _ = self.SITES
        probe = nn.Linear(WIDTH, CLASSES)

        def ahead(head, site, shift):
            def formula(examples, model):
                hidden = joined(examples, site, slice(None, -shift))
                labels = joined(examples, "labels", slice(shift, None))
                total = F.cross_entropy(head(model, hidden), labels, reduction="sum")
                return total / (labels != -100).sum().clamp(min=1)

            return formula

        def on_answers(examples, _):
            is_answer = joined(examples, "labels", slice(1, None)) != -100
            hidden = joined(examples, second, slice(None, -1))[is_answer]
            return hidden.abs().sum() / max(hidden.numel(), 1)

        def both(examples, _):
            return sum(
                w * joined(examples, s).square().mean() for w, s in ((1, first), (3, second))
            )

        own = {"head": am.heads.ModelHead(), "inputs": ["labels"]}
        return [
            *on_tokens(first),
            (
                am.Term("**.0/hidden_states", L.DeepSupervision(), reduction="sum", **own),
                ahead(lambda model, h: model.lm_head(model.model.norm(h)), first, 1),
            ),
            (
                am.Term(second, L.DeepSupervision(shift=2), head=probe, inputs=["labels"]),
                ahead(lambda _, h: probe(h), second, 2),
            ),
            (am.Term(second, L.L1(), mask="labels"), on_answers),
            (am.Term("**/hidden_states", L.L2(), [1, 3], reduction="sum"), both),
            (
                am.Term("", L.Hint(), inputs=[{"teacher": ""}]),
                lambda e, _: F.mse_loss(joined(e, "lm_head"), joined(e, "teacher lm_head")),
            ),
        ]


class EncoderDecoder(Decoder):
    SITES = ("encoder.block.0", "decoder.block.0")

    def __init__(self, rng):
        self.layout = rng.choice(["labels", "mask"])

    def model(self):
        sizes = {"d_model": WIDTH, "d_kv": 4, "d_ff": 12, "num_layers": 1, "num_heads": 2}
        options = {"dropout_rate": 0.0, "decoder_start_token_id": 0, "use_cache": False}
        return hf.T5ForConditionalGeneration(hf.T5Config(vocab_size=CLASSES, **sizes, **options))

    def example(self, rng):
        return {k: torch.randint(1, CLASSES, (rng.randint(1, 5),)) for k in ("input_ids", "labels")}

    def alone(self, model, example):
        model(example["input_ids"][None], labels=example["labels"][None])

    def batch(self, examples):
        ids, labels = ([each[key] for each in examples] for key in ("input_ids", "labels"))
        batch = {
            "input_ids": padded(ids),
            "attention_mask": real(ids),
            "labels": padded(labels, -100),
        }
        return batch | ({"decoder_attention_mask": real(labels)} if self.layout == "mask" else {})

    def terms(self):
        encoder, decoder = self.SITES
        probe = nn.Linear(WIDTH, CLASSES)
        return [
            *on_tokens(encoder),
            *on_tokens(decoder),
            (
                am.Term(self.SITES, L.L2()),
                lambda e, _: sum(joined(e, site).square().mean() for site in self.SITES) / 2,
            ),
            (
                am.Term(decoder, L.DeepSupervision(), head=probe, inputs=["labels"]),
                lambda e, _: F.cross_entropy(probe(joined(e, decoder)), joined(e, "labels")),
            ),
        ]


class Transposed(nn.Module):
    def __init__(self, *dims):
        super().__init__()
        self.dims = dims

    def forward(self, x):
        return x.permute(self.dims)


class TorchsEncoder(Decoder):
    SITES = ("layers.0",)

    def __init__(self, rng):
        self.layout = rng.choice(["batch first", "time first"])
        self.order = (0, 1, 2) if self.layout == "batch first" else (1, 0, 2)

    def model(self):
        is_first = self.layout == "batch first"
        layer = nn.TransformerEncoderLayer(WIDTH, 2, 12, dropout=0.0, batch_first=is_first)
        return nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)

    def example(self, rng):
        length = rng.randint(1, 5)
        return {"src": torch.randn(length, WIDTH), "tags": torch.randint(CLASSES, (length,))}

    def alone(self, model, example):
        model(example["src"][None].permute(self.order))

    def rows(self, output):
        return output.reshape(-1, WIDTH)

    def batch(self, examples):
        rows = [each["src"] for each in examples]
        batch = {
            "src": padded(rows, 9.0).permute(self.order),
            "src_key_padding_mask": real(rows) == 0,
        }
        return batch | {"tags": padded([e["tags"] for e in examples], -100).permute(self.order[:2])}

    def call(self, batch):
        return (batch["src"],), {"src_key_padding_mask": batch["src_key_padding_mask"]}

    def terms(self):
        probe, weight = nn.Linear(WIDTH, CLASSES), torch.rand(CLASSES) + 0.1
        tagging = am.Term(
            "layers.0",
            nn.CrossEntropyLoss(weight),
            head=[probe, Transposed(0, 2, 1)],
            inputs=["tags"],
        )

        def formula(examples, _):
            return F.cross_entropy(
                probe(joined(examples, "layers.0")), joined(examples, "tags"), weight
            )

        return [*on_tokens("layers.0"), (tagging, formula)]


class Convolutions(Decoder):
    """Its batches have images of other sizes, so only a pass tells how large the maps are."""

    SITES = ("0", "2")
    layout = "one size in each batch"

    def __init__(self, rng):
        pass

    def model(self):
        return nn.Sequential(nn.Conv2d(3, WIDTH, 3), nn.Tanh(), nn.Conv2d(WIDTH, WIDTH, 2, 2))

    def example(self, rng):
        return {"x": torch.randn(3, 7, 7)}

    def alone(self, model, example):
        model(example["x"][None])

    def rows(self, output):
        return output[0].flatten(1).T

    def batch(self, examples):
        for each in examples:
            each["x"] = each["x"][:, : 4 + len(examples) % 4]
        return {"x": torch.stack([each["x"] for each in examples])}

    def call(self, batch):
        return (batch["x"],), {}

    def terms(self):
        return [*on_any_site("0")[0], *on_any_site("2", dim=1)[0]]


KINDS = (Decoder, Decoder, EncoderDecoder, TorchsEncoder, Convolutions)


class Drawn(NamedTuple):
    kind: object
    model: nn.Module
    teacher: nn.Module
    terms: dict
    steps: list
    """For each step: the micro-batches of each rank, and the gradients by hand."""
    parameters: list


def draw(seed, ranks=1, kinds=KINDS, steps=2):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    kind = kinds[seed % len(kinds)](rng)
    model, teacher = kind.model(), kind.model()
    chosen = rng.sample(kind.terms(), rng.randint(2, 5))
    heads = [t.head if isinstance(t.head, list) else [t.head] for t, _ in chosen]
    heads = nn.ModuleList(part for head in heads for part in head if isinstance(part, nn.Module))
    parameters, found = [*model.parameters(), *heads.parameters()], []
    for _ in range(steps):
        parts = rng.randint(1, 3)
        groups = [
            [kind.example(rng) for _ in range(rng.randint(1, 4))] for _ in range(parts * ranks)
        ]
        batches = [kind.batch(group) for group in groups]
        examples = [example for group in groups for example in group]
        for example in examples:
            _record(kind, model, example, "")
            with torch.no_grad():
                _record(kind, teacher, example, "teacher ")
        values = {f"t{i}": formula(examples, model) for i, (_, formula) in enumerate(chosen)}
        gradients = torch.autograd.grad(sum(values.values()), parameters, materialize_grads=True)
        found.append(([batches[rank::ranks] for rank in range(ranks)], gradients))
    terms = {f"t{index}": term for index, (term, _) in enumerate(chosen)}
    return Drawn(kind, model, teacher, terms, found, parameters)


def _record(kind, model, example, prefix):
    def note(site):
        def hook(_, __, output):
            example[prefix + site] = kind.rows(output[0] if type(output) is tuple else output)

        return model.get_submodule(site).register_forward_hook(hook)

    with contextlib.ExitStack() as stack:
        for site in kind.SITES:
            stack.enter_context(note(site))
        kind.alone(model, example)


def check(drawn, front, rank=0, wrap=lambda module: module):
    """The loop has no main loss, and gives the model copies, as one that moves its batches does."""
    arguments = (drawn.model, drawn.terms)
    if front == "attach":
        aux, module = am.attach(*arguments, drawn.teacher), drawn.model
    elif front == "stage":
        aux = module = CarryAuxLosses(*arguments, first=True, teacher=drawn.teacher)
    else:
        aux = module = am.WithAuxLosses(*arguments, teacher=drawn.teacher)
    names = {id(parameter): name for name, parameter in module.named_parameters()}
    model = wrap(module)
    for index, (by_rank, expected) in enumerate(drawn.steps):
        module.zero_grad()
        aux.begin_step(by_rank[rank])
        for batch in copy.deepcopy(by_rank[rank]) if index else by_rank[rank]:
            args, kwargs = drawn.kind.call(batch)
            if front == "attach":
                with aux.collect(**batch) as losses:
                    model(*args, **kwargs)
                total = losses.total
            elif front == "stage":
                total = with_aux_loss(lambda _: torch.zeros(()))(
                    model(*args, **kwargs, aux_inputs=batch)
                )
            else:
                total = model(*args, **kwargs, aux_inputs=batch)[1].total
            (total / len(by_rank[rank])).backward()
        torch.optim.SGD(module.parameters(), lr=0).step()
        now = dict(module.named_parameters())
        assert_gradients([now[names[id(p)]].grad for p in drawn.parameters], expected)


def assert_gradients(found, expected):
    scale = max(each.abs().max().item() for each in expected)
    for own, wanted in zip(found, expected, strict=True):
        own = torch.zeros_like(wanted) if own is None else getattr(own, "full_tensor", own.clone)()
        assert_close(own, wanted, rtol=1e-3, atol=2e-5 * scale)
